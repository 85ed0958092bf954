"""Reads torch's own files, and runs nothing that they hold."""

import pickle
from pathlib import Path
from typing import Any

import torch

from regraft.errors import InputError, first_line


def load_pickled_weights(path: Path, *allowed: type) -> Any:
    """Tensors, plain containers, and instances of the `allowed` classes."""
    try:
        with torch.serialization.safe_globals(list(allowed)):
            return torch.load(path, "cpu", weights_only=True)
    except pickle.UnpicklingError:
        raise InputError(f"{path} holds more than weights, so it is not unpickled. Save it as safetensors.") from None
    except Exception as error:  # A damaged file can raise anything.
        raise InputError(f"{path} is damaged: {first_line(error)}. Restore the file.") from None
