"""What a metric is: numbers for each row, and a function of their sums. So any metric can be bootstrapped."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from regraft.evaluation.outcomes import Outcome

Numbers = NDArray[np.float64]
Rows = Sequence[Outcome]
Needs = Literal["loss", "answers", "choices", "rankings", "similarities"]


@dataclass(frozen=True)
class Metric:
    row_scores: Callable[[Rows], list[float]]
    statistics: Callable[[Rows], Numbers]
    """One line of numbers for each row, whose `scores` are filled in."""
    total: Callable[[Numbers], Numbers]
    """The metric from summed statistics, along the last axis."""
    needs: Needs
    higher_is_better: bool = True
    span: float = 0.0
    """The distance from the worst score to the best, or 0 if that is unknown."""

    def value(self, rows: Rows) -> float:
        return float(self.total(self.statistics(rows).sum(axis=0)))


def ratio(sums: Numbers) -> Numbers:
    return sums[..., 0] / sums[..., 1]


def mean_metric(
    name: str,
    score: Callable[[Outcome], float],
    needs: Needs = "answers",
    higher_is_better: bool = True,
    span: float = 1.0,
) -> Metric:
    return Metric(
        lambda rows: [float(score(row)) for row in rows],
        lambda rows: np.array([(row.scores[name], 1.0) for row in rows]),
        *(ratio, needs, higher_is_better, span),
    )
