"""The held-out rows: choosing them by hash, and keeping them raw so that any model can be asked in its own format."""

import json
from collections.abc import Iterable, Iterator
from dataclasses import asdict, dataclass
from pathlib import Path

from regraft.data.rows import Fields, Row

_FEWEST_GROUPS = 5


def holdout_bound(group_hashes: Iterable[int], fraction: float) -> int:
    """Groups whose hash is below the bound are held out, so a row keeps its side as others come and go.

    A small data set may have no hash that low, and then gives up its lowest. A tiny one gives up nothing.
    """
    bound = int(fraction * 2**64)
    seen: set[int] = set()
    below = 0
    for group in group_hashes if fraction else ():
        below += group < bound and group not in seen
        seen.add(group)
        if len(seen) >= _FEWEST_GROUPS and 0 < below < len(seen):
            return bound
    if len(seen) < _FEWEST_GROUPS:
        return 0
    return max(seen) if below else min(seen) + 1


@dataclass(frozen=True)
class EvalRow:
    fields: Fields
    origin: str
    prompt_hash: int
    in_training: bool = False
    """Whether an answer to the same prompt is trained."""

    @property
    def row(self) -> Row:
        return Row(self.fields, self.origin)

    def to_line(self) -> str:
        return json.dumps(asdict(self)) + "\n"


def read_eval_rows(path: Path) -> Iterator[EvalRow]:
    with path.open(encoding="utf-8") as lines:
        yield from (EvalRow(**json.loads(line)) for line in lines)
