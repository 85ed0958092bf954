"""A classifier's training rows on disk: their tokens, their labels, and which are set aside for calibration."""

import json
from collections.abc import Iterable, Sequence
from itertools import chain
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from regraft.data.rows import text_hash
from regraft.data.snapshot import combined
from regraft.data.store import TokenStore
from regraft.objectives.embedding.embedding_tokenizer import Tokens
from regraft.records import StoredRecord

LABELS, TEXTS, _ROWS = "labels.json", "texts.jsonl", "rows.npz"
Positions = NDArray[np.intp]


class LabelSet(StoredRecord):
    names: list[str]
    is_multi_label: bool


def save_labels(
    folder: Path, labels: LabelSet, of_rows: Sequence[Sequence[str]], groups: Sequence[int], calibrates: Sequence[bool]
) -> None:
    numbers = {name: number for number, name in enumerate(labels.names)}
    labels.save(folder / LABELS)
    np.savez(
        folder / _ROWS,
        labels=np.array([numbers[name] for name in chain(*of_rows)], np.int64),
        starts=np.cumsum([0, *map(len, of_rows)]),
        groups=np.array([group % 2**31 for group in groups], np.int64),
        calibrates=np.array(calibrates, bool),
    )


class LabelStore(TokenStore):
    def __init__(self, folder: Path) -> None:
        super().__init__(folder)
        self._folder, self.labels = folder, LabelSet.load(folder / LABELS)
        with np.load(folder / _ROWS) as arrays:
            self._numbers, self._starts, self.calibrates = arrays["labels"], arrays["starts"], arrays["calibrates"]
            self.groups = arrays["groups"]

    def pools(self) -> list[Positions]:
        order = self.canonical_order()
        return [order[~self.calibrates[order]]]

    def contents(self) -> NDArray[np.uint64]:
        """With the labels' names, whose numbers change as labels come and go."""
        names = np.array(list(map(text_hash, self.labels.names)), np.uint64)
        sums = np.concatenate([np.zeros(1, np.uint64), names[self._numbers].cumsum()])
        return combined(super().contents(), np.diff(sums[self._starts]))

    def tokens(self, position: int) -> Tokens:
        return Tokens(self[position].input_ids)

    def label_numbers(self, position: int) -> NDArray[np.int64]:
        numbers: NDArray[np.int64] = self._numbers[self._starts[position] : self._starts[position + 1]]
        return numbers

    def label_names(self, position: int) -> list[str]:
        return [self.labels.names[number] for number in self.label_numbers(position)]

    def rows_by_label(self) -> dict[str, int]:
        """The most frequent first."""
        counts = np.bincount(self._numbers, minlength=len(self.labels.names))
        return {self.labels.names[number]: int(counts[number]) for number in np.argsort(-counts, kind="stable")}

    def targets(self, positions: Positions) -> NDArray[np.int64] | NDArray[np.float32]:
        """Each row's label by its number or, with several labels to a row, a line of zeros and ones."""
        if not self.labels.is_multi_label:
            numbers: NDArray[np.int64] = self._numbers[positions]
            return numbers
        targets = np.zeros((len(positions), len(self.labels.names)), np.float32)
        for line, position in enumerate(positions):
            targets[line, self.label_numbers(position)] = 1
        return targets

    def origins_and_texts(self, positions: Iterable[int]) -> dict[int, list[str]]:
        wanted = set(positions)
        with (self._folder / TEXTS).open(encoding="utf-8") as lines:
            return {position: json.loads(line) for position, line in enumerate(lines) if position in wanted}
