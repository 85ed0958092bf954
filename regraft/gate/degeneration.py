"""Finds the usual failures of training on preferences and rewards, which the gate's metric rewards or cannot see.

A candidate's own answers are held against the base's and against the good answers of the rows. A champion's can make
a limit stricter, but never looser. Otherwise each night could drift a little further.
"""

from collections import Counter
from collections.abc import Callable, Iterator
from statistics import fmean
from typing import NamedTuple

from regraft.evaluation.metrics import find_metric
from regraft.evaluation.metrics.preferences import repetition
from regraft.evaluation.results import Outcome, Rows
from regraft.gate.guards import GuardCheck


class _Sign(NamedTuple):
    name: str
    words: str
    measure: Callable[[Rows], float]
    limit: Callable[[float], float]
    """From the usual value."""


def _mean(score: Callable[[Outcome], float]) -> Callable[[Rows], float]:
    return lambda rows: fmean(map(score, rows))


def _sameness(rows: Rows) -> float:
    return (max(Counter(row.prediction.strip() for row in rows).values()) - 1) / len(rows)


_SIGNS = [
    _Sign(
        "empty_answers",
        "the share of its answers that are empty",
        _mean(lambda row: not row.prediction.strip()),
        lambda usual: usual + 0.1,
    ),
    _Sign(
        "repetition",
        "the share of repeated phrases in its answers",
        _mean(lambda row: repetition(row.prediction)),
        lambda usual: usual + 0.2,
    ),
    _Sign("same_answers", "the share of prompts that get its commonest answer", _sameness, lambda usual: usual + 0.3),
    _Sign(
        "answer_length",
        "the length of its answers in characters",
        _mean(lambda row: len(row.prediction)),
        lambda usual: 2 * usual + 20,
    ),
    _Sign(
        "endless_answers",
        "the share of its answers that do not end",
        _mean(lambda row: row.cut_short),
        lambda usual: usual + 0.3,
    ),
    _Sign("base_loss", "the base's loss on its answers", find_metric("base_loss").value, lambda usual: usual + 1),
    # The lead over the bad answers can grow while both become ever less likely.
    _Sign("loss", "its loss on the good answers", find_metric("loss").value, lambda usual: usual + 1),
]


def check_degeneration(candidate: Rows, base: Rows, champion: Rows = ()) -> Iterator[GuardCheck]:
    """On the prompts that the candidate and the base have both answered."""
    ids = {row.row_id for row in candidate}.intersection(row.row_id for row in base)
    one_each = set({row.prompt: row.row_id for row in candidate if row.row_id in ids}.values())
    ours, *others = ([row for row in rows if row.row_id in one_each] for rows in (candidate, base, champion))
    good = list({row.prompt: _as_its_answer(row) for row in base if row.row_id in ids and _has_one(row)}.values())
    signs = _SIGNS if any(row.label_tokens for row in ours) else _SIGNS[:-1]
    for name, words, measure, limit_from in signs if ours else ():
        usual = max(min(map(measure, filter(None, others))), measure(good) if good else 0.0)
        value, limit = measure(ours), limit_from(usual)
        finding = f"{words} is {_figure(value)}, {'over' if value > limit else 'within'} the limit of {_figure(limit)}"
        finding += f" (usually {_figure(usual)})"
        yield GuardCheck(metric=name, set=None, passed=value <= limit, rows=len(ours), finding=finding)


def _has_one(row: Outcome) -> bool:
    """Whether it has a good answer."""
    return bool(row.label_tokens or row.reference.strip())


def _as_its_answer(of_base: Outcome) -> Outcome:
    """The outcome of a model that gives the row's good answer."""
    read = of_base.loss_sum, of_base.label_tokens
    given = {"prediction": of_base.reference, "cut_short": False, "loss_sum": 0.0}
    return of_base.model_copy(update=given | {"base_loss": read})


def _figure(value: float) -> str:
    return f"{value:,.0f}" if value >= 10 else f"{value:.2f}"
