"""Which rows some files hold, found without a tokenizer. That is enough to tell whether anything is new."""

import hashlib
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

import regraft
from regraft.data.readers import DataFile, rows_of, unchanged
from regraft.records import digest
from regraft.system import folders

RowIds = NDArray[np.uint64]

_IDS = "ids.npy"


def distinct_rows(files: list[DataFile]) -> RowIds:
    return np.unique(np.concatenate([_row_ids(file) for file in files]))


def rows_digest(files: list[DataFile]) -> str:
    """Depends on the rows and their weights, but not on their order or on which file holds which."""
    by_weight = {}
    for weight in {file.weight for file in files}:
        ids = np.concatenate([_row_ids(file) for file in files if file.weight == weight])
        by_weight[weight] = hashlib.sha256(np.sort(ids).tobytes()).hexdigest()
    return digest(sorted(by_weight.items()))


def _row_ids(file: DataFile) -> RowIds:
    @unchanged([file])
    def build(out: Path) -> None:
        np.save(out / _IDS, np.fromiter((row.id for row in rows_of(file)), "<u8"))

    key = digest(regraft.__version__, *file.content)
    folder = folders.cached("rows", key, build)
    ids: RowIds = np.load(folder / _IDS)
    return ids
