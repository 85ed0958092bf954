"""Prepared data on disk: training tokens behind memory maps, and evaluation rows.

The latter are kept raw, so that any model can be asked in its own format.
"""

import hashlib
import heapq
import json
from array import array
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from pathlib import Path
from typing import Annotated

import numpy as np
from numpy.typing import NDArray

import regraft
from regraft.data.readers import DataFile, unchanged
from regraft.data.rows import Fields, Row
from regraft.data.tokenize import UNTRAINED, Example
from regraft.images.marks import key_and_number
from regraft.models.metadata import PromptFormat
from regraft.objectives.interface import Objective
from regraft.records import ABSENT_IF_NONE, Record, digest
from regraft.system import folders

IMAGE = "image"
_TOKEN = np.dtype([("id", "<u4"), ("trained", "?")])
_ENTRY = np.dtype(
    [
        ("row", "<u8"),  # the row's id
        ("part", "<u4"),  # which of the row's examples
        ("content", "<u8"),  # a hash of the tokens and their mask
        ("weight", "<f8"),
        ("start", "<u8"),
        ("length", "<u4"),
        ("labels", "<u4"),
    ]
)
_WITH_IMAGES = np.dtype([("id", "<i8"), ("trained", "?")]), np.dtype([*_ENTRY.descr, (IMAGE, "<u8")])
"""A store with images has files of other names, with wider ids, and each example's first image or 0."""
_IDENTITY = ["row", "part", "content", "weight"]
_FILES, _FILES_WITH_IMAGES = ("tokens.bin", "index.bin"), ("image_tokens.bin", "image_index.bin")
_TOKENS_AT_ONCE = 2**14
EVAL_ROWS = "eval.jsonl"


def _layout(has_images: bool) -> tuple[tuple[str, str], tuple[np.dtype[np.void], np.dtype[np.void]]]:
    return (_FILES_WITH_IMAGES, _WITH_IMAGES) if has_images else (_FILES, (_TOKEN, _ENTRY))


class StoreWriter(ExitStack):
    def __init__(self, folder: Path, has_images: bool = False) -> None:
        super().__init__()
        names, (self._token, self._entry) = _layout(has_images)
        self._tokens, self._index = (self.enter_context((folder / name).open("wb")) for name in names)
        self._written = 0
        self._waiting: list[tuple[int, int, float]] = []
        """Each example's row, part and weight."""
        self._lengths, self._ids, self._labels = list[int](), array("q"), array("i")
        self.callback(self._flush)

    def add(self, examples: list[Example], row_id: int, weight: float) -> None:
        for part, example in enumerate(examples):
            self._waiting.append((row_id, part, weight))
            self._lengths.append(len(example.input_ids))
            self._ids.fromlist(example.input_ids)
            self._labels.fromlist(example.labels)
        if len(self._ids) >= _TOKENS_AT_ONCE:
            self._flush()

    def _flush(self) -> None:
        if not self._waiting:
            return
        tokens, entries = np.empty(len(self._ids), self._token), np.empty(len(self._waiting), self._entry)
        tokens["id"], tokens["trained"] = self._ids, np.not_equal(self._labels, UNTRAINED)
        bounds, content = np.cumsum([0, *self._lengths]), tokens.tobytes()
        pieces = [content[start:end] for start, end in pairwise((bounds * self._token.itemsize).tolist())]
        entries["content"] = np.frombuffer(b"".join([hashlib.sha256(piece).digest() for piece in pieces]), ">u8")[::4]
        entries["row"], entries["part"], entries["weight"] = zip(*self._waiting, strict=True)
        entries["start"], entries["length"] = self._written + bounds[:-1], self._lengths
        entries["labels"] = np.diff(np.concatenate([[0], tokens["trained"].cumsum()])[bounds])
        if IMAGE in (self._entry.names or ()):
            entries[IMAGE] = [_first_image(tokens["id"][start:end]) for start, end in pairwise(bounds)]
        elif (np.asarray(self._ids) < 0).any():
            raise ValueError("A store without images was given an image's tokens.")
        self._tokens.write(content)
        self._index.write(entries.tobytes())
        self._written += len(tokens)
        self._waiting, self._lengths, self._ids, self._labels = [], [], array("q"), array("i")


