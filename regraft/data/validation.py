"""Splits the training rows for a sweep, into files that hold none of the evaluation rows."""

import json
from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import groupby
from pathlib import Path

import regraft
from regraft import folders
from regraft.config.schema import DataConfig
from regraft.data.files import DataFile, rows_of, unchanged
from regraft.data.readers import JOINED
from regraft.data.rows import Row, short_hash
from regraft.data.sources import DataFiles
from regraft.data.split import Grouper, holdout_bound, newest_groups, sided_files, time_of
from regraft.errors import InputError
from regraft.records import digest, file_digest

_SIDES = ("fit", "validation")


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
        validates = _validation_test(data, grouper, (row for _, row in trainable()), fraction)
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
    if column := data.split_by_date:
        newest = newest_groups(((grouper.group(row), time_of(row, column)) for row in rows), share)
        return lambda row: grouper.group(row) in newest

    def rehashed(row: Row) -> int:
        """The groups with the lowest hashes are the evaluation's, and so are gone."""
        return short_hash(["validation", grouper.group(row)])

    bound = holdout_bound(map(rehashed, rows), share)
    return lambda row: rehashed(row) < bound


def _write_sides(file: DataFile, rows: Iterator[Row], validates: Callable[[Row], bool], paths: list[Path]) -> None:
    with paths[0].open("w", encoding="utf-8") as fit, paths[1].open("w", encoding="utf-8") as validation:
        for row in rows:
            line = json.dumps([row.origin.removeprefix(f"{file.label} "), row.fields])
            print(line, file=validation if validates(row) else fit)


def _files_of(side: str, train: list[DataFile], folder: Path) -> list[DataFile]:
    parts = ((file, folder / f"{side}-{number}") for number, file in enumerate(train))
    return [
        replace(file, path=path, suffix=JOINED, digest=file_digest(path), test_split=None)
        for file, path in parts
        if path.exists() and path.stat().st_size
    ]
