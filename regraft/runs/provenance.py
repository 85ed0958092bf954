"""Writes down how a run came about: its config, the command, package versions and a debug log."""

import logging
import platform
import shlex
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from importlib import metadata
from pathlib import Path

import yaml

from regraft.records import StoredRecord, write_atomically
from regraft.redaction import redact
from regraft.runs.run import Run


class Environment(StoredRecord):
    command: str
    python: str
    platform: str
    packages: dict[str, str]


def record_provenance(run: Run) -> bool:
    """Returns whether the run folder held this very config already."""
    folder = run.folder
    text = yaml.safe_dump(run.config.shareable(), sort_keys=False, allow_unicode=True)
    unchanged = folder.config.is_file() and folder.config.read_text(encoding="utf-8") == text
    write_atomically(folder.config, text)
    Environment(
        command=shlex.join(map(redact, sys.argv)),
        python=platform.python_version(),
        platform=platform.platform(),
        packages=_package_versions(),
    ).save(folder.root / "environment.json")
    return unchanged


@cache
def _package_versions() -> dict[str, str]:
    """A distribution parses its file again for each of its own attributes."""
    described = (found.metadata for found in metadata.distributions())
    return dict(sorted((one["Name"], one["Version"]) for one in described if one and "Name" in one))


class RedactingFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return redact(super().format(record))


class DebugLog(logging.Handler):
    """Holds records back until the run has a name, and so a folder to keep them in."""

    def __init__(self) -> None:
        super().__init__()
        self.setFormatter(RedactingFormatter("%(asctime)s %(levelname)s %(name)s: %(message)s"))
        self._pending: list[str] = []
        self._path: Path | None = None

    def keep_in(self, folder: Path, name: str = "debug.log") -> None:
        self._path = folder / name
        self._write()

    def emit(self, record: logging.LogRecord) -> None:
        self._pending.append(self.format(record) + "\n")
        try:
            self._write()
        except OSError:  # A full disk is reported by the work that hits it, and must not hide that report.
            self._pending.clear()

    def _write(self) -> None:
        if self._path:
            with self._path.open("a", encoding="utf-8", errors="backslashreplace") as file:
                file.writelines(self._pending)
            self._pending.clear()


@contextmanager
def listening(handler: logging.Handler) -> Iterator[None]:
    """Passes all that regraft logs to `handler`."""
    logger = logging.getLogger("regraft")
    level = logger.level
    logger.setLevel(logging.DEBUG)
    logger.addHandler(handler)
    try:
        yield
    finally:
        logger.removeHandler(handler)
        logger.setLevel(level)
