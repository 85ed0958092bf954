"""Nightly exports of made-up tickets, and what regraft makes of them before any training."""

import random
from pathlib import Path

from regraft import load_config
from regraft.runs.validation import RunInputs

from tiny import write_jsonl

TOPICS = {
    "billing": "invoice charge",
    "login": "password account",
    "shipping": "parcel courier",
    "crypto": "bitcoin wallet",
}
FILLER = ["my", "the", "please", "help", "today", "again", "why", "is", "not", "working"]


def tickets(count, start=0, labels=("billing", "login", "shipping")):
    rows = []
    for number in range(start, start + count):
        chance, label = random.Random(number), labels[number % len(labels)]
        words = [*chance.sample(FILLER, 3), chance.choice(TOPICS[label].split()), str(number)]
        rows.append({"id": number, "text": " ".join(words).capitalize() + "?", "label": label})
    return rows


def relabelled(rows, label="Unassigned", share=0.7):
    return [row | {"label": label} if n % 10 < 10 * share else row for n, row in enumerate(rows)]


def tonight(rows, **overrides):
    path = write_jsonl(Path(f"export-{len(list(Path().glob('export-*')))}.jsonl"), rows)
    settings = {
        "model.base": "unused",
        "data.train": str(path),
        "data.prompt": "{text}\n",
        "data.completion": "{label}",
    }
    return RunInputs(
        load_config(overrides=settings | {key.replace("__", "."): one for key, one in overrides.items()})
    ).tonight
