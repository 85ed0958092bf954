"""A sweep's report.html: the score against each setting, and every trial."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from regraft.config.judging import metric_name
from regraft.config.spaces import Range, Space
from regraft.evaluation.metrics import find_metric
from regraft.report.charts import Axis
from regraft.report.page import load_template
from regraft.search.names import label_of
from regraft.search.sweep.planning import Sweep
from regraft.search.sweep.searching import merit_by
from regraft.search.trials import Trial

_LEFT, _RIGHT, _BOTTOM, _TOP = 52, 420, 190, 10
_WIDE_SPREAD = 20


@dataclass(frozen=True)
class Scale:
    """From values to places, on a logarithmic scale if need be."""

    axis: Axis
    is_log: bool

    @classmethod
    def over(cls, values: Sequence[float], is_log: bool, start: float, end: float) -> "Scale":
        low, high = (math.log10(value) if is_log else value for value in (min(values), max(values)))
        margin = (high - low) * 0.08 or 0.5
        return cls(Axis(low - margin, high + margin, start, end), is_log)

    def __call__(self, value: float) -> float:
        return self.axis(math.log10(value) if self.is_log else value)

    def ticks(self) -> list[tuple[float, str]]:
        if not self.is_log:
            return self.axis.ticks()
        low, high = self.axis.low, self.axis.high
        steps = (1, 2, 5) if high - low < 2.5 else (1,)
        values = (step * 10.0**power for power in range(math.floor(low), math.ceil(high) + 1) for step in steps)
        return [(self(value), f"{value:g}") for value in values if low <= math.log10(value) <= high]


@dataclass(frozen=True)
class Plot:
    key: str
    ticks: list[tuple[float, str]]
    places: list[float]
    """Of the trials that have a score."""


def render_report(sweep: Sweep, trials: Sequence[Trial], best: Trial, validation_rows: int) -> str:
    scored, merit = [trial for trial in trials if trial.measured], merit_by(sweep.metric)
    scores, is_rising = [trial.measured[-1] for trial in scored], find_metric(sweep.metric).higher_is_better
    # One trial that diverged would otherwise press all the others onto a line.
    is_log = not is_rising and max(scores) > _WIDE_SPREAD * min(scores) > 0
    return load_template("sweep.jinja").render(
        name=sweep.search.name,
        metric=metric_name(sweep.metric),
        better="higher" if is_rising else "lower",
        validation_rows=validation_rows,
        best=best,
        scored=scored,
        ranked=sorted(trials, key=lambda trial: (trial.status != "ok", -merit(trial) if trial.measured else math.inf)),
        y=Scale.over(scores, is_log, _BOTTOM, _TOP),
        plots=[_plot(key, sweep.space, [trial.choices[key] for trial in scored]) for key in sweep.space.axes],
        left=_LEFT,
        right=_RIGHT,
    )


def _plot(key: str, space: Space, chosen: list[Any]) -> Plot:
    axis = space.axes[key]
    if isinstance(axis, Range):
        x = Scale.over([axis.low, axis.high], axis.log, _LEFT, _RIGHT)
        return Plot(key, x.ticks(), list(map(x, chosen)))
    values = sorted(axis) if all(isinstance(value, int | float) for value in axis) else axis
    slots = Axis(-0.5, len(values) - 0.5, _LEFT, _RIGHT)
    ticks = [(slots(number), label_of(key, value, space)) for number, value in enumerate(values)]
    return Plot(key, ticks, [slots(values.index(value)) for value in chosen])
