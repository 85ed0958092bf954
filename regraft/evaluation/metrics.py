"""From each row's outcome to a model's metrics."""

import math
from collections.abc import Callable, Sequence

from regraft.config.schema import Metric
from regraft.records import Record

GENERATED: set[Metric] = {"exact_match"}
"""The metrics that need the model's own answers."""


class Outcome(Record):
    """How one model did on one row."""

    row_id: str
    in_training: bool
    loss_sum: float
    label_tokens: int
    prompt: str | None = None
    reference: str | None = None
    prediction: str | None = None
    exact_match: bool | None = None


def matches_exactly(prediction: str, reference: str) -> bool:
    return prediction.strip() == reference.strip()


def summarise(outcomes: Sequence[Outcome], metrics: Sequence[Metric]) -> dict[str, float]:
    return {name: _METRICS[name](outcomes) for name in metrics} if outcomes else {}


def _loss(outcomes: Sequence[Outcome]) -> float:
    return sum(outcome.loss_sum for outcome in outcomes) / sum(outcome.label_tokens for outcome in outcomes)


_METRICS: dict[Metric, Callable[[Sequence[Outcome]], float]] = {
    "loss": _loss,
    "perplexity": lambda outcomes: math.exp(min(_loss(outcomes), 700)),  # beyond that a float overflows
    "exact_match": lambda outcomes: sum(bool(outcome.exact_match) for outcome in outcomes) / len(outcomes),
}
