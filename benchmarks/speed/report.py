"""The results as a table and a plot."""

from pathlib import Path

from benchmarks.speed.trials import Measurement
from regraft.records import Record


class Match(Record):
    workload: str
    ours: Measurement
    peer: Measurement

    @property
    def ratio(self) -> float:
        return self.ours.tokens_per_second / self.peer.tokens_per_second


def table(matches: list[Match]) -> str:
    header = "| Workload | Peer | Speed-up | Tokens/s | Wall time, s | Peak memory, GiB | Final loss |"
    return "\n".join([header, "|---" * 7 + "|", *map(row, matches)])


def row(match: Match) -> str:
    formats = {"tokens_per_second": ",.0f", "wall_seconds": ".0f", "peak_gib": ".1f", "final_loss": ".2f"}
    cells = [
        " / ".join(format(getattr(side, name), shape) for side in (match.ours, match.peer))
        for name, shape in formats.items()
    ]
    return f"| {' | '.join([match.workload, match.peer.trainer, f'{match.ratio:.2f}', *cells])} |"


def plot(matches: list[Match], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(8, 1 + 0.45 * len(matches)), layout="constrained")
    axes = figure.subplots()
    names = [f"{match.workload}: {match.peer.trainer}" for match in matches]
    axes.bar_label(axes.barh(names, [match.ratio for match in matches], height=0.6), fmt="%.2f", padding=3)
    axes.axvline(1, color="black", linewidth=1)
    axes.set(xlabel="regraft's tokens/s, as a multiple of the peer's", xmargin=0.1)
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, dpi=110)
