"""Distinct texts on disk, in the order of their ids, which depends on no file's order."""

import hashlib
import json
from array import array
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike, NDArray

from regraft.data.embedding.layouts import Text

CORPUS, TRAINED = "corpus", "passages"
"""The names of those that are searched, and of those that training draws from."""


class PassageWriter(ExitStack):
    def __init__(self, folder: Path, name: str) -> None:
        super().__init__()
        self._lines = self.enter_context((folder / f"{name}.jsonl").open("wb"))
        self._seen: set[int] = set()
        self._entries = array("Q")
        self.callback(self._save_index, folder / f"{name}.npy")

    def add(self, texts: Iterable[Text]) -> int:
        """Returns how many were new."""
        before = len(self._seen)
        for text in texts:
            if (text_id := text.id) not in self._seen:
                self._seen.add(text_id)
                line = json.dumps(text, ensure_ascii=False).encode() + b"\n"
                self._entries.extend((text_id, self._lines.tell(), len(line), text.is_query))
                self._lines.write(line)
        return len(self._seen) - before

    def _save_index(self, path: Path) -> None:
        entries = np.array(self._entries, "<u8").reshape(-1, 4)
        np.save(path, np.ascontiguousarray(entries[entries[:, 0].argsort()].T))


class Passages:
    def __init__(self, folder: Path, name: str) -> None:
        self.ids, self._starts, self._sizes, self._are_queries = np.load(folder / f"{name}.npy", mmap_mode="r")
        self._lines = np.memmap(folder / f"{name}.jsonl", np.uint8, mode="r") if len(self.ids) else np.empty(0)

    def __len__(self) -> int:
        return len(self.ids)

    def __getitem__(self, position: int) -> Text:
        start = int(self._starts[position])
        return Text(*json.loads(self._lines[start : start + int(self._sizes[position])].tobytes()))

    def __iter__(self) -> Iterator[Text]:
        return map(self.__getitem__, range(len(self)))

    def positions(self, ids: ArrayLike) -> NDArray[np.intp]:
        """-1 for one that is not here."""
        wanted = np.asarray(ids, "<u8")
        places = self.ids.searchsorted(wanted).clip(max=len(self) - 1)
        return np.where(self.ids[places] == wanted, places, -1)

    def with_id(self, text_id: int) -> Text:
        return self[int(self.positions([text_id])[0])]

    @property
    def digest(self) -> str:
        return hashlib.sha256(self.ids.tobytes()).hexdigest()

    @property
    def has_queries(self) -> bool:
        return bool(self._are_queries.any())

    @property
    def most_bytes(self) -> int:
        return int(self._sizes.max(initial=0))
