"""Rows that a program holds in memory, saved as the file that the rest of regraft reads."""

import json
from collections.abc import Iterator, Mapping, Sized
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from regraft.errors import InputError, first_line
from regraft.records import write_atomically
from regraft.system import folders

Rows = Any
"""A pandas or Polars data frame, an Arrow table, a Hugging Face data set, or a list of dicts."""
_LIBRARIES = ("pandas", "polars", "pyarrow", "datasets")


def _library_of(value: object) -> str | None:
    """None of them is imported for this."""
    return next(
        (name for kind in type(value).__mro__ if (name := kind.__module__.partition(".")[0]) in _LIBRARIES), None
    )


def is_a_frame(value: object) -> bool:
    return bool(_library_of(value))


def is_a_column(value: object) -> bool:
    is_a_table = any(hasattr(value, one) for one in ("columns", "num_rows")) or isinstance(value, Mapping)
    return getattr(value, "ndim", None) == 1 or (is_a_frame(value) and isinstance(value, Sized) and not is_a_table)


def cells_of(column: Any) -> list[Any]:
    return list(column.to_pylist() if _library_of(column) == "pyarrow" else column)


def are_rows(value: object) -> bool:
    return is_a_frame(value) or (isinstance(value, list | tuple) and all(isinstance(one, Mapping) for one in value))


def save_rows(rows: Rows, stem: Path) -> Path:
    """Returns the file. Nothing in `rows` changes."""
    import pyarrow.parquet

    try:
        if is_a_frame(rows):
            pyarrow.parquet.write_table(_as_a_table(rows), stream := pyarrow.BufferOutputStream())
            file, content = stem.with_name(f"{stem.name}.parquet"), stream.getvalue().to_pybytes()
        else:
            lines = (json.dumps(dict(row)) + "\n" for row in rows)
            file, content = stem.with_name(f"{stem.name}.jsonl"), "".join(lines).encode()
    except (pyarrow.ArrowException, TypeError, ValueError) as error:
        cause = first_line(Exception("; ".join(map(str, error.args))))
        raise InputError(f"{stem.name}: the rows cannot be saved: {cause}. Give each column one plain type.") from None
    write_atomically(file, content)
    return file


def _as_a_table(rows: Any) -> Any:
    import pyarrow

    if not any(hasattr(rows, one) for one in ("columns", "num_rows")) or isinstance(rows, Mapping):
        raise InputError(f"A {type(rows).__name__} is no table of rows. Pass a data frame, or one split of a data set.")
    if _library_of(rows) == "datasets":
        return _with_label_names(rows.with_format("arrow")[:], rows.features)
    if _library_of(rows) == "pandas":  # One missing cell has made floats of a column's whole numbers.
        return pyarrow.Table.from_pandas(rows.convert_dtypes(), preserve_index=any(rows.index.names))
    return pyarrow.table(rows)


def _with_label_names(table: Any, features: Mapping[str, Any]) -> Any:
    """A data set holds a `ClassLabel` as its number, and -1 where it has none."""
    import pyarrow

    def named(cell: Any, names: list[str]) -> object:
        if isinstance(cell, list):
            return [named(one, names) for one in cell]
        return None if cell is None or cell < 0 else names[cell]

    for column, feature in features.items():
        if names := getattr(getattr(feature, "feature", feature), "names", None):
            cells = pyarrow.array([named(cell, names) for cell in table[column].to_pylist()])
            table = table.set_column(table.column_names.index(column), column, cells)
    return table


@contextmanager
def as_files(frames: Mapping[str, Rows], owner: str) -> Iterator[dict[str, str]]:
    """By config key. An owner's files keep their paths, so that a later run takes them for the same sources."""
    with ExitStack() as held:
        if frames:
            held.enter_context(folders.using_cache())
            held.enter_context(folders.locked(folder := folders.home("cache", "frames") / owner))
            folder.mkdir(exist_ok=True)
            folder.touch()
        yield {key: str(save_rows(rows, folder / key)) for key, rows in frames.items()}


def split_off_frames(overrides: Mapping[str, Any] | None, **named: Rows) -> tuple[dict[str, Any], dict[str, Rows]]:
    """The settings, with stand-ins where they have rows, and those rows. `named` are for keys of `data`."""
    given = {f"data.{key}": value for key, value in named.items() if value is not None}
    settings = {**(overrides or {}), **given}
    # In a setting, a list of dicts is one of sources.
    frames = {key: one for key, one in settings.items() if is_a_frame(one) or (key in given and are_rows(one))}
    return settings | dict.fromkeys(frames, "unsaved"), frames
