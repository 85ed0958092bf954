"""A sweep's report.html: the score against each setting, and every trial."""

import math
from collections.abc import Sequence

from regraft.config.judging import metric_name
from regraft.config.spaces import Range, Space
from regraft.evaluation.metrics import find_metric
from regraft.report.charts import Point, scatter_chart
from regraft.report.page import load_template
from regraft.search.names import label_of
from regraft.search.sweep.planning import Sweep
from regraft.search.sweep.searching import merit_by
from regraft.search.trials import Trial

_WIDE_SPREAD = 20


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
        ranked=sorted(trials, key=lambda trial: (trial.status != "ok", -merit(trial) if trial.measured else math.inf)),
        plots=[_plot(key, sweep.space, scored, best, is_log) for key in sweep.space.axes],
    )


def _plot(key: str, space: Space, scored: Sequence[Trial], best: Trial, is_log: bool) -> str:
    axis = space.axes[key]
    listed = [] if isinstance(axis, Range) else axis
    listed = sorted(listed) if all(isinstance(value, int | float) for value in listed) else listed
    points = [
        Point(
            listed.index(trial.choices[key]) if listed else trial.choices[key],
            trial.measured[-1],
            "best" if trial is best else "finished" if trial.status == "ok" else "unfinished",
        )
        for trial in scored
    ]
    ticks = [label_of(key, value, space) for value in listed]
    return scatter_chart(points, key, ticks, log_x=isinstance(axis, Range) and axis.log, log_y=is_log)
