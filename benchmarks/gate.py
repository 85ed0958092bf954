"""Simulations of the gate, through the code that decides real promotions. docs/gate.md has the results.

python benchmarks/gate.py [equal] [gains] [year]
"""

import argparse
from collections.abc import Callable, Iterator
from functools import cache
from statistics import NormalDist

import numpy as np
from numpy.typing import NDArray

from regraft.config.schema.evaluation import GateConfig
from regraft.evaluation.metrics import find_metric
from regraft.evaluation.results import Outcome
from regraft.gate.comparison import Interval, pair_rows, paired_bootstrap
from regraft.gate.policy import compare_with_rival

Random = np.random.Generator
Answers = NDArray[np.bool_]
Rule = Callable[[Answers, Answers], bool]
"""Takes which rows the candidate and the champion have right, and says whether to promote."""

SIZES = (50, 200, 2000)
CORRELATION = 0.9
"""Of a row's difficulty, between two models."""
WORDS = np.array([f"w{number}" for number in range(500)])


def difficulties(random: Random, shared: NDArray[np.float64]) -> NDArray[np.float64]:
    return CORRELATION**0.5 * shared + (1 - CORRELATION) ** 0.5 * random.standard_normal(shared.shape)


def answers(random: Random, shared: NDArray[np.float64], accuracy: float) -> Answers:
    return difficulties(random, shared) < NormalDist().inv_cdf(accuracy)


def interval(candidate: Answers, champion: Answers) -> Interval:
    return _interval(tuple(np.bincount(2 * candidate + champion, minlength=4).tolist()))


@cache
def _interval(counts: tuple[int, ...]) -> Interval:
    """The gate's result depends only on how many rows there are of each kind, so it can be remembered."""
    scores = np.repeat([(0.0, 0.0), (0, 1), (1, 0), (1, 1)], counts, axis=0)
    candidate, champion = (np.column_stack([column, np.ones(len(scores))]) for column in scores.T)
    return paired_bootstrap(candidate, champion, find_metric("exact_match"), GateConfig().confidence)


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


RULES: dict[str, Rule] = {
    "always": lambda candidate, champion: True,
    "the score is higher": lambda candidate, champion: candidate.sum() > champion.sum(),
    "the gate, `min_gain: 0`": lambda candidate, champion: interval(candidate, champion).clears(0),
    "the gate, `min_gain: -0.01`": lambda candidate, champion: interval(candidate, champion).clears(-0.01),
}


def year(random: Random, rows: int, rule: Rule) -> tuple[int, float]:
    """The harmful promotions, and the mean true accuracy in service."""
    accuracies = np.linspace(0.85, 0.90, 365) + random.normal(0, 0.005, 365) - 0.05 * (random.random(365) < 0.03)
    shared = random.standard_normal(rows)
    served, champion, harmful = [accuracies[0]], answers(random, shared, accuracies[0]), 0
    for accuracy in accuracies[1:]:
        candidate = answers(random, shared, accuracy)
        promoted = rule(candidate, champion)
        harmful += promoted and accuracy < served[-1] - 0.01
        champion = candidate if promoted else champion
        served.append(accuracy if promoted else served[-1])
    return harmful, float(np.mean(served))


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


def year_table() -> None:
    show("Promote when", "200 rows: harmful a year, mean accuracy served", "2,000 rows")
    for name, rule in RULES.items():
        years = ([year(np.random.default_rng(seed), rows, rule) for seed in range(200)] for rows in SIZES[1:])
        show(name, *("{:.2f}, {:.1%}".format(*np.mean(results, axis=0)) for results in years))


def show(*cells: str) -> None:
    print("|", " | ".join(cells), "|", flush=True)


if __name__ == "__main__":
    tables = {"equal": equal_table, "gains": gains_table, "year": year_table}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tables", nargs="*", choices=[[], *tables], metavar="TABLE")
    for table in parser.parse_args().tables or tables:
        tables[table]()
