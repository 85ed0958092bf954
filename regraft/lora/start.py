"""start.json: what an adapter's training began with, and which of its directions stayed frozen.

An adapter's folder is always whole against the original base. In each module the directions of the stacked adapters
come first, then the negative of PiSSA's start, and last the trained ones. So merging and serving need not know of this.
"""

from pathlib import Path
from statistics import fmean

from regraft.records import Record, StoredRecord

START = "start.json"


class Kept(Record):
    """What resizing did to one module's update."""

    rank_before: int
    rank: int
    energy: float
    """The share of the squared singular values."""


class Ancestor(Record):
    title: str
    content: str


class Stacked(Ancestor):
    ranks: dict[str, int]


class Start(StoredRecord):
    continued: Ancestor | None = None
    kept: dict[str, Kept] = {}
    """Of the continued adapter, by module."""
    stack: list[Stacked] = []
    stacked_ids: list[int] = []
    """The tokens whose rows stayed frozen."""
    pissa_ranks: dict[str, int] = {}

    @property
    def has_frozen_part(self) -> bool:
        return bool(self.stack or self.pissa_ranks)

    def frozen_rank(self, module: str) -> int:
        return sum(stacked.ranks.get(module, 0) for stacked in self.stack) + self.pissa_ranks.get(module, 0)

    def summary(self) -> dict[str, object]:
        """For a result, and for `regraft adapter inspect`."""
        return self.model_dump(include={"continued": True, "kept": True, "stack": {"__all__": {"title", "content"}}})


def read_start(adapter: Path) -> Start:
    return Start.load_if_there(adapter / START) or Start()


def describe_loss(kept: dict[str, Kept]) -> str | None:
    """A sentence, unless every module is as it was."""
    if all(module.energy == 1 for module in kept.values()):
        return None
    worst = min(kept, key=lambda module: kept[module].energy)
    mean = fmean(module.energy for module in kept.values())
    return f"A module keeps {mean:.1%} of its energy on average, and {worst} the least: {kept[worst].energy:.1%}."
