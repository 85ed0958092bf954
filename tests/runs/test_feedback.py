"""The source {traces: NAME}."""

import random

import mlflow
import pytest
from mlflow.entities import AssessmentSource

import regraft
from regraft.data.readers import rows_of
from regraft.data.rows import Template
from regraft.data.store import TokenStore, read_eval_rows
from regraft.objectives.classification.store import LabelStore
from regraft.runs.current_rows import CurrentFiles
from regraft.tracking.store import tracking_uri

from classifiers import kind_rows
from reference import trained_spans
from tiny import byte_tokenizer, chat, colour_rows, write_jsonl
from traced import trace

TEMPLATES = {"data.prompt": "Q: {text}\n", "data.completion": " {label}."}


@pytest.fixture
def sources(tmp_path):
    return lambda rows: [{"traces": "tiny"}, *([str(write_jsonl(tmp_path / "own.jsonl", rows))] if rows else [])]


@pytest.fixture
def current(config_file, sources):
    def rows(own, **settings):
        config = regraft.load_config(config_file, {"data.train": sources(own), "data.eval": None} | settings)
        return [row.fields for file in CurrentFiles(config).train for row in rows_of(file)]

    return rows


def test_only_approved_and_corrected_answers_become_rows_in_the_templates_columns(current, caplog):
    own = [row | {"ticket": n} for n, row in enumerate(colour_rows(3))]
    assert current(own, **TEMPLATES) == own
    trace("nobody said anything"), trace("bad", good=False), trace("cut", good=True, finish_reason="length")
    trace("approved", " red.", good=True), trace({"prompt": "corrected"}, correction="blue")
    trace("corrected", " red.", good=True), trace("twice", correction="red"), trace("twice", correction=" green.")
    trace("Item 0 A!", correction="blue"), trace("item 1 b", " red.", good=True)
    trace({"messages": chat("a", "b", "c")["messages"]}, good=True), trace("other name", name="other", good=True)
    found = current(own, **TEMPLATES, **{"data.id": "ticket"})
    assert found[:2] == own[1:]
    expected = {"approved": "red", "corrected": "blue", "twice": "green", "Item 0 A!": "blue"}
    assert ({row["text"]: row["label"] for row in found[2:]}, len(found)) == (expected, 6)
    assert {"text": "Item 0 A!", "label": "blue", "ticket": 0} in found
    assert len({row["ticket"] for row in found}) == 6
    assert ("was cut short" in caplog.text, "it is a conversation" in caplog.text) == (True, True)


def test_assessments_from_mlflow_itself_count_as_long_as_they_stand(current, monkeypatch):
    ids = {text: trace(text, "served") for text in ("yes", "expected", "overridden", "taken back", "judge", "toxic")}
    monkeypatch.setenv("MLFLOW_TRACKING_URI", tracking_uri())
    mlflow.log_feedback(trace_id=ids["yes"], name="correct", value="Yes")
    mlflow.log_expectation(trace_id=ids["expected"], name="expected_response", value="better")
    first = mlflow.log_feedback(trace_id=ids["overridden"], name="good", value=True)
    mlflow.override_feedback(trace_id=ids["overridden"], assessment_id=first.assessment_id, value=False)
    for value in (True, False):
        mlflow.log_feedback(trace_id=ids["taken back"], name="thumbs", value=value)
    mlflow.log_feedback(trace_id=ids["judge"], name="good", value=True, source=AssessmentSource("LLM_JUDGE", "a"))
    mlflow.log_feedback(trace_id=ids["toxic"], name="toxic", value=True)
    assert sorted(current([]), key=str) == [chat("expected", "better"), chat("yes", "served")]


