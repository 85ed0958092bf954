"""What a model and its ancestors were trained on: 64-bit hashes of rows and prompts, which travel with its files."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike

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
        wanted = np.array(hashes, "<u8")
        return bool((self.hashes.searchsorted(wanted, "left") < self.hashes.searchsorted(wanted, "right")).any())
