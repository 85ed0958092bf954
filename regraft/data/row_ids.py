"""Which rows some files hold, found without a tokenizer. That is enough to tell whether anything is new."""

import hashlib
import re
from collections.abc import Callable
from functools import cache, lru_cache

import numpy as np
from numpy.typing import NDArray

import regraft
from regraft.data.readers import DataFile, rows_of, unchanged
from regraft.data.rows import Fields, Row, plain_name
from regraft.models.metadata import distinct
from regraft.records import digest
from regraft.system import folders

RowIds = NDArray[np.uint64]
ALL_COLUMNS = ".*"

_IDS = "ids.npy"
_LARGEST_UNCACHED = 2**14
"""In bytes. Reading such a file is quicker than keeping a folder in the cache for it."""


def distinct_rows(files: list[DataFile], columns: str = ALL_COLUMNS) -> RowIds:
    """`columns` is a regular expression for those that count."""
    return distinct(np.concatenate([_row_ids(file, columns) for file in files]))


def rows_digest(files: list[DataFile], columns: str = ALL_COLUMNS) -> str:
    """Depends on the rows and their weights, but not on their order or on which file holds which."""
    by_weight = {}
    for weight in {file.weight for file in files}:
        ids = np.concatenate([_row_ids(file, columns) for file in files if file.weight == weight])
        by_weight[weight] = hashlib.sha256(np.sort(ids).tobytes()).hexdigest()
    return digest(sorted(by_weight.items()))


@cache
def keeping(columns: str) -> Callable[[Fields], Fields]:
    counts = cache(lambda name: re.fullmatch(columns, plain_name(name)))
    return lambda fields: {name: value for name, value in fields.items() if counts(name)}


def _row_ids(file: DataFile, columns: str) -> RowIds:
    if small := _of_a_small_file(file):
        whole, names = small
        return whole if len(keeping(columns)(names)) == len(names) else _read_ids(file, columns)
    key = digest(regraft.__version__, *file.content, columns)
    folder = folders.cached("rows", key, lambda out: np.save(out / _IDS, _read_ids(file, columns)))
    ids: RowIds = np.load(folder / _IDS)
    return ids


def _read_ids(file: DataFile, columns: str) -> RowIds:
    kept = keeping(columns)
    with unchanged([file]):
        rows = rows_of(file) if columns == ALL_COLUMNS else (Row(kept(row.fields), row.origin) for row in rows_of(file))
        return np.fromiter((row.id for row in rows), "<u8")


@lru_cache(maxsize=2**16)
def _of_a_small_file(file: DataFile) -> tuple[RowIds, Fields] | None:
    """The ids of its whole rows, and its columns."""
    if not file.path.is_file() or file.path.stat().st_size > _LARGEST_UNCACHED:
        return None
    ids, names = [], Fields()
    with unchanged([file]):
        for row in rows_of(file):
            ids.append(row.id)
            names |= dict.fromkeys(row.fields)
    return np.array(ids, "<u8"), names
