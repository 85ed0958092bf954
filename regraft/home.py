"""Where regraft keeps its state."""

import os
from pathlib import Path

from regraft.errors import InputError


def home(*parts: str) -> Path:
    """A folder under `REGRAFT_HOME`, created if need be."""
    folder = Path(os.environ.get("REGRAFT_HOME") or ".regraft", *parts).expanduser().resolve()
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"Cannot create {folder}: {error.strerror}. Set REGRAFT_HOME to a writable folder.") from None
    return folder
