"""A student's examples, and for each of their answers the sequence on which the teacher's tokens are computed."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from regraft.data.snapshot import combined
from regraft.data.store import TokenStore
from regraft.data.tokenize import Example
from regraft.records import StoredRecord, digest

TEACHING, SEQUENCES, BOUNDS = "teaching.json", "teacher", "teacher_bounds.npy"


class Teaching(StoredRecord):
    """What the prepared data takes from the teacher."""

    teacher: str
    """A digest."""
    text_only_because: str | None
    width: int = 0
    """The number of logits that both models have."""
    end_tokens: tuple[int, int] = (0, 0)
    """The teacher's and the student's."""
    model_labelled_rows: int = 0


@dataclass(frozen=True)
class StudentExample(Example):
    sequences: range
    """The teacher's, one for each answer. Without any, the example is learnt from its own tokens."""


class StudentStore(TokenStore):
    def __init__(self, folder: Path) -> None:
        super().__init__(folder)
        self.folder, self._bounds = folder, np.load(folder / BOUNDS)

    @property
    def teaching(self) -> Teaching:
        return Teaching.load(self.folder / TEACHING)

    @cached_property
    def sequences(self) -> TokenStore | None:
        return TokenStore(self.folder / SEQUENCES) if self._bounds[-1] else None

    def __getitem__(self, position: int) -> StudentExample:
        own = super().__getitem__(position)
        return StudentExample(own.input_ids, own.labels, range(*self._bounds[position : position + 2]))

    def contents(self) -> NDArray[np.uint64]:
        """An example is another one when its teacher is shown another passage."""
        if self.sequences is None:
            return super().contents()
        sums = np.concatenate([np.zeros(1, np.uint64), self.sequences.contents().cumsum(dtype=np.uint64)])
        return combined(super().contents(), np.diff(sums[self._bounds]))

    def tokens_digest(self) -> str:
        if self.sequences is None:
            return super().tokens_digest()
        return digest(super().tokens_digest(), self.sequences.tokens_digest(), self.teaching.teacher)
