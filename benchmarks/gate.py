"""Simulations of the strict gate, through the code that decides real promotions. docs/gate.md has the results.

python benchmarks/gate.py [equal] [gains]
"""

import argparse
from collections.abc import Iterator
from functools import cache
from statistics import NormalDist

import numpy as np
from numpy.typing import NDArray

from regraft.config.schema.evaluation import GateConfig
from regraft.evaluation.results import Outcome
from regraft.gate.bounds import Gains, Interval
from regraft.gate.comparison import pair_rows
from regraft.gate.policy import compare_with_rival

Random = np.random.Generator
Answers = NDArray[np.bool_]

SIZES = (50, 200, 2000)
CORRELATION = 0.9
"""Of a row's difficulty, between two models."""
WORDS = np.array([f"w{number}" for number in range(500)])


def difficulties(random: Random, shared: NDArray[np.float64]) -> NDArray[np.float64]:
    return CORRELATION**0.5 * shared + (1 - CORRELATION) ** 0.5 * random.standard_normal(shared.shape)


def answers(random: Random, shared: NDArray[np.float64], accuracy: float) -> Answers:
    return difficulties(random, shared) < NormalDist().inv_cdf(accuracy)


def interval(candidate: Answers, champion: Answers) -> Interval:
    return _interval(int((candidate > champion).sum()), int((candidate < champion).sum()), len(candidate))


@cache
def _interval(wins: int, losses: int, rows: int) -> Interval:
    parts = np.repeat([1.0, -1, 0], [wins, losses, rows - wins - losses])
    return Gains(parts, np.ones(rows), span=1).interval(GateConfig().confidence)


def promotion_rate(rows: int, gain: float, trials: int) -> float:
    random, promoted = np.random.default_rng(rows), 0
    for _ in range(trials):
        shared = random.standard_normal(rows)
        promoted += interval(answers(random, shared, 0.85 + gain), answers(random, shared, 0.85)).clears(0)
    return promoted / trials


def equal_models(random: Random, metric: str, rows: int) -> Iterator[list[Outcome]]:
    """Two models' outcomes, drawn alike."""
    shared, lengths, labels = random.standard_normal(rows), random.integers(5, 30, rows), random.integers(77, size=rows)
    sentences = [random.choice(WORDS, length) for length in lengths] if metric == "bleu" else []
    for _ in range(2):
        difficulty = difficulties(random, shared)
        if metric == "bleu":
            slips = (
                random.random(len(words)) < NormalDist().cdf(d - 1)
                for words, d in zip(sentences, difficulty, strict=True)
            )
            texts = [
                (" ".join(words), " ".join(np.where(slip, "x", words)))
                for words, slip in zip(sentences, slips, strict=True)
            ]
        else:
            guesses = np.where(difficulty < NormalDist().inv_cdf(0.85), labels, random.integers(77, size=rows))
            texts = list(zip(map(str, labels), map(str, guesses), strict=True))
        losses = lengths * np.exp(1.5 * difficulty - 2)  # heavy-tailed, as real losses are
        yield [_outcome(row, losses[row], lengths[row], *texts[row]) for row in range(rows)]


def _outcome(row: int, loss: float, tokens: int, reference: str, prediction: str) -> Outcome:
    names = dict.fromkeys(("row_id", "group", "prompt"), str(row))
    sizes = dict.fromkeys(("label_tokens", "label_bytes"), tokens)
    return Outcome(loss_sum=loss, reference=reference, prediction=prediction, **names, **sizes)


def false_promotion_rate(metric: str, rows: int, trials: int) -> float:
    random, gate = np.random.default_rng(rows), GateConfig(metric=metric)
    pairs = (pair_rows(*equal_models(random, metric, rows), metric) for _ in range(trials))
    return sum(compare_with_rival(gate, pair, "the champion").passed for pair in pairs) / trials


def equal_table() -> None:
    show("Metric", *(f"{rows:,} rows" for rows in SIZES))
    show("`exact_match`", *(f"{promotion_rate(rows, 0, 10_000):.1%} of 10,000" for rows in SIZES))
    for metric, trials in {"loss": (2000, 2000, 300), "macro_f1": (500, 500, 100), "bleu": (300, 300, 100)}.items():
        cases = zip(SIZES, trials, strict=True)
        show(f"`{metric}`", *(f"{false_promotion_rate(metric, rows, count):.1%} of {count:,}" for rows, count in cases))


def gains_table() -> None:
    show("True gain", *(f"{rows:,} rows" for rows in SIZES))
    for gain in (0.02, 0.05):
        show(f"{gain * 100:g} points", *(f"{promotion_rate(rows, gain, 10_000):.1%}" for rows in SIZES))


def show(*cells: str) -> None:
    print("|", " | ".join(cells), "|", flush=True)


if __name__ == "__main__":
    tables = {"equal": equal_table, "gains": gains_table}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tables", nargs="*", choices=[[], *tables], metavar="TABLE")
    for table in parser.parse_args().tables or tables:
        tables[table]()
