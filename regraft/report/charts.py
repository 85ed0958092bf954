"""The geometry of the report's two charts. The template draws them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from matplotlib.ticker import MaxNLocator

from regraft.gate.verdict import Verdict
from regraft.training.history import Step

WIDTH = 880
_MOST_POINTS = 400
_LABEL_HEIGHT = 15


@dataclass(frozen=True)
class Axis:
    low: float
    high: float
    start: float
    end: float

    def __call__(self, value: float) -> float:
        return round(self.start + (value - self.low) / ((self.high - self.low) or 1) * (self.end - self.start), 1)

    def ticks(self, whole: bool = False) -> list[tuple[float, str]]:
        values = MaxNLocator(7, steps=[1, 2, 5, 10], integer=whole).tick_values(self.low, self.high)
        return [(self(value), f"{round(value, 12):,g}") for value in values if self.low <= value <= self.high]


@dataclass(frozen=True)
class Level:
    role: str
    value: float
    y: float
    label_y: float


@dataclass(frozen=True)
class LossChart:
    x: Axis
    y: Axis
    points: str
    smoothed: str
    levels: list[Level]


def interval_axis(verdict: Verdict) -> Axis | None:
    if verdict.gain is None or verdict.gain_low is None or verdict.gain_high is None:
        return None
    shown = [verdict.gain, verdict.gain_low, verdict.gain_high, verdict.min_gain, 0]
    margin = (max(shown) - min(shown)) * 0.12 or 1
    return Axis(min(shown) - margin, max(shown) + margin, 10, WIDTH - 10)


def loss_chart(steps: Sequence[Step], held_out: Mapping[str, float]) -> LossChart | None:
    """The training loss by step, with each model's loss on the held-out rows as a level."""
    if not steps:
        return None
    bins = np.array_split(np.array([(step.step, step.loss) for step in steps]), min(len(steps), _MOST_POINTS))
    numbers, losses = np.array([points.mean(axis=0) for points in bins]).T
    reach = len(losses) // 30
    smoothed = [losses[at - min(at, reach) : at + min(at, reach) + 1].mean() for at in range(len(losses))]
    x, y = Axis(0, steps[-1].step, 44, WIDTH - 170), Axis(0, max(*losses, *held_out.values(), 0) * 1.05, 226, 8)

    def line(values: Sequence[float]) -> str:
        return " ".join(f"{x(number)},{y(value)}" for number, value in zip(numbers, values, strict=True))

    return LossChart(x, y, line(losses.tolist()), line(smoothed), _levels(held_out, y))


def _levels(held_out: Mapping[str, float], y: Axis) -> list[Level]:
    levels: list[Level] = []
    for role, value in sorted(held_out.items(), key=lambda item: item[1]):
        above_the_last = levels[-1].label_y - _LABEL_HEIGHT if levels else y(value)
        levels.append(Level(role, value, y(value), min(y(value), above_the_last)))
    overflow = max(0, y.end - min((level.label_y for level in levels), default=y.end))
    return [Level(level.role, level.value, level.y, level.label_y + overflow) for level in levels]
