"""One night's training data as hashes: enough to tell later what has changed, and which rows were held out."""

import io
import math
from array import array
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import lru_cache
from pathlib import Path
from typing import Self

import numpy as np
from numpy.typing import NDArray

import regraft
from regraft.config.schema.training import DataConfig
from regraft.data.readers import DataFile, KeptSplit, rows_of, unchanged
from regraft.data.row_ids import RowIds
from regraft.data.rows import Cells, Row, RowError, normalised_hash, plain_name, text_hash
from regraft.data.sources import DataFiles
from regraft.data.split import Grouper, Reading, cell_of, is_split_by_input, sided_rows
from regraft.data.stats import ROWS_FOR_EACH_LABEL
from regraft.records import StoredRecord, digest
from regraft.system import folders

SNAPSHOT = "rows.npz"
EMPTY_ANSWER = np.uint64(text_hash(""))
Mask = NDArray[np.bool_]
_MOST_LABELS, _LONGEST_LABEL = 5000, 200
_ODD = np.uint64(0x9E3779B97F4A7C15)


class SnapshotInfo(StoredRecord):
    columns: list[str]
    """Those that the model is given."""
    id_column: str | None
    eval_fraction: float | None
    """None unless rows were held out by the hash of their input."""
    input_lengths: list[float]
    """In characters, as a geometric mean, for each column."""
    answer_length: float | None
    """None for documents."""
    has_labels: bool
    labels: dict[int, str]
    """Answers that are labels or repeat, by their hash. This is the only text in a snapshot."""


@dataclass(frozen=True)
class Snapshot:
    """Each array has one entry for each row of `data.train`, in the order of the files."""

    info: SnapshotInfo
    rows: NDArray[np.void]
    """`raw` is the row's id, `id` its cell of `data.id`, and `group` what the split goes by."""
    cells: RowIds
    """The normalised inputs, with one column for each of `info.columns`."""

    def __len__(self) -> int:
        return len(self.rows)

    @property
    def answers(self) -> RowIds:
        return self.rows["answer"]

    @property
    def held_out(self) -> Mask:
        return self.rows["held_out"]

    def only(self, chosen: Mask) -> Self:
        return replace(self, rows=self.rows[chosen], cells=self.cells[chosen])

    def with_sides(self, held_out: Mask) -> Self:
        rows = self.rows.copy()
        rows["held_out"] = held_out
        return replace(self, rows=rows)

    def without_text(self) -> Self:
        return replace(self, info=self.info.model_copy(update={"labels": {}}))

    def save(self, path: Path) -> None:
        np.savez(path, info=np.frombuffer(self.info.model_dump_json().encode(), "u1"), rows=self.rows, cells=self.cells)

    @classmethod
    def parse(cls, content: bytes, origin: str) -> Self:
        arrays = np.load(io.BytesIO(content))
        return cls(SnapshotInfo.parse(arrays["info"].tobytes(), origin), arrays["rows"], arrays["cells"])


_ROW = np.dtype([("raw", "<u8"), ("id", "<u8"), ("group", "<u8"), ("answer", "<u8"), ("held_out", "?")])


def take_snapshot(data: DataConfig, layout: Reading, files: DataFiles, task: object) -> Snapshot:
    """`task` is all else that `layout` depends on."""
    splitting = data.model_copy(update={"eval_fraction": 0.0}) if files.held_out else data

    @unchanged(files.train)
    def build(out: Path) -> None:
        builder = _Builder(layout, data)
        for row, _, is_held_out in sided_rows(splitting, builder.grouper, files.train, []):
            builder.add(row, is_held_out)
        builder.finish(data.eval_fraction if is_split_by_input(data, files) else None).save(out / SNAPSHOT)

    contents = [file.content for file in files.train]
    key = digest(regraft.__version__, contents, splitting.settings(), data.id, task)
    path = folders.cached("snapshots", key, build) / SNAPSHOT
    return Snapshot.parse(path.read_bytes(), str(path))


