"""What is trained: real rows, and random weights in the shapes of real models."""

import csv
import json
import random
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import cycle
from pathlib import Path
from typing import Any

import torch
import transformers

from regraft.data.store import StoreWriter
from regraft.data.tokenize import EMPTY, Example
from regraft.models.loading import best_device

Encode = Callable[[str], list[int]]

_SIZES = (
    *("vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers"),
    *("num_attention_heads", "num_key_value_heads", "tie_word_embeddings"),
)
SHAPES = {
    "135M": (49152, 576, 1536, 30, 9, 3, True),  # SmolLM2-135M
    "135M, 2 layers": (49152, 576, 1536, 2, 9, 3, True),
    "1B": (128256, 2048, 8192, 16, 32, 8, True),  # Llama 3.2 1B
    "8B": (128256, 4096, 14336, 32, 32, 8, False),  # Llama 3.1 8B
}
LONGEST = 16_000
SYSTEM = (
    "You route messages for the support desk of a retail bank. Read the customer's message and reply with the one "
    "intent that describes it best. Write the intent in lower case, with underscores between its words, and add "
    "nothing else: no greeting, no explanation and no punctuation. Intents cover cards, transfers, top-ups, cash "
    "withdrawals, exchange rates, fees, refunds and identity checks. If a message touches on several, choose the one "
    "that the customer most wants solved. Never ask a question in return."
)


def _turn(role: str, text: str) -> str:
    return f"<|im_start|>{role}\n{text}<|im_end|>\n"


def _exchange(before: Example, question: str, answer: str, encode: Encode) -> Example:
    return before.followed_by(
        encode(f"{_turn('user', question)}<|im_start|>assistant\n"), encode(f"{answer}<|im_end|>")
    )


def _shuffled(path: Path) -> Iterator[dict[str, str]]:
    with path.open(encoding="utf-8") as file:
        rows = list(csv.DictReader(file) if path.suffix == ".csv" else map(json.loads, file))
    return cycle(random.Random(0).sample(rows, len(rows)))


def short_rows(data: Path, encode: Encode) -> Iterator[Example]:
    for row in _shuffled(data / "banking77/train.csv"):
        yield EMPTY.followed_by(encode(row["text"] + "\n"), encode(row["category"] + "<|im_end|>"))


def shared_prompt(data: Path, encode: Encode) -> Iterator[Example]:
    system = EMPTY.followed_by(encode(_turn("system", SYSTEM)), [])
    for row in _shuffled(data / "banking77/train.csv"):
        yield _exchange(system, row["text"], row["category"], encode)


def gsm8k(data: Path, encode: Encode) -> Iterator[Example]:
    for row in _shuffled(data / "gsm8k/train.jsonl"):
        yield EMPTY.followed_by(encode(row["question"] + "\n"), encode(row["answer"] + "<|im_end|>"))


def long_chats(data: Path, encode: Encode) -> Iterator[Example]:
    """GSM8K's problems as the turns of chats, which are cut to lengths from 4,000 to 16,000 tokens."""
    problems = _shuffled(data / "gsm8k/train.jsonl")
    for length in cycle(range(4000, LONGEST + 1, 4000)):
        chat = EMPTY
        while len(chat) < length:
            chat = _exchange(chat, *next(problems).values(), encode)
        yield Example(chat.input_ids[:length], chat.labels[:length])


@dataclass(frozen=True)
class Workload:
    shape: str
    rows: Callable[[Path, Encode], Iterator[Example]]
    batch_size: int
    steps: int
    warm_up: int
    """The first steps, which count towards the wall time but not the speed."""

    def prepare(self, folder: Path, data: Path, tokenizer: Any, dtype: torch.dtype) -> None:
        """Writes the model and the rows that every trainer reads."""
        sizes = dict(zip(_SIZES, SHAPES[self.shape], strict=True))
        config = transformers.LlamaConfig(**sizes, max_position_embeddings=LONGEST)
        torch.manual_seed(0)
        with best_device():  # A CPU takes minutes to draw 8 billion numbers.
            transformers.AutoModelForCausalLM.from_config(config, dtype=dtype).save_pretrained(folder / "base")
        torch.cuda.empty_cache()
        tokenizer.save_pretrained(folder / "base")
        rows = self.rows(data, lambda text: tokenizer.encode(text, add_special_tokens=False))
        with StoreWriter(folder) as store:
            for number in range(self.steps * self.batch_size):
                store.add([next(rows)], number, weight=1.0)


WORKLOADS = {
    "cpu": {
        "short": Workload("135M", short_rows, batch_size=16, steps=42, warm_up=2),
        "shared": Workload("135M", shared_prompt, batch_size=16, steps=6, warm_up=1),
        "long": Workload("135M, 2 layers", long_chats, batch_size=1, steps=5, warm_up=1),
    },
    "cuda": {
        "gsm8k": Workload("1B", gsm8k, batch_size=32, steps=60, warm_up=30),
        "gsm8k-8b": Workload("8B", gsm8k, batch_size=32, steps=30, warm_up=15),
        "shared": Workload("1B", shared_prompt, batch_size=128, steps=60, warm_up=30),
        "long": Workload("1B", long_chats, batch_size=4, steps=8, warm_up=4),
    },
}
