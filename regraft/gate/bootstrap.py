"""The gain of one model over another, and how sure it is.

This is a paired bootstrap with Dirichlet weights on the groups. A plain one is too sure of itself when few groups
differ: three wins and no loss would pass at 95%. So each bound is drawn with one imagined group more, in which the
most telling real difference goes against that bound. For right-or-wrong answers, the lower bound is then above zero
just when the exact sign test says so.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from statistics import NormalDist

import numpy as np

from regraft.evaluation.statistics import Metric, Numbers

_FEWEST_DRAWS, _DRAWS_BEYOND_THE_BOUND = 10_000, 200
_NUMBERS_AT_ONCE = 4_000_000
_ROUNDING = 1e-12
_POWER = 0.8


@dataclass(frozen=True)
class Interval:
    """Each bound is one-sided. A gain is positive when the candidate is better."""

    gain: float
    low: float
    high: float
    groups: int
    confidence: float

    @property
    def has_enough_groups(self) -> bool:
        """With fewer, even winning every one of them could be luck."""
        return 0.5**self.groups <= 1 - self.confidence

    def clears(self, min_gain: float) -> bool:
        return self.has_enough_groups and self.low > min_gain

    def groups_needed(self, margin: float) -> float:
        """About how many would show, four times in five, a true gain that is `margin` above the least."""
        z = NormalDist().inv_cdf(max(self.confidence, 0.6))
        spread = (self.gain - self.low) * (z + NormalDist().inv_cdf(_POWER)) / z
        return max(self.groups * (spread / margin) ** 2, -2 * math.log2(1 - self.confidence))


def paired_bootstrap(
    candidate: Numbers, rival: Numbers, metric: Metric, confidence: float, fear_the_worst: bool = False
) -> Interval:
    """Takes each model's statistics, one line for each group. The same groups in any order give the same interval.

    "Not much worse" can be false through rare, total failures that no row happens to show. So with `fear_the_worst`,
    the lower bound also allows for an imagined group that loses the metric's whole span.
    """
    width, groups = candidate.shape[1], len(candidate)

    def gain(sums: Numbers) -> Numbers:
        difference = metric.total(sums[..., :width]) - metric.total(sums[..., width:])
        return difference if metric.higher_is_better else -difference

    # Groups with equal statistics share one draw, which makes right-or-wrong metrics instant at any size.
    kinds, counts = np.unique(np.hstack([candidate, rival]), axis=0, return_counts=True)
    swapped, sums = np.roll(kinds, width, axis=1), counts @ kinds
    influence = gain(sums) - gain(sums - kinds + swapped)
    top = np.abs(influence).argmax()
    if abs(influence[top]) < _ROUNDING and abs(gain(sums)) < _ROUNDING:
        unseen = metric.span * (1 - (1 - confidence) ** (1 / groups))  # a share of groups that could all be missed
        return Interval(0.0, -unseen, unseen, groups, confidence)
    win, loss = (kinds[top], swapped[top]) if influence[top] > 0 else (swapped[top], kinds[top])

    def bounds(weights: Numbers, extra: Numbers) -> tuple[Numbers, Numbers]:
        drawn = weights @ kinds
        lows = gain(drawn + extra * loss)
        if fear_the_worst and metric.span:
            share = extra[:, 0] / (extra[:, 0] + weights.sum(axis=1))
            lows = np.minimum(lows, (1 - share) * gain(drawn) - share * metric.span)
        return lows, gain(drawn + extra * win)

    lows, highs = np.hstack([bounds(*draw) for draw in _draws(kinds, counts, confidence)])
    low, high = np.quantile(lows, 1 - confidence), np.quantile(highs, confidence)
    return Interval(float(gain(sums)), float(low), float(high), groups, confidence)


def _draws(kinds: Numbers, counts: np.ndarray, confidence: float) -> Iterator[tuple[Numbers, Numbers]]:
    """The weights of each kind of group, and of the imagined one. The seed is fixed: no rerun gets lucky."""
    random = np.random.default_rng(0)
    total = max(_FEWEST_DRAWS, round(_DRAWS_BEYOND_THE_BOUND / (1 - confidence)))
    step = max(1, _NUMBERS_AT_ONCE // max(kinds.shape))
    for start in range(0, total, step):
        size = min(step, total - start)
        yield random.standard_gamma(counts, (size, len(counts))), random.standard_exponential((size, 1))
