"""The training rows on disk: a token store in which each row has two sequences, of which one may be empty."""

from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from regraft.data.snapshot import combined
from regraft.data.store import TokenStore
from regraft.data.tokenize import UNTRAINED, Example
from regraft.objectives.preference.layout import BAD, GOOD

MISMATCHED = 2
"""Beside GOOD and BAD: a row's prompt with another row's answer, from which KTO takes its baseline."""


class PreferenceStore:
    def __init__(self, folder: Path) -> None:
        self.sequences = TokenStore(folder)
        entries, order = self.sequences.index.reshape(-1, 2), self.sequences.canonical_order()
        self.index, self.lengths, self._contents = entries[:, GOOD], entries["length"], np.array(entries["content"])
        self.is_a_pair = self.lengths.all(axis=1)
        self._order = order[order % 2 == GOOD] // 2
        # That order is by hash, so a row's partner is as good as random, and stays when most other rows change.
        self._partners = np.empty_like(self._order)
        self._partners[self._order] = np.roll(self._order, -1)

    def pools(self) -> list[NDArray[np.intp]]:
        return [self._order]

    def contents(self) -> NDArray[np.uint64]:
        return combined(*self._contents.T)

    def sequence(self, row: int, side: int) -> Example:
        if side != MISMATCHED:
            return self.sequences[2 * row + side]
        own, other = (self.sequence(at, GOOD) or self.sequence(at, BAD) for at in (row, int(self._partners[row])))
        prompt, answer = _prompt_length(own), _prompt_length(other)
        # It is no longer than one of the two, so that it fits wherever they do.
        end = answer + max(len(own), len(other)) - prompt
        return Example(
            own.input_ids[:prompt] + other.input_ids[answer:end], own.labels[:prompt] + other.labels[answer:end]
        )

    def keys(self) -> NDArray[np.uint64]:
        """[rows, 3]: a hash of each sequence's tokens."""
        return np.column_stack([self._contents, combined(self.contents(), self.contents()[self._partners])])


def _prompt_length(example: Example) -> int:
    return next(at for at, label in enumerate(example.labels) if label != UNTRAINED)