class _Builder:
    def __init__(self, layout: Reading, data: DataConfig) -> None:
        self._layout, self._id_column, self.grouper = layout, data.id, Grouper(layout, data.group_by)
        self._rows, self._cells = array("Q"), array("Q")
        self._log_lengths: dict[str | None, float] = defaultdict(float)
        """Summed, by column. None stands for the answer."""
        self._labels: dict[int, str] = {}

    def add(self, row: Row, is_held_out: bool) -> None:
        cells = cells_of(self._layout, row)
        answer = answer_hash(cells)
        self._rows.extend([row.id, self._id_of(row), self.grouper.group(row), answer, is_held_out])
        self._cells.extend(map(normalised_hash, cells.inputs.values()))
        for column, text in cells.inputs.items():
            self._log_lengths[column] += math.log1p(len(text))
        if cells.answer is not None:
            self._log_lengths[None] += math.log1p(len(cells.answer))
        if (
            cells.answer
            and answer not in self._labels
            and len(cells.answer) <= _LONGEST_LABEL
            and len(self._labels) < _MOST_LABELS
        ):
            self._labels[answer] = " ".join(cells.answer.split())

    def _id_of(self, row: Row) -> int:
        if not self._id_column:
            return 0
        if not (cell := cell_of(row, self._id_column, "data.id").strip()):
            raise row.error(f"its '{self._id_column}' is empty. Give every row one, or remove data.id")
        return text_hash(cell.removesuffix(".0"))  # as a data frame writes a whole number

    def finish(self, eval_fraction: float | None) -> Snapshot:
        rows = np.rec.fromarrays(np.frombuffer(self._rows, "=u8").reshape(-1, len(_ROW.names or ())).T, dtype=_ROW)
        lengths = {column: math.expm1(total / len(rows)) for column, total in self._log_lengths.items()}
        answer_length, counts = lengths.pop(None, None), count_answers(rows["answer"])
        has_labels = bool(counts) and counts.keys() <= self._labels.keys()
        has_labels = has_labels and len(counts) * ROWS_FOR_EACH_LABEL <= len(rows)
        info = SnapshotInfo(
            columns=[plain_name(str(column)) for column in lengths],
            id_column=self._id_column and plain_name(self._id_column),
            eval_fraction=eval_fraction,
            input_lengths=list(lengths.values()),
            answer_length=answer_length,
            has_labels=has_labels,
            labels={key: text for key, text in self._labels.items() if has_labels or counts[key] > 1},
        )
        return Snapshot(info, np.asarray(rows), np.frombuffer(self._cells, "=u8").reshape(len(rows), len(lengths)))


def cells_of(layout: Reading, row: Row) -> Cells:
    try:
        return layout.cells(row.fields)
    except RowError as error:
        raise row.error(error) from None


def answer_hash(cells: Cells) -> int:
    """Case and punctuation count, since whoever uses the model gets them."""
    answer = cells.answer or ""
    return _label_hash(answer) if len(answer) <= _LONGEST_LABEL else _spaced_hash(answer)


def _spaced_hash(text: str) -> int:
    return text_hash(" ".join(text.split()))


_label_hash = lru_cache(_MOST_LABELS)(_spaced_hash)


def count_answers(answers: RowIds) -> Counter[int]:
    """Without the empty ones."""
    distinct, counts = np.unique(answers[answers != EMPTY_ANSWER], return_counts=True)
    return Counter(dict(zip(distinct.tolist(), counts.tolist(), strict=True)))


def rows_at(files: list[DataFile], positions: Iterable[int]) -> Iterator[tuple[int, Row]]:
    """The rows behind some of a snapshot's entries."""
    wanted = set(positions)
    rows = zip(range(max(wanted, default=-1) + 1), (row for file in files for row in rows_of(file)), strict=False)
    return ((position, row) for position, row in rows if position in wanted)


def paired_columns(before: Snapshot, now: Snapshot) -> list[tuple[int, int]]:
    """The input columns that both have: under one name, or renamed, with mostly the same cells."""
    old, new = before.info.columns, now.info.columns
    pairs = [(place, new.index(name)) for place, name in enumerate(old) if name in new]
    for place in (place for place, name in enumerate(old) if name not in new and len(before)):
        free = set(range(len(new))) - {taken for _, taken in pairs}
        alike = (other for other in sorted(free) if np.isin(before.cells[:, place], now.cells[:, other]).mean() > 0.5)
        pairs += [(place, other) for other in alike][:1]
    return pairs


def row_keys(before: Snapshot, now: Snapshot) -> tuple[RowIds, RowIds]:
    """For each row of each, a number that is the same for the same row."""
    if now.info.id_column and before.info.id_column == now.info.id_column:
        return before.rows["id"], now.rows["id"]
    if not (pairs := paired_columns(before, now)):
        return before.rows["raw"], now.rows["raw"]
    old, new = zip(*pairs, strict=True)
    return combined(*before.cells[:, old].T), combined(*now.cells[:, new].T)


def combined(*hashes: RowIds) -> RowIds:
    mixed = np.zeros(len(hashes[0]), np.uint64)
    for one in hashes:
        mixed = mixed * _ODD + one
    return mixed


def remembered_sides(now: Snapshot, earlier: Iterable[Snapshot]) -> Mask:
    """Which rows are held out, if each keeps the side that it had in the first of `earlier` that knows it."""
    was_held, was_trained = np.zeros((2, len(now)), bool)
    for before in (one for one in earlier if one.info.eval_fraction == now.info.eval_fraction):
        for old, new in ((before.rows["raw"], now.rows["raw"]), row_keys(before, now)):
            held, trained = np.isin(new, old[before.held_out]), np.isin(new, old[~before.held_out])
            is_news = (held != trained) & ~(was_held | was_trained)
            was_held, was_trained = was_held | (held & is_news), was_trained | (trained & is_news)
    groups = now.rows["group"]
    sides: Mask = np.isin(groups, groups[was_held]) | (now.held_out & ~np.isin(groups, groups[was_trained]))
    return sides if 0 < sides.sum() < len(now) else now.held_out


def with_kept_split(files: list[DataFile], snapshot: Snapshot) -> list[DataFile]:
    ids = np.unique(snapshot.rows["raw"][snapshot.held_out]).tolist()
    split = KeptSplit(frozenset(ids), digest(ids))
    return [replace(file, split=split) for file in files]
