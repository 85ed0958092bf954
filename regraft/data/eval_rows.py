"""Evaluation rows. They are kept raw, so that any model can be asked in its own format."""

import heapq
import json
from collections.abc import Iterable, Iterator
from dataclasses import asdict, dataclass
from pathlib import Path

from regraft.data.rows import Fields, Row
from regraft.models.card import PromptFormat
from regraft.objectives.interface import Objective
from regraft.records import Record, digest

EVAL_ROWS = "eval.jsonl"


@dataclass(frozen=True)
class EvalRow:
    fields: Fields
    origin: str
    inputs: int
    """A hash of what the model is given."""
    group: int
    """Rows of one group stay on one side of the split, and count as one observation."""

    @property
    def row(self) -> Row:
        return Row(self.fields, self.origin)

    def to_line(self) -> str:
        return json.dumps(asdict(self)) + "\n"


class RowSet(Record):
    """Rows to score models on."""

    path: Path
    digest: str
    prompt_format: PromptFormat
    """For a model that has none of its own."""
    imposes_format: bool = False
    """Whether the rows are of another kind than the training data, so that every model gets their templates."""
    imposes_system: bool = False

    @property
    def objective(self) -> Objective:
        return self.prompt_format.objective


def read_eval_rows(path: Path) -> Iterator[EvalRow]:
    with path.open(encoding="utf-8") as lines:
        yield from (EvalRow(**json.loads(line)) for line in lines)


def digest_of(rows: Iterable[EvalRow]) -> str:
    return digest(sorted((held.row.id, held.inputs, held.group) for held in rows))


def sample(rows: Iterable[EvalRow], limit: int | None) -> list[EvalRow]:
    """Chosen by hash, since files are often sorted by label, and by prompt, so that its references stay together."""
    if not limit:
        return list(rows)
    lowest = heapq.nsmallest(limit, enumerate(rows), key=lambda item: (item[1].inputs, item[1].row.id))
    return [held for _, held in sorted(lowest)]
