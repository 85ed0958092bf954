"""A search's folder and its record of trials, from which it resumes."""

import shutil
import threading
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, Literal

from regraft.home import home
from regraft.records import Record, StoredRecord, digest
from regraft.search.trials import Trial


class Search(Record):
    model: str
    """The config's name."""
    kind: Literal["tune", "sweep"]
    key: str

    @property
    def name(self) -> str:
        return f"{self.model}-{self.kind}-{self.key[:12]}"

    @property
    def folder(self) -> Path:
        return home("searches", self.name)

    @property
    def record(self) -> Path:
        return self.folder / "trials.json"

    @property
    def best(self) -> Path:
        return self.folder / "best.yaml"

    def workplace(self, trial: str) -> Path:
        """In the cache, so that what a killed search leaves is cleared with it."""
        return home("cache", "trials", self.name) / digest(trial)[:12]

    def clear_workplaces(self) -> None:
        shutil.rmtree(home("cache", "trials", self.name), ignore_errors=True)


class Entries(StoredRecord):
    revision: int = 0
    trials: list[Trial] = []
    """In the order in which they began."""
    basis: str = ""
    """A digest of the rows that they were measured on."""
    concluded_under: str | None = None
    """A digest of the limits within which the search came to its end."""
    pruned: dict[str, str] = {}
    """By name, why a combination got no trial."""


class Ledger:
    """Safe to use from several threads."""

    def __init__(self, search: Search, on_change: Callable[[Trial | None], None] = lambda trial: None) -> None:
        self.search, self._on_change, self._lock = search, on_change, threading.RLock()
        self.entries = read_entries(search.record)

    @property
    def trials(self) -> list[Trial]:
        return self.entries.trials

    def record(self, trial: Trial) -> None:
        with self._lock:
            by_name = {known.name: known for known in self.trials} | {trial.name: trial}
            self._write(trials=list(by_name.values()), concluded_under=None)
            self._on_change(trial)

    def amend(self, **fields: Any) -> None:
        with self._lock:
            self._write(**fields)
            self._on_change(None)

    def start_afresh(self, basis: str = "") -> None:
        self.amend(trials=[], basis=basis, concluded_under=None, pruned={})
        self.search.best.unlink(missing_ok=True)
        self.search.clear_workplaces()

    def _write(self, **fields: Any) -> None:
        self.entries = self.entries.model_copy(update={"revision": self.entries.revision + 1, **fields})
        self.entries.save(self.search.record)


def read_entries(file: Path) -> Entries:
    """Of a missing or damaged file there are none. MLflow's copy then takes its place."""
    with suppress(FileNotFoundError, ValueError):
        return Entries.load(file)
    return Entries()
