"""What must hold for any input, tried on seeded random ones."""

import json
import random
from pathlib import Path

import pytest

from regraft import load_config

from reference import trained_spans
from test_label_mask import END, TOKENIZER, only_example
from tiny import chat

PIECES = [
    "yes",
    " ",
    "\n",
    "é",
    "日本",
    "assistant",
    "user\n",
    "{x}",
    "<",
    "|",
    ">",
    "'",
    '"',
    "\\",
    "=",
    "#",
    ": ",
    "1e-4",
]


def words(draw):
    return "a" + "".join(draw.choices(PIECES, k=draw.randint(0, 6))) + "z"


@pytest.mark.parametrize("seed", range(3))
def test_exactly_the_answers_and_their_terminators_are_trained(seed):
    draw = random.Random(seed)
    for _ in range(50):
        pool = [words(draw) + draw.choice(["", END, "<|im_start|>"]) for _ in range(3)]
        turns = draw.choices(pool, k=2 * draw.randint(1, 4))
        example = only_example(chat(*turns), max_length=4096)
        assert trained_spans(TOKENIZER, example) == [answer + END for answer in turns[1::2]]
        assert example.input_ids.count(TOKENIZER.convert_tokens_to_ids(END)) == len(turns)

        pair = only_example({"prompt": turns[0], "completion": turns[1]}, "completion")
        assert trained_spans(TOKENIZER, pair) == [turns[1] + TOKENIZER.eos_token]


@pytest.mark.parametrize("seed", range(3))
def test_the_last_value_of_a_key_wins_whether_it_is_in_a_file_or_typed(seed):
    draw = random.Random(seed)
    values = {
        "data.system": lambda: draw.choice([words(draw), "007", "no", "1e-4", "[x", "{x}"]),
        "train.lr": lambda: draw.uniform(1, 9) * 10 ** draw.randint(-9, 0),
        "train.compile": lambda: draw.choice([True, False, "auto"]),
        "seed": lambda: draw.randrange(2**32),
        "lora.targets": lambda: draw.sample(["q_proj", "007", "no", "fc1"], draw.randint(1, 3)),
    }
    for _ in range(50):
        *files, typed = ({key: values[key]() for key in values if draw.random() < 0.6} for _ in range(3))
        for number, layer in enumerate(files):
            Path(f"{number}.yaml").write_text(json.dumps({"model.base": "org/model", "data.train": "a.csv"} | layer))
        as_text = {key: value if isinstance(value, str) else json.dumps(value) for key, value in typed.items()}
        found = load_config(["0.yaml", "1.yaml"], as_text).model_dump()
        for key, value in (files[0] | files[1] | typed).items():
            section, _, name = key.rpartition(".")
            assert (found[section] if section else found)[name] == value
