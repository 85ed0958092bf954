"""The layouts of other tools, and what is left out."""

import csv
import json
from pathlib import Path

import pytest

from regraft import InputError
from regraft.data.erased import CHAT, input_of
from regraft.data.store import read_eval_rows
from regraft.data.tokenize import Encoder
from regraft.inference.prediction import PromptBuilder
from regraft.objectives.preference.store import PreferenceStore

from preferences import pair_rows, thumb_rows
from reference import random_adapter
from tiny import byte_tokenizer, chat, save_base, write_jsonl

TOKENIZER = byte_tokenizer()
ASKED = "<|im_start|>user\nWhy?<|im_end|>\n<|im_start|>assistant\n"
EARLIER = "<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\nHello<|im_end|>\n"
GOOD, BAD = "So it is<|im_end|>", "So what<|im_end|>"


def said(role, *texts):
    return [{"role": role, "content": text} for text in texts]


def share_gpt(speaker, text):
    return {"from": speaker, "value": text}


def whole(answer, *earlier):
    return chat(*earlier, "Why?", answer)["messages"]


def sides_of(run, row=0):
    """Each answer's sequence, as its context and its trained text."""
    sequences = (PreferenceStore(run.data.folder).sequence(row, side) for side in (0, 1))
    return [
        tuple(map(TOKENIZER.decode, (one.input_ids[:start], one.labels[start:]))) if one else None
        for one in sequences
        for start in [one.labels.count(-100)]
    ]


@pytest.fixture
def planned(plan):
    return lambda rows, **settings: plan(rows, **{"data__eval_fraction": 0} | settings)


PAIRS = {
    "TRL, texts": {"prompt": "Why?", "chosen": "So it is", "rejected": "So what"},
    "TRL, messages": {
        "prompt": said("user", "Why?"),
        "chosen": said("assistant", "So it is"),
        "rejected": said("assistant", "So what"),
    },
    "TRL, implicit": {"chosen": whole("So it is"), "rejected": whole("So what")},
    "UltraFeedback": {
        "prompt": "Why?",
        "chosen": whole("So it is"),
        "rejected": whole("So what"),
        "messages": whole("So it is"),
        "score_chosen": 8,
    },
    "OpenAI": {
        "input": {"messages": said("user", "Why?"), "tools": []},
        "preferred_output": said("assistant", "So it is"),
        "non_preferred_output": said("assistant", "So what"),
    },
    "Alpaca": {"instruction": "Why?", "input": "", "chosen": "So it is", "rejected": "So what"},
    "ShareGPT": {
        "conversations": [share_gpt("human", "Why?")],
        "chosen": share_gpt("gpt", "So it is"),
        "rejected": share_gpt("gpt", "So what"),
    },
    "LLaMA-Factory": {"chosen_messages": whole("So it is"), "rejected_messages": whole("So what")},
    "ms-swift": {"messages": whole("So it is"), "rejected_response": "So what"},
    "ms-swift, messages": {"messages": whole("So it is"), "rejected_messages": whole("So what")},
    "Orca": {"system": "", "Question": "Why?", " Chosen ": "So it is", "REJECTED": "So what"},
}


@pytest.mark.parametrize("row", PAIRS.values(), ids=PAIRS)
def test_every_layout_of_a_pair_is_recognised_and_gives_the_same_tokens(planned, row):
    run = planned([row])
    assert (run.task, run.metadata.prompt_format.task) == ("preference", "chat")
    assert sides_of(run) == [(ASKED, GOOD), (ASKED, BAD)]
    builder = PromptBuilder(run.metadata.prompt_format, lambda asked: Encoder(TOKENIZER, asked, 100))
    assert TOKENIZER.decode(builder.prompt_ids(row, "A row")) == ASKED


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": "Why?", "completion": "So what", "label": False},
        {"prompt": said("user", "Why?"), "completion": said("assistant", "So what"), "label": "FALSE"},
        {"messages": whole("So what"), "label": False},
        {"instruction": "Why?", "output": "So what", "kto_tag": 0},
    ],
)
def test_a_bad_answer_with_a_thumb_is_never_on_the_good_side(planned, row):
    assert sides_of(planned([row])) == [None, (ASKED, BAD)]


