"""What the headers of a model's files say about its weights."""

import math
from collections import Counter
from pathlib import Path

from safetensors import SafetensorError, safe_open

from regraft.config.schema import Dtype

BYTES: dict[Dtype, int] = {"fp32": 4, "bf16": 2, "fp16": 2}
_NAMES: dict[str, Dtype] = {"F32": "fp32", "BF16": "bf16", "F16": "fp16"}


def stored_dtype(folder: Path) -> Dtype | None:
    """None unless all the weights have the same one."""
    floats = [name for name in _count_by_dtype(folder) if "F" in name]
    return _NAMES.get(floats[0]) if len(floats) == 1 else None


def count_weights(folder: Path) -> int:
    """Pickles have no header, and are taken to hold half precision."""
    return (
        _count_by_dtype(folder).total() or sum(path.stat().st_size for path in folder.glob("pytorch_model*.bin")) // 2
    )


def _count_by_dtype(folder: Path) -> Counter[str]:
    counts: Counter[str] = Counter()
    try:
        for path in folder.glob("model*.safetensors"):
            with safe_open(path, "numpy") as file:
                for part in map(file.get_slice, file.keys()):
                    counts[part.get_dtype()] += math.prod(part.get_shape())
    except (OSError, SafetensorError):  # Loading the model reports this, with its remedy.
        counts.clear()
    return counts
