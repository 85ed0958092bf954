"""The reports' charts, as inline SVG that takes its colours from the page's style sheet."""

import io
from collections.abc import Mapping, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np
from markupsafe import Markup
from matplotlib import rc_context
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import LogFormatter

from regraft.gate.bounds import Interval
from regraft.gate.policy import Verdict
from regraft.training.checkpoints import Step

# matplotlib takes only real colours, so each of these stands for the style sheet's variable of that name.
_VARIABLES = ("ink", "faint", "line", "wash", "good", "bad", "candidate", "champion", "base")
_COLOURS = {name: f"#0102{number:02x}" for number, name in enumerate(_VARIABLES)}
_STYLE: Any = {
    "svg.fonttype": "none",
    "text.parse_math": False,
    "font.size": 9,
    "figure.constrained_layout.use": True,
    "axes.axisbelow": True,
    "legend.frameon": False,
    **{f"axes.spines.{side}": False for side in ("left", "right", "top")},
    **dict.fromkeys(("text.color", "axes.labelcolor"), _COLOURS["ink"]),
    **dict.fromkeys(("xtick.labelcolor", "ytick.labelcolor"), _COLOURS["faint"]),
    **dict.fromkeys(("axes.edgecolor", "grid.color", "xtick.color", "ytick.color"), _COLOURS["line"]),
}
_MOST_POINTS, _SIDE_BY_SIDE = 400, 4


@rc_context(_STYLE)
def gain_chart(verdict: Verdict) -> Markup | None:
    gain, low, high, least = verdict.gain, verdict.gain_low, verdict.gain_high, verdict.min_gain
    if gain is None or low is None or high is None:
        return None
    clears = Interval(gain, low, high, verdict.groups, verdict.confidence).clears(least)
    is_strict = verdict.policy == "strict"
    axes, colour = Figure((9, 1.1)).subplots(), _COLOURS["good" if (clears if is_strict else verdict.passed) else "bad"]
    shown = [gain, low, high, least, 0]
    margin = (max(shown) - min(shown)) * 0.15 or 1
    axes.set(xlim=(min(shown) - margin, max(shown) + margin), ylim=(-1, 2.6), yticks=[])
    axes.axvspan(min(shown) - margin, least, ymax=0.75, color=_COLOURS["wash"])
    axes.axvline(least, ymax=0.75, color=_COLOURS["ink"], linestyle=":", linewidth=1)
    axes.text(
        least, 2, f"the lower bound must clear {least:.3g}" if is_strict else f"min_gain: {least:.3g}", ha="center"
    )
    axes.plot([low, high], [0, 0], color=colour, linewidth=3)
    axes.plot(gain, 0, "o", color=colour, markersize=9)
    for value, side, offset in ((low, "right", (-9, -3)), (gain, "center", (0, 9)), (high, "left", (9, -3))):
        axes.annotate(f"{value:+.3g}", (value, 0), offset, textcoords="offset points", ha=side, color=colour)
    return _svg(axes, "The gain and its bounds, against the least gain that is promoted")


@rc_context(_STYLE)
def loss_chart(steps: Sequence[Step], held_out: Mapping[str, float], titles: Mapping[str, str]) -> Markup | None:
    """The training loss by step, with each model's loss on the held-out rows as a level."""
    if not steps:
        return None
    axes = Figure((9, 2.6)).subplots()
    losses = _plot_by_step(axes, [(step.step, step.loss) for step in steps])
    for role, loss in sorted(held_out.items(), key=lambda item: -item[1]):
        axes.axhline(loss, color=_COLOURS[role], linestyle="--", lw=1, label=f"{titles[role]}, held out: {loss:.3f}")
    highest = max(*losses, *held_out.values(), 1e-9)
    axes.set(xlabel="step", xlim=(0, steps[-1].step), ylim=(1.05 * min(*losses, 0), 1.05 * highest))
    axes.grid(axis="y")
    axes.legend(loc="upper left", bbox_to_anchor=(1, 1))
    return _svg(axes, "Training loss by step, and each model's loss on the held-out rows")


@rc_context(_STYLE)
def metrics_chart(steps: Sequence[Step]) -> Markup | None:
    """The objective's own metrics of training, side by side."""
    if not (names := list(dict.fromkeys(name for step in steps for name in step.metrics or ()))):
        return None
    lines, columns = -(-len(names) // _SIDE_BY_SIDE), min(len(names), _SIDE_BY_SIDE)
    figure = Figure((9, 2 * lines))
    for number, name in enumerate(names, 1):
        axes = figure.add_subplot(lines, columns, number)
        _plot_by_step(axes, [(one.step, one.metrics[name]) for one in steps if one.metrics and name in one.metrics])
        axes.set(xlabel="step", title=name)
        axes.grid(axis="y")
    return _svg(axes, "The metrics of training by step")


def _plot_by_step(axes: Axes, points: Sequence[tuple[int, float]]) -> list[float]:
    """As it is and smoothed. Returns the values that are shown."""
    bins = np.array_split(np.array(points), min(len(points), _MOST_POINTS))
    numbers, values = np.array([own.mean(axis=0) for own in bins]).T
    reach = len(values) // 30
    smoothed = [values[at - min(at, reach) : at + min(at, reach) + 1].mean() for at in range(len(values))]
    axes.plot(numbers, values, color=_COLOURS["candidate"], alpha=0.3, linewidth=1)
    axes.plot(numbers, smoothed, color=_COLOURS["candidate"], label="Training")
    axes.locator_params("x", integer=True)
    return list(values)


class Point(NamedTuple):
    x: float
    score: float
    name: str
    kind: Literal["best", "finished", "unfinished"]


@rc_context(_STYLE)
def scatter_chart(points: Sequence[Point], title: str, ticks: Sequence[str], log_x: bool, log_y: bool) -> Markup:
    """With `ticks`, each x is the number of one of them."""
    axes = Figure((4.4, 2.4)).subplots()
    for number, (x, score, _, kind) in enumerate(points):
        colour = _COLOURS[{"best": "good", "finished": "candidate", "unfinished": "base"}[kind]]
        fill = "none" if kind == "unfinished" else colour
        axes.plot(x, score, "o", color=colour, mfc=fill, markersize=10 if kind == "best" else 6, gid=f"p{number}")
    axes.set(xlabel=title, xscale="log" if log_x else "linear", yscale="log" if log_y else "linear")
    for axis in (axis for axis, is_log in ((axes.xaxis, log_x), (axes.yaxis, log_y)) if is_log):
        axis.set_major_formatter("{x:g}")
        axis.set_minor_formatter(LogFormatter())
    if ticks:
        axes.set(xticks=range(len(ticks)), xticklabels=ticks, xlim=(-0.5, len(ticks) - 0.5))
    axes.grid(axis="y")
    svg = _svg(axes, f"The score against {title}")
    for number, point in enumerate(points):  # A browser shows the title under the pointer.
        svg = svg.replace(Markup(f'<g id="p{number}">'), Markup("<g><title>{}</title>").format(point.name))
    return svg


def _svg(axes: Axes, description: str) -> Markup:
    text, figure = io.StringIO(), axes.get_figure(root=True)
    assert figure
    with rc_context({"svg.hashsalt": description}):
        figure.savefig(
            text, format="svg", transparent=True, metadata=dict.fromkeys(("Date", "Creator", "Format", "Type"))
        )
    svg = text.getvalue().partition("<svg ")[2]
    for name, colour in _COLOURS.items():
        svg = svg.replace(colour, f"var(--{name})")
    return Markup('<svg role="img" aria-label="{}" ').format(description) + Markup(svg)