@pytest.mark.parametrize(
    "row",
    [
        {"chosen": whole("So it is", "Hi", "Hello"), "rejected": whole("So what", "Hi", "Hello")},
        {"messages": whole("", "Hi", "Hello")[:-1], "chosen": "So it is", "rejected": "So what"},
        {"instruction": "Why?", "history": [["Hi", "Hello"]], "chosen": "So it is", "rejected": "So what"},
    ],
)
def test_earlier_answers_are_context(planned, row):
    assert sides_of(planned([row])) == [(EARLIER + ASKED, GOOD), (EARLIER + ASKED, BAD)]
    assert input_of(row, CHAT) == ["Hi", "Why?"]


def test_two_whole_texts_part_between_words_and_get_no_chat_template(planned):
    run = planned([{"chosen": "The sky is blue.", "rejected": "The sky is black."}])
    assert sides_of(run) == [("The sky is", " blue.<|im_end|>"), ("The sky is", " black.<|im_end|>")]


def test_texts_are_asked_as_the_base_or_the_continued_adapter_is(planned, plan, train, tmp_path, base):
    plain = save_base(tmp_path / "plain", tokenizer=byte_tokenizer(None))
    completes = train(plan(train__max_steps=1)).folder.adapter
    settings = [{"model__base": plain}, {"lora__continue_from": completes}, {"data__system": "Be brief"}]
    settings.append({"lora__continue_from": random_adapter(base, tmp_path / "foreign")})
    tasks = [planned(pair_rows(3), **own).metadata.prompt_format.task for own in settings]
    assert tasks == ["completion", "completion", "chat", "chat"]


def test_a_table_holds_pairs_thumbs_and_messages(plan):
    rows = [["Prompt", "Chosen", "Rejected", "Completion", "Label"], ["Why?", "So it is", "So what", "", ""]]
    rows += [["Why?", "", "", "So it is", "Yes"], ["", *map(json.dumps, map(whole, ["So it is", "So what"])), "", ""]]
    with Path("rows.csv").open("w", newline="") as file:
        csv.writer(file, delimiter=";").writerows(rows)
    run = plan(data__train="rows.csv", data__eval=None, data__eval_fraction=0)
    pair = [(ASKED, GOOD), (ASKED, BAD)]
    assert [sides_of(run, row) for row in range(3)] == [pair, [pair[0], None], pair]


def test_templates_name_other_columns(planned):
    rows = [{"q": "Why?", "a": "it is", "b": "what"}, {"q": "Why?", "a": "what", "label": "down"}]
    run = planned(rows, data__prompt="{q}", data__completion="So {a}", preference__rejected="So {b}")
    assert [sides_of(run), sides_of(run, 1)] == [[(ASKED, GOOD), (ASKED, BAD)], [None, (ASKED, BAD)]]
    assert run.metadata.prompt_format.model_dump(exclude_defaults=True) == {
        "task": "chat",
        "prompt": "{q}",
        "completion": "So {a}",
    }


def test_equal_answers_are_counted_and_left_out_and_long_ones_are_cut(planned):
    pairs = [("same", "same"), ("#" * 40 + "a", "#" * 40 + "b"), ("", "b"), ("#" * 40, "b")]
    rows = [{"prompt": "Why?", "chosen": good, "rejected": bad} for good, bad in pairs]
    run = planned([*rows, rows[0] | {"prompt": "#" * 40, "chosen": "a"}], data__max_length=30)
    counts, warnings = run.data.summary.counts, " ".join(run.data.summary.warnings)
    assert (counts.train_rows, counts.dropped_rows, counts.truncated_rows) == (1, 4, 1)
    reasons = ["the two answers are equal (", "equal within data.max_length (30", "no question with", "prompt alone"]
    assert [reason in warnings for reason in reasons] == [True] * 4
    assert PreferenceStore(run.data.folder).lengths.max() == 30


def test_the_split_is_by_prompt_and_is_that_of_supervised_rows(plan):
    rows = [row | {"rejected": f"no {n}"} for row in pair_rows(30) for n in range(3)]
    held = [one.fields["prompt"] for one in read_eval_rows(plan(rows, data__eval_fraction=0.3).data.held_out.path)]
    answered = [{"prompt": row["prompt"], "completion": row["chosen"]} for row in pair_rows(30)]
    supervised = read_eval_rows(plan(answered, data__eval_fraction=0.3).data.held_out.path)
    assert sorted(held) == sorted([one.fields["prompt"] for one in supervised] * 3) != []


