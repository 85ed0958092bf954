"""Decides which rows are held out (those of `data.eval`, a low hash, or the newest), and which validate a sweep."""

import heapq
import math
from collections import Counter
from collections.abc import Callable, Container, Iterable, Iterator
from dataclasses import replace
from datetime import UTC, datetime
from itertools import groupby
from pathlib import Path
from typing import Any, Protocol

import regraft
from regraft.config.schema.training import DataConfig
from regraft.data.readers import JOINED, DataFile, joined_line, rows_of, unchanged
from regraft.data.rows import Cells, Fields, Row, RowError, as_text, look_up, short_hash
from regraft.data.sources import DataFiles
from regraft.data.store import EvalRow
from regraft.errors import InputError
from regraft.images.marks import IMAGES, images_of, mark_of
from regraft.records import digest, file_digest
from regraft.redaction import quoted
from regraft.system import folders

_FEWEST_GROUPS = 5
_MOST_OLD_ROWS_AMONG_THE_NEWEST, _DATES_OF_A_RECURRING_INPUT = 0.25, 3
_CANDIDATES_FOR_A_SHOT = 100
_SIDES = ("fit", "validation")


class Reading(Protocol):
    def read(self, fields: Fields, /) -> Any:
        """What the row holds. Its `inputs` are what the model is given."""

    def cells(self, fields: Fields, /) -> Cells: ...


class Grouper:
    def __init__(self, layout: Reading, group_by: str | None, section: str = "data") -> None:
        self._layout, self._group_by, self._key = layout, group_by, f"{section}.group_by"
        self._last: tuple[Row | None, int] = None, 0
        self._linked: dict[int, int] = {}
        """For an image that shares a row with others, a lower one of its group."""

    def link_images(self, files: Iterable[DataFile]) -> None:
        """Images that are in one row stay on one side, and so take all their other rows along."""
        for row in (row for file in files if file.image_sides and not self._group_by for row in rows_of(file)):
            lowest, *others = sorted({self._lowest_with(key) for key in images_of(row.fields)}) or [0]
            self._linked |= dict.fromkeys(others, lowest)

    def _lowest_with(self, key: int) -> int:
        while key in self._linked:
            lower = self._linked[key]
            self._linked[key], key = self._linked.get(lower, lower), lower
        return key

    def group(self, row: Row) -> int:
        if row is not self._last[0]:
            self._last = row, self._group(row)
        return self._last[1]

    def _group(self, row: Row) -> int:
        if self._group_by:
            return short_hash(cell_of(row, self._group_by, self._key))
        keys = images_of(row.fields)
        return short_hash([mark_of(self._lowest_with(min(keys)))]) if keys else self._inputs(row)

    def for_evaluation(self, row: Row) -> EvalRow:
        inputs = self._inputs(row)
        return EvalRow(
            row.fields, row.origin, inputs, self.group(row) if self._group_by or IMAGES in row.fields else inputs
        )

    def _inputs(self, row: Row) -> int:
        try:
            return short_hash(self._layout.read(row.fields).inputs)
        except RowError as error:
            raise row.error(error) from None


def sided_rows(
    data: DataConfig, grouper: Grouper, train: list[DataFile], held_out: list[DataFile]
) -> Iterator[tuple[Row, float, bool]]:
    """Each row with its weight, and whether it is held out."""
    return ((row, file.weight, is_held_out) for file, row, is_held_out in sided_files(data, grouper, train, held_out))


def sided_files(
    data: DataConfig, grouper: Grouper, train: list[DataFile], held_out: list[DataFile]
) -> Iterator[tuple[DataFile, Row, bool]]:
    own = [file for file in train if not file.is_feedback]
    grouper.link_images(train + held_out)
    is_held_out = _holdout_test(data, grouper, own) if data.eval_fraction and not held_out else lambda row: False
    taught = {grouper.group(row) for file in train if file.is_feedback for row in rows_of(file)}

    def is_tested(row: Row) -> bool:
        """Feedback is always trained on, and so takes its whole group along."""
        return not (taught and grouper.group(row) in taught) and is_held_out(row)

    for file in train:
        yield from ((file, row, is_tested(row)) for row in rows_of(file))
    for file in held_out:
        yield from ((file, row, True) for row in rows_of(file))


