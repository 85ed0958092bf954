"""What training gets: the prompts' tokens, the raw rows for the rewards, and the settings."""

import json
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from regraft.config.schema.rl import RlConfig
from regraft.data.rows import Fields, Row
from regraft.data.snapshot import combined
from regraft.data.store import TokenStore
from regraft.evaluation.rewards.records import Scorers
from regraft.models.metadata import PromptFormat
from regraft.records import Record

ROWS, ENDS = "rows.jsonl", "ends.npy"


class Settings(Record):
    rl: RlConfig
    scorers: Scorers
    of_rows: PromptFormat
    max_length: int


class StoredRow(NamedTuple):
    fields: Fields
    origin: str
    reference: str

    @property
    def row(self) -> Row:
        return Row(self.fields, self.origin)


class PromptStore(TokenStore):
    def __init__(self, folder: Path) -> None:
        super().__init__(folder)
        self._lines, self._ends = np.memmap(folder / ROWS, np.uint8, mode="r"), np.load(folder / ENDS)

    def row(self, position: int) -> StoredRow:
        return StoredRow(*json.loads(self._lines[self._ends[position] : self._ends[position + 1]].tobytes()))

    def contents(self) -> NDArray[np.uint64]:
        """A reward may read any column."""
        return combined(super().contents(), np.array(self.index["row"]))
