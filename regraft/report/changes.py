"""The rows on which the candidate and its rival differ most."""

from dataclasses import dataclass

from regraft.config.judging import metric_name
from regraft.evaluation.metrics import find_metric
from regraft.evaluation.outcomes import Outcome
from regraft.evaluation.scores import EvalFolder
from regraft.gate.pairing import read_pairs

_ROWS_SHOWN = 15


@dataclass(frozen=True)
class Change:
    gain: float
    candidate: Outcome
    rival: Outcome


@dataclass(frozen=True)
class Changes:
    metric: str
    is_right_or_wrong: bool
    answer_field: str | None
    better: list[Change]
    worse: list[Change]
    better_count: int
    worse_count: int


def find_changes(folder: EvalFolder, rival: str, metrics: list[str]) -> Changes:
    """By the first of `metrics` that looks at answers, on the rows that the gate may use."""
    asked = next((name for name in metrics if find_metric(name).needs != "loss"), metrics[0])
    pairs = read_pairs(folder, rival, asked)
    scores = [
        pairs.metric.row_scores(rows) if pairs.per_byte else _stored(rows, asked)
        for rows in (pairs.candidate, pairs.rival)
    ]
    sign = 1 if pairs.metric.higher_is_better else -1
    changes = [
        Change(sign * (ours - theirs), *rows)
        for ours, theirs, *rows in zip(*scores, pairs.candidate, pairs.rival, strict=True)
    ]
    better, worse = [change for change in changes if change.gain > 0], [change for change in changes if change.gain < 0]
    return Changes(
        metric=pairs.metric_name,
        is_right_or_wrong={*scores[0], *scores[1]} <= {0, 1} and pairs.metric.needs != "rankings",
        answer_field={"answers": "prediction", "choices": "choice", "rankings": "prediction"}.get(pairs.metric.needs),
        better=_largest(better),
        worse=_largest(worse),
        better_count=len(better),
        worse_count=len(worse),
    )


def _stored(rows: list[Outcome], metric: str) -> list[float]:
    return [row.scores[metric_name(metric)] for row in rows]


def _largest(changes: list[Change]) -> list[Change]:
    """One for each prompt."""
    largest: dict[str, Change] = {}
    for change in sorted(changes, key=lambda change: -abs(change.gain)):
        largest.setdefault(change.candidate.prompt or change.candidate.row_id, change)
    return list(largest.values())[:_ROWS_SHOWN]
