"""How often an ordinary night is held: 300 exports of real rows, through the code that holds real nights.

The models are quick classifiers of word counts. docs/nights.md has the result.

python benchmarks/ordinary_nights.py --data DIR [--seed N]
"""

import argparse
import csv
import json
import os
import random
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from statistics import fmean

from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.naive_bayes import ComplementNB
from sklearn.pipeline import Pipeline, make_pipeline

from regraft import load_config
from regraft.data.snapshot import Snapshot
from regraft.evaluation.results import EvalFolder, Outcome, UsualScores, write_outcomes
from regraft.gate.holding import reasons_to_hold
from regraft.runs.history import Tonight, review_rows
from regraft.runs.validation import RunInputs

Rows = list[tuple[str, str]]
NIGHTS, PROMOTED = 60, 0.2
"""For each kind of source, and the share of them that brings a new champion."""


def growing(rows: Rows, chance: random.Random) -> Iterator[Rows]:
    """A tenth of the labels arrives wrong and is corrected later. Every sixth night brings a new label."""
    labels, truth = sorted({label for _, label in rows}), dict(rows)
    late, export = labels[-NIGHTS // 6 - 1 :], []
    waiting = [row for row in rows if row[1] not in late]
    for night in range(NIGHTS + 1):
        arrived = [waiting.pop() for _ in range(chance.randint(10, 150) if export else 1500)]
        export = [(text, truth[text] if chance.random() < 0.1 else label) for text, label in export]
        export += [
            (text, chance.choice(labels[: -len(late)]) if chance.random() < 0.1 else label) for text, label in arrived
        ]
        export += [row for row in rows if night % 6 == 3 and row[1] == late[night // 6]][: chance.randint(5, 120)]
        yield export


def replaced(size: int) -> Callable[[Rows, random.Random], Iterator[Rows]]:
    return lambda rows, chance: (
        chance.sample(rows, round(size * chance.uniform(0.85, 1.15))) for _ in range(NIGHTS + 1)
    )


def sliding(rows: Rows, chance: random.Random) -> Iterator[Rows]:
    """The last 2,000 rows. On every fifth night, half of the new ones are about one thing."""
    waiting, export = list(rows), []
    for night in range(NIGHTS + 1):
        topic = chance.choice(waiting)[1]
        burst = [row for row in waiting if row[1] == topic][: 50 * (night % 5 == 4)]
        waiting = [row for row in waiting if row not in burst]
        export = [*export, *burst, *(waiting.pop() for _ in range(100 - len(burst) if export else 2000))][-2000:]
        yield export


class Champion:
    def __init__(self, rows: Rows, snapshot: Snapshot) -> None:
        trained = [row for row, is_held_out in zip(rows, snapshot.held_out, strict=True) if not is_held_out]
        self.snapshot, self._trained = snapshot, {text for text, _ in trained}
        self._model: Pipeline | None = None
        if snapshot.info.has_labels:
            self._model = make_pipeline(TfidfVectorizer(), ComplementNB()).fit(*zip(*trained, strict=True))
        own = [row.scores["exact_match"] for row in self.score(rows, snapshot)]
        self.usual = UsualScores(
            version=1, champion={"exact_match": fmean(own)}, base={}, base_revision="", rows=len(own)
        )

    def score(self, rows: Rows, snapshot: Snapshot) -> list[Outcome]:
        held_out = [
            (row, f"{entry['raw']:016x}") for row, entry in zip(rows, snapshot.rows, strict=True) if entry["held_out"]
        ]
        answers = self._model.predict([text for (text, _), _ in held_out]) if self._model else [""] * len(held_out)
        sizes = {"loss_sum": 0, "label_tokens": 1, "label_bytes": 1}
        return [
            Outcome(
                row_id=name,
                group=name,
                in_training=text in self._trained,
                scores={"exact_match": answer == label},
                **sizes,
            )
            for ((text, label), name), answer in zip(held_out, answers, strict=True)
        ]


def tonight_of(rows: Rows, folder: Path) -> Tonight:
    (folder / "rows.jsonl").write_text(
        "".join(json.dumps({"prompt": text, "completion": label}) + "\n" for text, label in rows)
    )
    return RunInputs(load_config(overrides={"model.base": "unused", "data.train": str(folder / "rows.jsonl")})).tonight


def holds(nights: Iterator[Rows], chance: random.Random, folder: Path) -> Iterator[str]:
    first = next(nights)
    last_night = tonight_of(first, folder).snapshot
    champion = Champion(first, last_night)
    for rows in nights:
        tonight = tonight_of(rows, folder)
        review = review_rows(tonight, champion.snapshot, last_night).model_copy(update={"usual": champion.usual})
        write_outcomes(folder / "champion.jsonl", champion.score(rows, tonight.snapshot))
        if reasons := reasons_to_hold(review, EvalFolder(root=folder), champion=1, base_revision="another"):
            yield "; ".join(reasons)
        if reasons or chance.random() < PROMOTED:  # A person accepts a held night.
            champion = Champion(rows, tonight.snapshot)
        last_night = tonight.snapshot


def main(data: Path, seed: int, folder: Path) -> None:
    def read(name: str, text: str, answer: str) -> Rows:
        with (data / name).open(newline="", encoding="utf-8") as lines:
            rows = [(row[text], row[answer]) for row in csv.DictReader(lines)]
        return chance.sample(rows, len(rows))

    chance = random.Random(seed)
    tickets = read("banking77/train.csv", "text", "category")
    sources = {
        "Banking77: growth, corrections and new labels": growing(tickets, chance),
        "Banking77: about 800 other rows each night": replaced(800)(tickets, chance),
        "Banking77: a sliding window, with bursts": sliding(tickets, chance),
        "Reviews: about 150 other rows each night": replaced(150)(
            read("sentiment/reviews.csv", "text", "label"), chance
        ),
        "E2E: about 300 other rows each night": replaced(300)(read("e2e/trainset.csv", "mr", "ref"), chance),
    }
    for title, nights in sources.items():
        reasons = list(holds(nights, chance, folder))
        print(f"{title}: {len(reasons)} of {NIGHTS} held", *reasons, sep="\n  ", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="has banking77/, e2e/ and sentiment/")
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory(prefix="regraft-benchmark-") as scratch:
        os.environ["REGRAFT_HOME"] = str(Path(scratch, "home"))
        os.environ.pop("MLFLOW_TRACKING_URI", None)
        main(arguments.data, arguments.seed, Path(scratch))
