"""The spectrum of an adapter's updates, as a picture."""

import math
from collections import defaultdict
from pathlib import Path

from matplotlib import cm, colors
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from regraft.adapters.inspecting import Inspection, Module
from regraft.errors import InputError
from regraft.lora.files import name_in_layer

_FORMATS, _COLUMNS = (".png", ".svg", ".pdf"), 4


def plot_spectrum(inspection: Inspection, out: Path) -> None:
    """A panel for each target, with a line for each layer."""
    by_target: dict[str, list[Module]] = defaultdict(list)
    for module in (module for module in inspection.modules if module.singular_values):
        by_target[name_in_layer(module.name)].append(module)
    if out.suffix.lower() not in _FORMATS:
        raise InputError(f"--plot {out} names no kind of picture. End it in one of {', '.join(_FORMATS)}.")
    if not by_target:
        raise InputError("This adapter has no low-rank updates, and so no spectrum. Remove --plot.")
    out.parent.mkdir(parents=True, exist_ok=True)
    _figure(by_target, max([1, *inspection.layers])).savefig(out, dpi=110)


def _figure(by_target: dict[str, list[Module]], last_layer: int) -> Figure:
    rows, columns = math.ceil(len(by_target) / _COLUMNS), min(len(by_target), _COLUMNS)
    figure = Figure(figsize=(2.6 * columns + 1.2, 2.2 * rows + 0.5), layout="constrained")
    by_depth = cm.ScalarMappable(colors.Normalize(0, last_layer), "viridis")
    for place, (target, modules) in enumerate(by_target.items(), 1):
        panel = figure.add_subplot(rows, columns, place)
        for module in modules:
            values, colour = module.singular_values, by_depth.cmap((module.layer or 0) / last_layer)
            panel.plot(range(1, len(values) + 1), values, ".-", color=colour, linewidth=0.8, markersize=2)
        panel.set_title(target, fontsize=10, parse_math=False)
        panel.set_ylim(bottom=0)
        panel.xaxis.set_major_locator(MaxNLocator(5, integer=True))
        panel.spines[["top", "right"]].set_visible(False)
    figure.supxlabel("direction", fontsize=10)
    figure.supylabel("singular value of the update", fontsize=10)
    figure.colorbar(by_depth, ax=figure.axes, label="layer", ticks=MaxNLocator(integer=True), aspect=30)
    return figure