def test_feedback_is_never_held_out_and_earlier_answers_in_its_chat_are_not_trained(plan, sources):
    for n in range(12):
        trace({"messages": chat(f"question {n}", "unapproved", "and now?")["messages"]}, f"approved {n}", good=True)
    own = [chat(f"own {n}", "yes") for n in range(20)]
    run = plan(data__train=sources(own), data__eval=None, data__eval_fraction=0.5)
    held_out, store = [held.fields for held in read_eval_rows(run.data.held_out.path)], TokenStore(run.data.folder)
    assert (len(held_out) > 5, [row for row in held_out if row not in own]) == (True, [])
    spans = {span for at in range(len(store)) for span in trained_spans(byte_tokenizer(), store[at])}
    assert spans == {f"{answer}<|im_end|>" for answer in ["yes", *(f"approved {n}" for n in range(12))]}


def test_a_classifier_learns_from_all_feedback_and_an_approval_does_not_touch_the_gate(plan_classifier, sources):
    for row in kind_rows(15, start=200):
        trace({"prompt": row["text"]}, correction=row["label"])
    trace(kind_rows(1, start=500)[0]["text"], "fruit", good=True)
    run = plan_classifier(data__train=sources(kind_rows(30)))
    counts, calibrates = run.data.summary.counts, LabelStore(run.data.folder).calibrates
    assert (counts.train_rows, counts.overlapping_rows, calibrates[:30].any(), calibrates[30:].any()) == (
        45,
        0,
        True,
        False,
    )


@pytest.mark.parametrize(
    ("own", "asked", "correction", "settings", "expected"),
    [
        ({"query": "a", "pos": ["b"]}, "c", "d", {}, {"query": "c", "positive": "d"}),
        ({"text": "a"}, "It is", " so", {}, {"text": "It is so"}),
        (
            {"text": "a", "label": ["x"]},
            "b",
            ["y", "z"],
            {"task": "classification"},
            {"text": "b", "label": '["y", "z"]'},
        ),
        (
            {"a": 1, "b": 2, "c": 3},
            '{"a": "x", "b": "y"}',
            "z",
            {"data.prompt": "{a} {b}", "data.completion": "{c}"},
            {"a": "x", "b": "y", "c": "z"},
        ),
    ],
)
def test_a_correction_takes_the_kind_of_the_users_rows(current, own, asked, correction, settings, expected):
    trace({"prompt": asked}, correction=correction)
    assert current([own], **settings) == [own, expected]


def test_traces_alone_and_traces_for_the_gate_are_explained(current, config_file):
    with pytest.raises(regraft.InputError, match="no answer has been approved or corrected yet"):
        current([])
    with pytest.raises(regraft.InputError, match=r"only for data\.train"):
        regraft.load_config(config_file, {"data.eval": {"traces": "tiny"}})


@pytest.mark.parametrize("source", ["{a}", " {a}.\n", "{a} | {b}", '{"a": "{a}", "b": ["{b}"]}', "{{{a}}}"])
def test_a_template_reads_back_what_it_has_written(source):
    template, dice = Template(source, "", keeps_json_valid=True), random.Random(0)
    for _ in range(50):
        cells = {name: "x" + "".join(dice.choices('ab "\n{é', k=6)) + "y" for name in template.columns}
        assert template.parse(template.render(cells)) == cells


def test_a_correction_replaces_only_its_own_conversation_and_takes_its_group_out_of_the_gate(current, plan, sources):
    own = [chat("Hi", "Hello", f"question {n}", "wrong") | {"customer": n // 2} for n in range(20)]
    trace("Hi", correction="Good day")
    for n in range(0, 20, 4):
        trace({"messages": own[n]["messages"][:3]}, correction="right")
    answers = [row["messages"][-1]["content"] for row in current(own)]
    assert sorted(answers) == ["Good day", *["right"] * 5, *["wrong"] * 15]
    run = plan(data__train=sources(own), data__eval=None, data__eval_fraction=0.9, data__group_by="customer")
    assert {held.fields["customer"] % 2 for held in read_eval_rows(run.data.held_out.path)} == {1}


def test_only_the_prompts_columns_and_a_fitting_label_are_taken(current):
    trace({"prompt": {"text": "b", "label": "unapproved"}}, correction="right"), trace("c", correction=["x", "y"])
    own = [{"text": "a", "label": "x"}]
    assert current(own, task="classification") == [*own, {"text": "b", "label": "right"}]
