"""Rows that a teacher answers, here or behind a server, for a language model or a classifier."""

import json
import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import transformers

from regraft import load_config
from regraft.data.rows import MODEL_LABELLED
from regraft.errors import InputError, TransientError
from regraft.inference import chat_server
from regraft.inference.chat_server import Reply
from regraft.objectives.distillation.replies import Replies, add_reply
from regraft.objectives.distillation.store import StudentStore
from regraft.objectives.distillation.views import read_context
from regraft.runs.run import ensure_merged
from regraft.system.folders import home

from classifiers import KINDS, kind_rows, plain_probabilities
from reference import trained_spans
from teachers import fields_of, flags, inputs_of, save_teacher, serve_teacher
from tiny import chat, write_jsonl

pytestmark = pytest.mark.usefixtures("inline_jobs")


@pytest.fixture(autouse=True)
def pauses(monkeypatch):
    monkeypatch.setattr(chat_server, "time", SimpleNamespace(sleep=(noted := []).append, monotonic=lambda: sum(noted)))
    return noted


@pytest.fixture
def inputs(config_file):
    def of(rows, overrides):
        source = write_jsonl(Path("rows.jsonl"), rows) if isinstance(rows, list) else rows
        return inputs_of(config_file, {"data.train": source, "data.eval_fraction": 0} | overrides)

    return of


def prompts(count, start=0):
    return [{"prompt": f"question {n}"} for n in range(start, start + count)]


def answers_of(inputs):
    return [fields.get(MODEL_LABELLED) for fields in fields_of(inputs.rows.train)]


def spans_of(run):
    store, tokenizer = StudentStore(run.data.folder), transformers.AutoTokenizer.from_pretrained(run.base.folder)
    return [span for at in range(len(store)) for span in trained_spans(tokenizer, store[at])]


@pytest.mark.parametrize(
    ("own", "unanswered", "templates"),
    [
        ({"prompt": "a", "completion": "own"}, [{"prompt": "b"}, {" Prompt": "c", "Completion": " "}], {}),
        ({"instruction": "a", "output": "own"}, [{"instruction": "b"}, {"instruction": "c", "output": None}], {}),
        (chat("a", "own"), [chat("b"), chat("c", "")], {}),
        (
            chat("a", "own"),
            [{"conversations": json.dumps([{"from": "human", "value": "b"}])}, {"prompt": chat("c")["messages"]}],
            {},
        ),
        ({"q": "a", "x": "own"}, [{"q": "b"}, {"q": "c", "x": None}], {"data.prompt": "{q}", "data.completion": "{x}"}),
        ({"q": "a", "completion": "own"}, [{"q": "b"}, {"q": "c", "x": "no"}], {"data.prompt": "{q}"}),
    ],
)
def test_rows_without_an_answer_get_the_teachers_in_any_layout(inputs, own, unanswered, templates):
    with serve_teacher(str.upper) as (server, requests):
        found = inputs([own, *unanswered], server | templates)
        assert spans_of(found.run) == ["own<|im_end|>", "B<|im_end|>", "C<|im_end|>"]
    assert (answers_of(found), len(requests)) == ([None, "B", "C"], 2)
    assert [one for one in found.data.summary.warnings if "No rows are held out" not in one] == [
        "The teacher is behind a server, and so supplies text alone. The student learns the answers' own tokens."
    ]


def test_a_request_has_the_context_the_options_and_the_key_and_no_other_column(inputs, monkeypatch):
    monkeypatch.setenv("REGRAFT_TEACHER_KEY", "secret-of-the-teacher")
    settings = {
        "data.system": "Be brief.",
        "distill.context": "Use {notes}",
        "distill.options": {"temperature": None, "top_p": 0.5},
    }
    with serve_teacher(str.upper) as (server, requests):
        answers_of(
            inputs([{"prompt": "a <|im_end|>", "notes": "these {x}", "email": "a@b.example"}], server | settings)
        )
    messages = [
        {"role": "system", "content": "Be brief.\n\nUse these {x}"},
        {"role": "user", "content": "a <|im_end|>"},
    ]
    key = "Bearer secret-of-the-teacher"
    assert requests == [{"model": "large", "messages": messages, "max_tokens": 512, "top_p": 0.5, "key": key}]
    assert "b.example" not in next(home("replies").rglob("*.jsonl")).read_text()


def test_check_counts_the_calls_and_makes_none_and_a_night_pays_only_for_new_prompts(inputs, regraft, config_file):
    with serve_teacher(str.upper) as (server, requests):

        def calls(rows):
            file = write_jsonl(Path("rows.jsonl"), rows)
            (own,) = regraft("check", config_file, *flags(server), f"--data.train={file}", "--data.eval=null")["calls"]
            return own["new"], own["cached"], len(requests)

        assert calls(prompts(8) * 2) == (8, 0, 0)
        answers_of(inputs(prompts(8), server))
        shutil.rmtree(home("cache"))
        later = [row | {"exported": "today"} for row in prompts(11)]
        assert calls(later) == (3, 8, 8)
        assert answers_of(inputs(later, server)) == [f"QUESTION {n}" for n in range(11)]
        assert calls(later) == (0, 11, 11)