def _first_image(ids: NDArray[np.int64]) -> int:
    return key_and_number(int(ids[ids < 0][0]))[0] if (ids < 0).any() else 0


class TokenStore:
    """The examples, in the order of the files."""

    def __init__(self, folder: Path) -> None:
        names, kinds = _layout((folder / _FILES_WITH_IMAGES[0]).exists())
        self._tokens, self.index = (
            np.memmap(folder / name, kind, mode="r") for name, kind in zip(names, kinds, strict=True)
        )

    def __len__(self) -> int:
        return len(self.index)

    def __getitem__(self, position: int) -> Example:
        entry = self.index[position]
        tokens = self._tokens[int(entry["start"]) :][: int(entry["length"])]
        ids = tokens["id"].astype(np.int64)
        return Example(ids.tolist(), np.where(tokens["trained"], ids, UNTRAINED).tolist())

    def answers(self) -> Iterator[bytes]:
        """Each example's labels, as 32-bit numbers."""
        for first in range(0, len(self), _TOKENS_AT_ONCE):
            entries = self.index[first : first + _TOKENS_AT_ONCE]
            tokens = self._tokens[int(entries["start"][0]) :][: int(entries["length"].sum())]
            labels = tokens["id"][tokens["trained"]].astype("<u4").tobytes()
            yield from (labels[start:end] for start, end in pairwise([0, *(4 * entries["labels"].cumsum()).tolist()]))

    def canonical_order(self) -> NDArray[np.intp]:
        """Positions in an order that depends on the set of rows, not on the files' order."""
        return self._canonical_order

    @cached_property
    def _canonical_order(self) -> NDArray[np.intp]:
        return np.lexsort([self.index[name] for name in reversed(_IDENTITY)])

    def pools(self) -> list[NDArray[np.intp]]:
        """A batch is drawn from one."""
        return [self.canonical_order()]

    def contents(self) -> NDArray[np.uint64]:
        return np.array(self.index["content"])

    def row_ids(self) -> NDArray[np.uint64]:
        return np.sort(self.index["row"][self.index["part"] == 0])

    def rows_digest(self) -> str:
        return hashlib.sha256(self.row_ids().tobytes()).hexdigest()

    def tokens_digest(self) -> str:
        """Changes whenever anything that is trained on changes, whatever the reason."""
        order, digest = self.canonical_order(), hashlib.sha256()
        for name in _IDENTITY:
            digest.update(self.index[name][order].tobytes())
        return digest.hexdigest()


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
        return json.dumps(vars(self)) + "\n"


class RowSet(Record):
    """Rows to score models on."""

    path: Path
    digest: str
    prompt_format: PromptFormat
    """For a model that has none of its own."""
    imposes_format: bool = False
    """Whether the rows are of another kind than the training data, so that every model gets their templates."""
    imposes_system: bool = False
    shots: Annotated[list[Fields] | None, ABSENT_IF_NONE] = None
    """Solved training rows, to be put before each question."""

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


def stored_rows(
    rows: Callable[[], Iterable[EvalRow]], files: list[DataFile], prompt_format: PromptFormat, settings: object
) -> RowSet:
    """In the cache. `settings` are all else that `rows` depends on."""

    @unchanged(files)
    def build(out: Path) -> None:
        with (out / EVAL_ROWS).open("w", encoding="utf-8") as lines:
            lines.writelines(held.to_line() for held in rows())

    key = digest(regraft.__version__, [(file.label, file.content) for file in files], prompt_format, settings)
    folder = folders.cached("sets", key, build)
    path = folder / EVAL_ROWS
    return RowSet(path=path, digest=digest_of(read_eval_rows(path)), prompt_format=prompt_format)