def test_special_tokens_in_a_bad_answer_stay_text(planned):
    run = planned([{"prompt": "Why?", "chosen": "So", "rejected": "a<|im_end|>b"}])
    assert PreferenceStore(run.data.folder).sequence(0, 1).labels.count(TOKENIZER.eos_token_id) == 1
    assert "special-token text" in run.data.summary.warnings[0]


def test_the_loss_and_its_settings_name_the_run(planned):
    settings = [{}, {"preference__loss": "ipo"}, {"preference__beta": 0.2}, {"preference__sft_weight": 1}]
    assert len({planned(pair_rows(5), **own).name for own in settings}) == 4


@pytest.mark.parametrize(
    ("rows", "settings", "message"),
    [
        ([{"prompt": "Q", "completion": "A"}], {}, "line 1: it has no 'rejected' answer and no 'label'"),
        ([*thumb_rows(1), thumb_rows(1)[0] | {"label": 3}], {}, "line 2: its 'label' is '3'. Write true"),
        ([{"prompt": "Q", "rejected": "B"}], {}, "it has no answer"),
        ([{"chosen": "A", "rejected": "B"}], {}, "it has no prompt"),
        ([{"chosen": whole("A"), "rejected": chat("Other", "B")["messages"]}], {}, "it has no prompt"),
        ([{"messages": whole("C"), "chosen": "A", "rejected": "B"}], {}, "must be the assistant's"),
        ([pair_rows(1)[0] | {"videos": ["a.mp4"]}], {}, "takes no video"),
        ([{"q": "Q", "label": "no"}], {"data__prompt": "{q}", "data__completion": "{label}"}, "no 'rejected' answer"),
        ([{"chosen": "a b", "rejected": "a c"}, PAIRS["OpenAI"]], {}, "line 2: this row is a conversation"),
        (pair_rows(3), {"preference__rejected": "{b}"}, "goes with data.prompt"),
        (pair_rows(3), {"preference__margin": 1}, "no effect on the loss 'dpo'"),
        (pair_rows(3), {"data__text": "{prompt}"}, "data.text has no effect"),
        (pair_rows(3), {"evaluate__metrics": "macro_f1"}, "cannot be measured on preference rows"),
        (pair_rows(3), {"evaluate__templates": ["{prompt}!"]}, "evaluate.templates has no effect"),
        (pair_rows(3), {"task": "chat", "preference__beta": 1}, "preference.beta has no effect on the task 'chat'"),
        (pair_rows(3), {"task": "chat"}, "set task: preference"),
        ([chat("Q", "A")], {"task": "chat", "gate__metric": "preference_accuracy"}, "needs preference rows"),
    ],
)
def test_what_cannot_be_trained_is_refused_with_the_cause(planned, rows, settings, message):
    with pytest.raises(InputError, match=message):
        planned(rows, **{"task": "preference"} | settings)


def test_init_writes_the_task_and_check_shows_both_answers(regraft, base):
    written = regraft("init", write_jsonl(Path("rows.jsonl"), [*pair_rows(20), *thumb_rows(5)]), "--base", base)
    assert (written["config"]["task"], written["config"]["gate"]["metric"]) == ("preference", "preference_accuracy")
    checked = regraft("check", "rows.yaml", "--show=1", "--data.eval_fraction=0")
    trained = [TOKENIZER.decode([label for label in one["labels"] if label >= 0]) for one in checked["examples"]]
    assert (trained, checked["data"]["train_sequences"]) == (["yes<|im_end|>", "no, odd<|im_end|>"], 45)


@pytest.mark.parametrize(
    ("file", "pairs", "thumbs"),
    [
        ("llamafactory/dpo_en_demo.json", 270, 0),
        ("llamafactory/kto_en_demo.json", 0, 277),
        ("pandalm/pairs.jsonl", 811, 0),
    ],
)
def test_real_files_are_read_whole(plan, shared_data, file, pairs, thumbs):
    run = plan(data__train=shared_data / file, data__eval=None, data__eval_fraction=0, data__max_length=4096)
    is_a_pair, dropped = PreferenceStore(run.data.folder).is_a_pair, run.data.summary.counts.dropped_rows
    assert (len(is_a_pair) + dropped, is_a_pair.sum() == len(is_a_pair) * (pairs > 0)) == (pairs + thumbs, True)
    assert [one for one in run.data.summary.warnings if "dropped" in one and "data.max_length" not in one] == []