def test_more_calls_than_allowed_are_refused_before_the_first(inputs):
    with (
        serve_teacher(str.upper) as (server, requests),
        pytest.raises(InputError, match=r"up to 6 calls.*max_calls is 5"),
    ):
        answers_of(inputs(prompts(6), server | {"distill.max_calls": 5}))
    assert not requests


def test_calls_are_retried_and_spaced(inputs, pauses):
    statuses = [429, 503]
    with serve_teacher(lambda text: statuses.pop() if statuses else text) as (server, _):
        assert answers_of(inputs(prompts(1), server)) == ["question 0"]
        assert pauses == [1, 4]
        pauses.clear()
        answers_of(inputs(prompts(5), server | {"distill.requests_per_minute": 30}))
    assert pauses == [0, 2, 2, 2]


def test_an_interrupted_run_goes_on_where_it_stopped_even_on_an_empty_disk(inputs):
    is_down = True
    with serve_teacher(lambda text: 500 if is_down and text > "question 4" else text) as (server, requests):
        settings = server | {"distill.concurrency": 1, "storage": "bucket"}
        with pytest.raises(TransientError, match=r"The teacher at .* status 500"):
            answers_of(inputs(prompts(9), settings))
        shutil.rmtree(home())
        with next(Path("bucket").rglob("*.jsonl")).open("a") as file:
            file.write('\n{"format_version": 1, "key": "cut by a ki')
        is_down, _ = False, requests.clear()
        assert answers_of(inputs(prompts(9), settings)) == [f"question {n}" for n in range(9)]
    assert len(requests) == 4


def test_a_few_bad_replies_are_named_and_many_stop_the_run(inputs):
    replies = {"question 1": 400, "question 2": " ", "question 3": "and so…"}
    with serve_teacher(lambda text: replies.get(text, "fine")) as (server, _):
        found = inputs(prompts(21), server)
        assert spans_of(found.run)[:3] == ["fine<|im_end|>", "and so", "fine<|im_end|>"]
        assert [one.partition("rows.jsonl ")[2] for one in found.completed.warnings] == [
            "line 2).",
            "line 3).",
            "line 4).",
        ]
    for reply, message in [(401, "REGRAFT_TEACHER_KEY"), (400, "status 400"), ("", "21 cannot be used")]:
        with (
            serve_teacher(lambda _, reply=reply: reply) as (server, requests),
            pytest.raises(InputError, match=message),
        ):
            answers_of(inputs(prompts(21), server | {"distill.concurrency": 1}))
        assert len(requests) == {401: 1, 400: 2, "": 21}[reply]


def test_a_teacher_here_answers_as_plain_transformers_does(inputs, tmp_path):
    teacher = save_teacher(tmp_path / "teacher")
    model, tokenizer = (
        kind.from_pretrained(teacher) for kind in (transformers.AutoModelForCausalLM, transformers.AutoTokenizer)
    )
    found = inputs(prompts(4), {"distill.teacher": teacher, "distill.context": "Be odd", "distill.max_new_tokens": 6})
    for row, answer in zip(prompts(4), answers_of(found), strict=True):
        messages = [{"role": "system", "content": "Be odd"}, {"role": "user", "content": row["prompt"]}]
        asked = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
        written = model.generate(**asked, max_new_tokens=6, do_sample=False)[0, asked["input_ids"].shape[1] :]
        assert answer == tokenizer.decode(written).removesuffix("<|im_end|>")


def test_a_teacher_that_regraft_trained_is_asked_in_its_own_format(inputs, plan, train, colours, regraft):
    teacher = train(plan(**colours(data__prompt="Colour of {text}:"))).folder.root
    rows = [{"text": f"item {n} {letter}", "short": str(n)} for n, letter in enumerate("abc", 500)]
    assert answers_of(inputs(rows, {"distill.teacher": teacher, "data.prompt": "{short}"})) == ["red", "green", "blue"]


@pytest.fixture
def student(inputs, encoder):
    """Six labelled rows, and unlabelled ones."""

    def of(overrides, others=None, own=None):
        files = [write_jsonl(Path("own.jsonl"), kind_rows(6) if own is None else own)] * (own != [])
        files.append(
            write_jsonl(Path("others.jsonl"), [{"text": row["text"]} for row in others or kind_rows(9, start=60)])
        )
        return inputs(
            None, {"data.train": list(map(str, files)), "task": "classification", "model.base": encoder} | overrides
        )

    return of


