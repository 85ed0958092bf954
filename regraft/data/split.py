"""Decides which rows are held out: those of `data.eval`, those with a low hash, or the newest."""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from datetime import UTC, datetime
from typing import Any, Protocol

from regraft.config.schema import DataConfig
from regraft.data.eval_rows import EvalRow
from regraft.data.files import DataFile, rows_of
from regraft.data.rows import Fields, Row, RowError, short_hash
from regraft.data.templates import as_text, look_up

_FEWEST_GROUPS = 5


class Reading(Protocol):
    def read(self, fields: Fields, /) -> Any:
        """What the row holds. Its `inputs` are what the model is given."""


class Grouper:
    def __init__(self, layout: Reading, group_by: str | None, section: str = "data") -> None:
        self._layout, self._group_by, self._key = layout, group_by, f"{section}.group_by"

    def group(self, row: Row) -> int:
        return short_hash(_cell(row, self._group_by, self._key)) if self._group_by else self._inputs(row)

    def for_evaluation(self, row: Row) -> EvalRow:
        inputs = self._inputs(row)
        return EvalRow(row.fields, row.origin, inputs, self.group(row) if self._group_by else inputs)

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
    is_held_out = _holdout_test(data, grouper, train) if data.eval_fraction and not held_out else lambda row: False
    for file in train:
        yield from ((file, row, is_held_out(row)) for row in rows_of(file))
    for file in held_out:
        yield from ((file, row, True) for row in rows_of(file))


def _holdout_test(data: DataConfig, grouper: Grouper, files: list[DataFile]) -> Callable[[Row], bool]:
    rows = (row for file in files for row in rows_of(file))
    if column := data.split_by_date:
        newest = newest_groups(((grouper.group(row), time_of(row, column)) for row in rows), data.eval_fraction)
        return lambda row: grouper.group(row) in newest
    bound = holdout_bound(map(grouper.group, rows), data.eval_fraction)
    return lambda row: grouper.group(row) < bound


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
    text = _cell(row, column, "data.split_by_date").strip()
    try:
        if text.replace(".", "", 1).isdecimal() and math.isfinite(float(text)):
            return float(text)
        moment = datetime.fromisoformat(text.replace("/", "-").removesuffix(" UTC"))
    except ValueError:
        # 03/04/2026 is in March or in April, depending on who wrote it.
        raise row.error(
            f"data.split_by_date cannot read '{text}' in the column '{column}'. "
            "Write dates year first, as in 2026-03-04 or 2026-03-04T09:30:00Z, or as numbers"
        ) from None
    return (moment if moment.tzinfo else moment.replace(tzinfo=UTC)).timestamp()


def _cell(row: Row, column: str, key: str) -> str:
    try:
        return as_text(look_up(row.fields, column, key))
    except RowError as error:
        raise row.error(error) from None
