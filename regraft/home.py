"""Where regraft keeps its state."""

import os
from pathlib import Path

from regraft.errors import InputError


def home(*parts: str) -> Path:
    """A folder under `REGRAFT_HOME`, created if need be."""
    folder = user_path(os.environ.get("REGRAFT_HOME") or ".regraft").joinpath(*parts).resolve()
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"Cannot create {folder}: {error.strerror}. Set REGRAFT_HOME to a writable folder.") from None
    return folder


def user_path(path: str | Path) -> Path:
    """With `~` expanded. `Path.expanduser` would raise for a user who does not exist."""
    return Path(os.path.expanduser(path))  # noqa: PTH111