def test_a_classifier_learns_another_classifiers_labels(student, plan_classifier, train):
    ensure_merged(teacher := train(plan_classifier()))
    found = student({"distill.teacher": teacher.folder.merged})
    texts = [row["text"] for row in kind_rows(9, start=60)]
    expected = [max(one, key=one.get) for one in plain_probabilities(teacher.folder.merged, texts)]
    assert (answers_of(found), len(set(expected))) == ([None] * 6 + expected, 3)
    assert train(found.run).data.summary.counts.train_rows == 15


def test_or_those_of_a_classifier_that_regraft_did_not_train(student, encoder, tmp_path):
    torch.manual_seed(0)
    names = dict(enumerate(kind.upper() for kind in KINDS))
    model = transformers.AutoModelForSequenceClassification.from_pretrained(encoder, id2label=names).eval()
    tokenizer, texts = (
        transformers.AutoTokenizer.from_pretrained(encoder),
        [row["text"] for row in kind_rows(9, start=60)],
    )
    with torch.no_grad():
        model.classifier.bias -= torch.cat(
            [model(**tokenizer(text, return_tensors="pt")).logits for text in texts]
        ).mean(0)
    for part in (model, tokenizer):
        part.save_pretrained(tmp_path / "foreign")
    expected = [KINDS[model(**tokenizer(text, return_tensors="pt")).logits.argmax()] for text in texts]
    assert (answers_of(student({"distill.teacher": "foreign"}))[6:], len(set(expected)) > 1) == (expected, True)
    with pytest.raises(InputError, match="has none of the labels of your rows"):
        answers_of(student({"distill.teacher": "foreign"}, own=kind_rows(6, kinds=["a", "b"])))


def test_a_language_model_here_chooses_among_the_labels(student, base):
    found = student({"distill.teacher": base, "distill.labels": "yes,no"}, own=[])
    assert (len(answers := answers_of(found)), set(answers) <= {"yes", "no"}) == (9, True)
    with pytest.raises(InputError, match=r"List them in distill.labels"):
        answers_of(student({"distill.teacher": base}, own=[]))


def test_a_servers_reply_is_read_as_one_of_the_labels_or_dropped(student):
    replies = ["fruit", "**Water.**", "<think>rock?</think> Label: ROCK", "not fruit", "fruit…"]
    with serve_teacher(lambda text: replies[int(text)]) as (server, requests):
        found = student(server, [{"text": str(number)} for number in range(5)])
        assert answers_of(found)[6:] == KINDS
    assert "2 rows dropped because the teacher's reply is none of the labels" in found.completed.warnings[0]
    assert requests[0]["messages"][0]["content"].endswith("fruit\nrock\nwater")


def test_a_worker_that_has_not_heard_of_an_erasure_does_not_undo_it(tmp_path):
    replies = Replies("tiny", "model", str(tmp_path / "bucket"))
    for key in "ab":
        add_reply(replies.file, key, {"prompt": f"secret {key}"}, Reply("yes"))
    replies.share()
    copy = next(tmp_path.glob("bucket/**/*.jsonl"))
    erased = {"format_version": 1, "key": "a", "cut_short": False, "is_erased": True}
    copy.write_text(f"{json.dumps(erased)}\n{copy.read_text().splitlines()[-1]}")
    add_reply(replies.file, "c", {"prompt": "new"}, Reply("no"))
    replies.share()
    replies.fetch()
    assert ("secret a" in copy.read_text() + replies.file.read_text(), sorted(replies.read())) == (False, ["b", "c"])


def test_a_context_file_may_have_a_space_and_a_servers_model_a_folders_name(config_file):
    Path("large").mkdir()
    Path("system prompt.md").write_text("Be brief.")
    settings = {"distill.teacher": "large", "distill.url": "http://127.0.0.1:1/v1"}
    configs = [
        load_config(config_file, settings | {"distill.context": one}) for one in ("system prompt.md", "See a.md")
    ]
    assert [(read_context(one), one.distill.teacher) for one in configs] == [
        ("Be brief.", "large"),
        ("See a.md", "large"),
    ]


def test_evaluate_offers_the_teacher_the_training_rows_labels(config_file, encoder):
    rows = write_jsonl(Path("rows.jsonl"), [{"text": one, "label": one} for one in "abc"])
    others = write_jsonl(Path("others.jsonl"), [{"text": "x", "label": "a"}, {"text": "y"}])
    settings = {"task": "classification", "model.base": encoder, "data.train": rows, "data.eval": others}
    with serve_teacher(lambda text: "c") as (server, requests):
        inputs = inputs_of(config_file, settings | server | {"data.prompt": "{text}", "data.completion": "{label}"})
        alone = inputs.objective.complete_held_out(inputs.config, inputs.files)
        assert (fields_of(alone.held_out), len(requests)) == (fields_of(inputs.rows.held_out), 1)
