"""Confidence bounds on a gain, from how much each group of rows adds to it.

They are those of a paired bootstrap with Dirichlet weights on the groups, by a saddlepoint formula in place of draws.
A plain bootstrap is too sure of itself when few groups differ: three wins and no loss would pass at 95%. So there is
one imagined group more, which loses as much as the largest real difference. For right-or-wrong answers, the lower
bound is then above zero just when the exact sign test says so.

One large win would raise that imagined loss, and could turn a pass into a refusal. So wins may also be counted as
smaller than they are, and the best bound stands.
"""

import math
from dataclasses import dataclass, replace
from functools import cache
from statistics import NormalDist

import numpy as np

from regraft.evaluation.results import Numbers

_ROUNDING = 1e-12
_POWER = 0.8
_CAPS_IN_A_DOUBLING = 4
_CERTAIN = 40.0
"""A z-score."""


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


@dataclass(frozen=True)
class Gains:
    """The gain is the sum of `parts` over the sum of `sizes`. Each has one number for each group."""

    parts: Numbers
    sizes: Numbers
    span: float
    """The distance from the metric's worst score to its best, or 0 if it has no worst."""

    @property
    def gain(self) -> float:
        return float(self.parts.sum() / self.sizes.sum())

    def reaches(self, wanted: float, slack: float) -> bool:
        """Whether the gain plus `slack` standard errors does. Up to one of them, no larger win can make this false."""
        excess = self.parts - wanted * self.sizes
        return bool(excess.sum() + slack * np.linalg.norm(excess) >= -_ROUNDING * self.sizes.sum())

    def interval(self, confidence: float, conservative: bool = False) -> Interval:
        """With `conservative`, the lower bound's imagined group loses at least the metric's whole span.

        That is because "not much worse" can be false through rare, total failures that no row happens to show.
        """
        low = self._lower_bound(confidence, conservative)
        high = -replace(self, parts=-self.parts)._lower_bound(confidence, conservative=False)
        return Interval(self.gain, low, high, len(self.parts), confidence)

    def _lower_bound(self, confidence: float, conservative: bool) -> float:
        # Groups that are alike count once, which makes right-or-wrong metrics instant at any size.
        kinds, counts = np.unique(np.round(self.parts, 9) + 1j * self.sizes, return_counts=True)
        parts, usual_size = kinds.real, float(self.sizes.mean())
        sizes, counts, total_failure = (
            np.append(kinds.imag, usual_size),
            np.append(counts, 1),
            self.span * usual_size,
        )

        @cache
        def bound(cap: float, imagined_loss: float) -> float:
            return _quantile(np.append(np.minimum(parts, cap), -imagined_loss), sizes, counts, 1 - confidence)

        least_loss = max(-parts.min(), total_failure if conservative else 0.0)
        best = max(bound(min(cap, parts.max()), max(cap, least_loss)) for cap in _caps(parts, least_loss))
        if best > 0 or conservative:
            return best
        return min(bound(parts.max(), np.abs(parts).max() or total_failure), 0.0)


def _caps(parts: Numbers, least_loss: float) -> list[float]:
    """Those worth trying, of a ladder that does not depend on the data."""
    if not len(wins := parts[parts > 0]):
        return [0.0]
    ends = _CAPS_IN_A_DOUBLING * np.log2([max(wins.min(), least_loss), max(wins.max(), least_loss)])
    return [2 ** (step / _CAPS_IN_A_DOUBLING) for step in range(math.floor(ends[0]), math.ceil(ends[1]) + 1)]


def _quantile(parts: Numbers, sizes: Numbers, counts: np.ndarray, chance: float) -> float:
    """Of the gain, when each group has a random weight from the exponential distribution."""
    from scipy.optimize import brentq  # Most commands need no SciPy.

    rates, wanted = parts / sizes, NormalDist().inv_cdf(chance)
    if (width := np.ptp(rates)) < _ROUNDING:
        return float(rates[0])
    ends = rates.min() - width * 1e-6, rates.max() + width * 1e-6
    return float(brentq(lambda gain: _z_below_zero(parts - gain * sizes, counts) - wanted, *ends, xtol=width * 1e-11))


def _z_below_zero(values: Numbers, counts: np.ndarray) -> float:
    """The chance that their randomly weighted sum is negative, as a z-score: Barndorff-Nielsen's r*."""
    from scipy.optimize import brentq

    if values.min() >= 0 or values.max() <= 0:
        return _CERTAIN if values.max() <= 0 else -_CERTAIN
    values = values / np.abs(values).max()
    ends = (1 - _ROUNDING) / values.min(), (1 - _ROUNDING) / values.max()
    tilt = brentq(lambda t: counts @ (values / (1 - t * values)), *ends, maxiter=500)
    tilted = values / (1 - tilt * values)
    spread = math.sqrt(counts @ tilted**2)
    if abs(tilt * spread) < 1e-3:  # The formula's limit, where it would divide zero by zero.
        return float(tilt * spread + counts @ tilted**3 / (3 * spread**3))
    root = math.copysign(math.sqrt(2 * (counts @ np.log1p(-tilt * values))), tilt)
    return root + math.log(tilt * spread / root) / root
