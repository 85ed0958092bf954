"""An embedder's rows and passages on disk. They stay text, since the words around a query change with each step."""

import hashlib
import json
from array import array
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike, NDArray

from regraft.data.rows import short_hash
from regraft.models.metadata import is_among
from regraft.objectives.embedding.layouts import QueryRow, Text, words_hash
from regraft.records import Record

CORPUS, TRAINED = "corpus", "passages"
"""The names of those that are searched, and of those that training draws from."""
_LINES, _INDEX, _KNOWN = "groups.jsonl", "groups.npy", "known_positives.npy"
_COLUMNS = ("row", "content", "pool", "start", "size", "negatives", "shares")
_ENTRY = np.dtype([*((name, "<u8") for name in _COLUMNS), ("weight", "<f8")])
_IDENTITY = ("row", "content", "pool", "weight")
_ODD = np.uint64(0x9E3779B97F4A7C15)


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


class Group(Record):
    """A row, with its passages by their ids."""

    query: Text
    query_as_passage: int
    positives: list[int]
    negatives: list[int]
    teacher_scores: list[float] | None
    kind: str | None
    category: str | None
    shares_negatives: bool

    @classmethod
    def of(cls, query_row: QueryRow, shares_negatives: bool) -> "Group":
        return cls(
            query=query_row.query,
            query_as_passage=query_row.query_as_passage.id,
            positives=[text.id for text in query_row.positives],
            negatives=[text.id for text in query_row.negatives],
            teacher_scores=query_row.teacher_scores,
            kind=query_row.kind,
            category=query_row.category,
            shares_negatives=shares_negatives,
        )

    @property
    def keys(self) -> list[int]:
        """Rows that agree in one of these share their positives."""
        of_category = [short_hash([self.query.instruction, self.category])] if self.category else []
        return [words_hash(self.query.words), *of_category]


class GroupWriter(ExitStack):
    def __init__(self, folder: Path) -> None:
        super().__init__()
        self._folder, self._lines = folder, self.enter_context((folder / _LINES).open("wb"))
        self.passages = self.enter_context(PassageWriter(folder, TRAINED))
        self._entries, self._weights, self._known = array("Q"), array("d"), array("Q")
        self.callback(self._save_index)

    def add(self, query_row: QueryRow, row_id: int, weight: float, pool: int, shares_negatives: bool) -> None:
        """A batch is drawn from one pool."""
        group = Group.of(query_row, shares_negatives)
        line = group.model_dump_json().encode() + b"\n"
        content = int.from_bytes(hashlib.sha256(line).digest()[:8])
        counts = len(line), len(group.negatives), shares_negatives
        self._entries.extend((row_id, content, pool, self._lines.tell(), *counts))
        self._weights.append(weight)
        self._known.extend(_pair_hashes(group.keys, group.positives).ravel().tolist())
        self._lines.write(line)
        self.passages.add([*query_row.positives, *query_row.negatives])

    def _save_index(self) -> None:
        columns = np.array(self._entries, "<u8").reshape(-1, len(_COLUMNS)).T
        index = np.rec.fromarrays([*columns, np.array(self._weights)], _ENTRY)
        pools, numbers = np.unique(index["pool"], return_inverse=True)
        # Named by their rows, so that renaming or reordering files changes no batch.
        names = np.zeros(len(pools), "<u8")
        np.add.at(names, numbers, index["content"])
        index["pool"] = names[numbers]
        np.save(self._folder / _INDEX, index)
        np.save(self._folder / _KNOWN, np.unique(np.array(self._known, "<u8")))


class GroupStore:
    """The rows, in the order of the files."""

    def __init__(self, folder: Path) -> None:
        self.index = np.load(folder / _INDEX, mmap_mode="r")
        self.passages = Passages(folder, TRAINED)
        self._lines = np.memmap(folder / _LINES, np.uint8, mode="r")
        self._known = np.load(folder / _KNOWN, mmap_mode="r")

    def __len__(self) -> int:
        return len(self.index)

    def __getitem__(self, position: int) -> Group:
        start, size = (int(self.index[name][position]) for name in ("start", "size"))
        return Group.model_validate_json(self._lines[start : start + size].tobytes())

    def canonical_order(self) -> NDArray[np.intp]:
        return np.lexsort([self.index[name] for name in reversed(_IDENTITY)])

    def pools(self) -> list[NDArray[np.intp]]:
        order = self.canonical_order()
        names = self.index["pool"][order]
        return [order[names == name] for name in np.unique(names)]

    def cannot_be_negatives(self, group: Group, passage_ids: Sequence[int]) -> NDArray[np.bool_]:
        """For each passage, whether any row gives it as a positive of this query, or it is the query itself."""
        is_positive = is_among(_pair_hashes(group.keys, passage_ids), self._known).any(axis=0)
        is_itself = np.array(passage_ids, "<u8") == np.uint64(group.query_as_passage)
        return np.asarray(is_positive | is_itself)

    def contents(self) -> NDArray[np.uint64]:
        return np.array(self.index["content"])

    def row_ids(self) -> NDArray[np.uint64]:
        return np.sort(self.index["row"])

    def rows_digest(self) -> str:
        return hashlib.sha256(self.row_ids().tobytes()).hexdigest()

    def content_digest(self) -> str:
        order = self.canonical_order()
        columns = b"".join(self.index[name][order].tobytes() for name in _IDENTITY)
        return hashlib.sha256(columns + self.passages.digest.encode()).hexdigest()


def _pair_hashes(keys: Sequence[int], passage_ids: Sequence[int]) -> NDArray[np.uint64]:
    return np.asarray(np.array(keys, "<u8")[:, None] * _ODD + np.array(passage_ids, "<u8"))
