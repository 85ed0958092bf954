"""What a model and its ancestors were trained on: 64-bit hashes of rows and prompts, which travel with its files."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike, NDArray

from regraft.errors import InputError

# Not .bin or .safetensors, which an inference server would take for weights.
TRAINED_ROWS = "trained_rows.npy"


def save_trained_rows(folder: Path, *hashes: ArrayLike) -> None:
    np.save(folder / TRAINED_ROWS, np.unique(np.concatenate([np.asarray(part, "<u8") for part in hashes])))


class TrainedRows:
    """Empty for a model that does not say what it was trained on."""

    def __init__(self, folder: Path) -> None:
        path = folder / TRAINED_ROWS
        try:
            self.hashes = np.load(path) if path.is_file() else np.empty(0, "<u8")
        except (ValueError, EOFError):
            raise InputError(f"{path} is damaged. Restore the file.") from None

    def has_any(self, hashes: Sequence[int]) -> bool:
        return bool(is_among(np.array(hashes, "<u8"), self.hashes).any())


def is_among(wanted: NDArray[np.uint64], ordered: NDArray[np.uint64]) -> NDArray[np.bool_]:
    return ordered.searchsorted(wanted, "left") < ordered.searchsorted(wanted, "right")