def _holdout_test(data: DataConfig, grouper: Grouper, files: list[DataFile]) -> Callable[[Row], bool]:
    rows = (row for file in files for row in rows_of(file))
    if split := files and files[0].split:
        return lambda row: row.id in split.row_ids
    if data.split_by_date:
        return _newest_test(data, grouper, rows, data.eval_fraction)
    bound = holdout_bound(map(grouper.group, rows), data.eval_fraction)
    return lambda row: grouper.group(row) < bound


def is_split_by_input(data: DataConfig, files: DataFiles) -> bool:
    """Only then does a row's side depend on its wording."""
    return bool(data.eval_fraction) and not (data.eval or data.group_by or data.split_by_date or files.held_out)


def _newest_test(data: DataConfig, grouper: Grouper, rows: Iterable[Row], share: float) -> Callable[[Row], bool]:
    """An input that comes every day, such as "hello", would take all its old rows along. Then the date alone counts."""
    column = str(data.split_by_date)

    def dated(row: Row) -> tuple[int, float]:
        return grouper.group(row), time_of(row, column)

    all_rows = list(map(dated, rows))
    groups = newest_groups(all_rows, share)
    by_date = newest_groups(((short_hash(pair), pair[1]) for pair in all_rows), share)
    are_old = [short_hash(pair) not in by_date for pair in all_rows if pair[0] in groups]
    repeats = Counter(group for group, _ in set(all_rows) if group in groups)
    is_daily = max(repeats.values(), default=0) >= _DATES_OF_A_RECURRING_INPUT
    if is_daily and not data.group_by and sum(are_old) > _MOST_OLD_ROWS_AMONG_THE_NEWEST * len(are_old):
        return lambda row: short_hash(dated(row)) in by_date
    return lambda row: grouper.group(row) in groups


def holdout_bound(group_hashes: Iterable[int], fraction: float) -> int:
    """Groups whose hash is below the bound are held out, so a row keeps its side as others come and go.

    A small data set may have no hash that low, and then gives up its lowest. A tiny one gives up nothing.
    """
    bound = int(fraction * 2**64)
    seen: set[int] = set()
    below = 0
    for group in group_hashes:
        below += group < bound and group not in seen
        seen.add(group)
        if len(seen) >= _FEWEST_GROUPS and 0 < below < len(seen):
            return bound
    if len(seen) < _FEWEST_GROUPS:
        return 0
    return max(seen) if below else min(seen) + 1


def newest_groups(dated_groups: Iterable[tuple[int, float]], fraction: float) -> set[int]:
    """A group is as new as its latest row, so that nothing trained is newer than the cut. Hashes break ties."""
    latest: dict[int, float] = {}
    sizes: Counter[int] = Counter()
    for group, time in dated_groups:
        latest[group] = max(time, latest.get(group, time))
        sizes[group] += 1
    chosen, wanted = set(), fraction * sizes.total()
    for group in sorted(latest, key=lambda group: (-latest[group], group))[:-1]:
        if wanted <= 0 or len(latest) < _FEWEST_GROUPS:
            break
        chosen.add(group)
        wanted -= sizes[group]
    return chosen


def time_of(row: Row, column: str) -> float:
    text = cell_of(row, column, "data.split_by_date").strip()
    try:
        if text.replace(".", "", 1).isdecimal() and math.isfinite(float(text)):
            return float(text)
        moment = datetime.fromisoformat(text.replace("/", "-").removesuffix(" UTC"))
    except ValueError:
        # 03/04/2026 is in March or in April, depending on who wrote it.
        raise row.error(
            f"data.split_by_date cannot read {quoted(text)} in the column '{column}'. "
            "Write dates year first, as in 2026-03-04 or 2026-03-04T09:30:00Z, or as numbers"
        ) from None
    return (moment if moment.tzinfo else moment.replace(tzinfo=UTC)).timestamp()


