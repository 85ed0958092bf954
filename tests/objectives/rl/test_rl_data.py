"""Rows of prompts in every layout, and the settings that do not fit them."""

from pathlib import Path

import pytest
from transformers import AutoTokenizer

from regraft import InputError, load_config
from regraft.data.readers import rows_of
from regraft.objectives.rl.store import PromptStore
from regraft.runs.current_rows import CurrentFiles

from rewards import prompt_rows
from tiny import byte_tokenizer, chat, parity_rows, save_base, write_jsonl
from traced import trace

RL = {"rl__rewards": ["repetition"], "data__eval_fraction": 0}
ASKED = "<|im_start|>user\nQ<|im_end|>\n<|im_start|>assistant\n"


@pytest.mark.parametrize(
    ("row", "settings", "prompt", "reference"),
    [
        ({"prompt": "Q"}, {}, ASKED, ""),
        ({" Prompt ": "Q", "solution": "7", "label": "true"}, {}, ASKED, ""),
        ({"prompt": "Q", "completion": "A"}, {}, ASKED, "A"),
        ({"question": "Q", "response": None}, {}, ASKED, ""),
        ({"prompt": chat("Q")["messages"]}, {}, ASKED, ""),
        (chat("Q"), {}, ASKED, ""),
        (chat("Q", "A"), {}, ASKED, "A"),
        (chat("Q", "B", "Q"), {}, f"{ASKED}B<|im_end|>\n{ASKED}", ""),
        (chat("Q", "B", "Q", "A"), {}, f"{ASKED}B<|im_end|>\n{ASKED}", "A"),
        ({"instruction": "Q", "input": "", "output": "A"}, {}, ASKED, "A"),
        ({"prompt": "Q", "chosen": "A", "rejected": "B"}, {}, ASKED, "A"),
        ({"prompt": "Q", "completion": "B", "label": False}, {}, ASKED, ""),
        ({"text": "Q"}, {"data__prompt": "{text}"}, ASKED, ""),
        ({"text": "Q", "n": 7}, {"data__prompt": "{text}", "data__completion": "#{n}"}, ASKED, "#7"),
        ({"prompt": "Q"}, {"data__system": "S"}, f"<|im_start|>system\nS<|im_end|>\n{ASKED}", ""),
    ],
    ids=str,
)
def test_a_row_gives_its_prompt_and_any_answer_as_the_reference(plan, base, row, settings, prompt, reference):
    store = PromptStore(plan([row], **RL, **settings).data.folder)
    assert (AutoTokenizer.from_pretrained(base).decode(store[0].input_ids), store[0].label_count) == (prompt, 0)
    assert store.row(0) == (row, store.row(0).origin, reference)


def test_a_base_without_a_chat_template_goes_on_with_the_text(plan, tmp_path):
    run = plan([{"prompt": "It was"}], **RL, model__base=save_base(tmp_path / "b", tokenizer=byte_tokenizer(None)))
    assert byte_tokenizer(None).decode(PromptStore(run.data.folder)[0].input_ids) == "It was"
    assert (run.task, run.metadata.prompt_format.task, run.config.gate.metric) == ("rl", "completion", "reward")


def test_unusable_prompts_are_counted_and_the_others_keep_their_rows(plan, regraft, config_file):
    rows = [{"prompt": ""}, {"prompt": "#" * 99}, *prompt_rows(3)]
    run = plan(
        rows,
        **RL,
        data__max_length=60,
        data__chat_template="{{ messages[0].content }}{{ messages[1:] | map(attribute='content') | join }}",
    )
    store = PromptStore(run.data.folder)
    assert (run.data.summary.counts.dropped_rows, [store.row(n).fields for n in range(3)]) == (2, rows[2:])
    shown = regraft("check", config_file, "--data.train=rows.jsonl", "--rl.rewards=repetition")
    assert set(shown["examples"][0]["labels"]) == {-100}


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"rl__rewards": [], "task": "rl"}, "needs a reward"),
        ({"rl__rewards": ["exact_mach"]}, "'exact_mach' is no reward. Did you mean 'exact_match'"),
        ({"rl__rewards": ["exact_match"]}, "line 1: exact_match needs an answer to compare with"),
        ({"rl__rewards": ["judge"]}, "needs evaluate.judge"),
        ({"rl__rewards": ["missing.py:score"]}, "Cannot import .*missing.py"),
        ({"rl__rewards": ["models:/nobody@champion"]}, "MLflow has no version of 'nobody'"),
        ({"rl__rewards": ["repetition"] * 2}, "two of them have one name"),
        ({"rl__reward_weights": [1, 2]}, "has 2 numbers for 1 rewards"),
        ({"rl__group_size": 1}, "rl.group_size cannot be"),
        ({"gate__metric": "loss"}, "loss cannot be measured on sampled answers"),
        ({"evaluate__metrics": ["token_f1"], "data__eval_fraction": 0.5}, "token_f1 needs an answer"),
        ({"data__completion": "{x}"}, "go together"),
        ({"data__text": "{x}"}, "data.text has no effect on the task 'rl'"),
        ({"task": "chat"}, "rl.rewards has no effect on the task 'chat'"),
    ],
    ids=str,
)
def test_what_does_not_fit_is_refused_before_training(plan, settings, message):
    with pytest.raises(InputError, match=message):
        plan(prompt_rows(9), **RL | settings)


def test_a_row_without_a_prompt_is_named(plan):
    with pytest.raises(InputError, match="line 2: it has no prompt"):
        plan([{"prompt": "Q"}, {"text": "Q"}], **RL)


def test_reward_is_no_metric_of_other_tasks(plan):
    with pytest.raises(InputError, match=r"reward is the sum of rl.rewards"):
        plan(parity_rows(9), gate__metric="reward")


@pytest.mark.parametrize(
    ("own", "asked", "settings", "expected"),
    [
        (prompt_rows(1), {"prompt": "Q"}, {}, {"prompt": "Q", "completion": "right"}),
        ([{"text": "a"}], {"prompt": "Q"}, {"data.prompt": "{text}"}, {"text": "Q"}),
        ([chat("a")], chat("Q"), {}, chat("Q", "right")),
    ],
)
def test_feedback_adds_prompts(config_file, own, asked, settings, expected):
    trace(asked, "wrong", correction="right")
    sources = [str(write_jsonl(Path("own.jsonl").absolute(), own)), {"traces": "tiny"}]
    config = load_config(
        config_file, settings | {"rl.rewards": ["repetition"], "data.train": sources, "data.eval": None}
    )
    assert [row.fields for file in CurrentFiles(config).train for row in rows_of(file)] == [*own, expected]