def cell_of(row: Row, column: str, key: str) -> str:
    try:
        return as_text(look_up(row.fields, column, key))
    except RowError as error:
        raise row.error(error) from None


def split_alike(groupers: list[Grouper], train: list[DataFile]) -> bool:
    """Whether all of them put each row into the same group, and so hold out the same rows."""
    rows = (row for file in train for row in rows_of(file))
    return len(groupers) < 2 or all(len({grouper.group(row) for grouper in groupers}) == 1 for row in rows)


def split_for_validation(
    data: DataConfig, files: DataFiles, grouper: Grouper, fraction: float, task: object
) -> tuple[list[DataFile], list[DataFile]]:
    """The files to fit and those to validate on. Each keeps the name, weight and corpus of the one it came from."""
    train, data = files.train, data.model_copy(update={"eval_fraction": 0.0}) if files.held_out else data

    def trainable() -> Iterator[tuple[DataFile, Row]]:
        return ((file, row) for file, row, is_held_out in sided_files(data, grouper, train, []) if not is_held_out)

    @unchanged(train)
    def build(out: Path) -> None:
        validates = _validation_test(
            data, grouper, (row for file, row in trainable() if not file.is_feedback), fraction
        )
        for file, pairs in groupby(trainable(), key=lambda pair: pair[0]):
            _write_sides(
                file, (row for _, row in pairs), validates, [out / f"{side}-{train.index(file)}" for side in _SIDES]
            )

    key = digest(regraft.__version__, [file.content for file in train], data.settings(), task, fraction)
    folder = folders.cached("validation", key, build)
    fit, validation = (_files_of(side, train, folder) for side in _SIDES)
    if not validation:
        raise InputError("data.train has too few rows to set some aside for a sweep's validation. Add rows.")
    return fit, validation


def _validation_test(data: DataConfig, grouper: Grouper, rows: Iterator[Row], share: float) -> Callable[[Row], bool]:
    if data.split_by_date:
        return _newest_test(data, grouper, rows, share)

    def rehashed(row: Row) -> int:
        """The groups with the lowest hashes are the evaluation's, and so are gone."""
        return short_hash(["validation", grouper.group(row)])

    bound = holdout_bound(map(rehashed, rows), share)
    return lambda row: rehashed(row) < bound


def _write_sides(file: DataFile, rows: Iterator[Row], validates: Callable[[Row], bool], paths: list[Path]) -> None:
    with paths[0].open("w", encoding="utf-8") as fit, paths[1].open("w", encoding="utf-8") as validation:
        for row in rows:
            print(joined_line(file, row), file=validation if not file.is_feedback and validates(row) else fit)


def _files_of(side: str, train: list[DataFile], folder: Path) -> list[DataFile]:
    parts = ((file, folder / f"{side}-{number}") for number, file in enumerate(train))
    return [
        replace(file, path=path, suffix=JOINED, digest=file_digest(path), test_split=None, split=None)
        for file, path in parts
        if path.exists() and path.stat().st_size
    ]


def solved_rows(
    data: DataConfig, grouper: Grouper, files: DataFiles, tested: Container[int], count: int
) -> list[Fields]:
    """Training rows to show before each question, none of which has a `tested` input.

    They are the lowest by a hash, so they stay as rows come and go.
    """
    rows = (row for row, _, is_held in sided_rows(data, grouper, files.train, files.held_out) if not is_held)
    unseen = (one for one in map(grouper.for_evaluation, rows) if one.inputs not in tested)
    lowest = heapq.nsmallest(_CANDIDATES_FOR_A_SHOT * count, unseen, key=lambda one: short_hash(["shot", one.row.id]))
    distinct = list({one.inputs: one for one in lowest}.values())
    if len(distinct) < count:
        raise InputError(f"evaluate.shots is {count}, but data.train has only {len(distinct)} rows to show. Lower it.")
    return [one.fields for one in distinct[:count]]
