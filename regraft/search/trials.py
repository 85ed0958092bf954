"""A search's trials: their names, their log on disk and in MLflow, and the winner's config file.

Whatever goes wrong with a trial's settings is a result, and not an error of the search.
"""

import json
import logging
import re
import shutil
import signal
import threading
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import reduce
from pathlib import Path
from typing import Any, Literal, Self

import yaml

from regraft.config import keys
from regraft.config.search_space import Choices, Space, laid_over, nested
from regraft.errors import (
    DiskFullError,
    InputError,
    OutOfMemoryError,
    RegraftError,
    StoppedError,
    TransientError,
    explain_full_disk,
    was_killed,
)
from regraft.records import Record, StoredRecord, digest, write_atomically
from regraft.redaction import redact
from regraft.system import folders
from regraft.system.folders import home
from regraft.tracking.tracker import Tracker, read_artifact
from regraft.training.checkpoints import read_history

log = logging.getLogger(__name__)

Status = Literal["running", "ok", "stopped", "out_of_memory", "crashed", "timed_out", "invalid"]
_CAUSES_SHOWN = 3
_NO_FAULT = (None, signal.SIGTERM, signal.SIGINT, signal.SIGHUP)
_SHORT = {"micro_batch_tokens": "tokens", "activation_checkpointing": "checkpointing", "stage": "zero"}
_LONGEST_VALUE, _LONGEST_NAME = 24, 120
_SEARCH_TAG, _TRIAL_TAG, _PARENT_TAG = "regraft.search", "regraft.trial", "mlflow.parentRunId"
_RUN_STATUS = {"ok": "FINISHED", "stopped": "KILLED"}


class Trial(Record):
    name: str
    choices: Choices
    status: Status = "running"
    cause: str | None = None
    measured: list[float] = []
    """In a tune, the speed each time that it was run. In a sweep, the score at each check and at the end."""
    figures: dict[str, float] = {}
    seconds: float = 0.0

    @property
    def has_failed(self) -> bool:
        return self.status not in ("running", "ok", "stopped")

    def ended(self, status: Status, cause: str | None = None) -> Self:
        return self.model_copy(update={"status": status, "cause": cause})

    def having(self, measured: float, **figures: float) -> Self:
        return self.model_copy(update={"measured": [*self.measured, measured], "figures": self.figures | figures})


def failure_of(error: RegraftError) -> tuple[Status, str]:
    """Raises the error again if it says nothing about the trial, as with a cancellation or a server that is down."""
    is_circumstance = isinstance(error, StoppedError | DiskFullError) or explain_full_disk(error)
    if is_circumstance or (isinstance(error, TransientError) and error.ended_by in _NO_FAULT):
        raise error
    if isinstance(error, InputError):
        return "invalid", str(error)
    status: Status = "out_of_memory" if isinstance(error, OutOfMemoryError) or was_killed(error) else "crashed"
    return status, f"{error.cause}."


def best_of(trials: Sequence[Trial], merit: Callable[[Trial], float]) -> Trial | None:
    """Of equals, the first."""
    return max((trial for trial in trials if trial.status == "ok"), key=merit, default=None)


def all_failed(trials: Sequence[Trial], remedy: str) -> RegraftError:
    by_cause = {trial.cause: trial for trial in reversed(trials)}
    causes = "".join(f"\n  {trial.name}: {trial.cause}" for trial in [*by_cause.values()][::-1][:_CAUSES_SHOWN])
    kind = InputError if all(trial.status == "invalid" for trial in trials) else RegraftError
    return kind(f"Every trial failed ({len(trials)} in all).{causes}\n{remedy}")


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


class TrialLog:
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


def as_sections(choices: Choices) -> dict[str, Any]:
    return reduce(laid_over, (nested(keys.from_dotted(key), value) for key, value in choices.items()), {})


def write_layer(file: Path, sections: dict[str, Any], about: str) -> None:
    heading = f"# {about}\n# Name this file after the config: regraft run CONFIG {file.name}\n"
    write_atomically(file, heading + yaml.safe_dump(sections, sort_keys=False, allow_unicode=True))


def name_of(choices: Choices, space: Space) -> str:
    labels = _labels(sorted(space.axes, key=_place_in_the_schema))
    parts = (f"{labels[key]}={label_of(key, choices[key], space)}" for key in labels if choices[key] is not None)
    name = ",".join(parts) or "defaults"
    return name if len(name) <= _LONGEST_NAME else _marked(name[: _LONGEST_NAME - 7], name)


def label_of(key: str, value: Any, space: Space) -> str:
    """A choice that reads like another of its axis gets a mark."""
    text = _in_short(value)
    is_alike = sum(_in_short(other) == text for other in space.lists.get(key, [])) > 1
    return _marked(text, value) if is_alike else text


def _place_in_the_schema(dotted: str) -> tuple[int, str]:
    """So that a space which is written in another order has the same trials."""
    key = ("train", "zero") if dotted.endswith(".stage") else keys.from_dotted(dotted)
    return max(place for place, known in enumerate(keys.ANNOTATIONS) if key[: len(known)] == known), dotted


def _labels(axes: list[str]) -> dict[str, str]:
    short = {key: _SHORT.get(last := key.rpartition(".")[2], last).removesuffix("_size") for key in axes}
    uses = Counter(short.values())
    return {key: _plain(label if uses[label] == 1 else key) for key, label in short.items()}


def _in_short(value: Any) -> str:
    if isinstance(value, bool):
        return "on" if value else "off"
    if isinstance(value, int | float):
        return _shortest_number(value)
    if isinstance(value, dict | list):
        items = value.values() if isinstance(value, dict) else value
        return "+".join(_in_short(item) for item in items if item is not True)[:_LONGEST_VALUE] or "none"
    text = "none" if value is None else redact(str(value)).rstrip("/").rpartition("/")[2]
    return _plain(text)[:_LONGEST_VALUE] or "blank"


def _shortest_number(value: float) -> str:
    """In the fewest characters that lose nothing."""
    exact = next(text for digits in range(18) if float(text := f"{value:.{digits}e}") == float(value))
    scientific, plain = re.sub(r"e\+?(-?)0?(?=\d)", r"e\1", exact), json.dumps(value).removesuffix(".0")
    return plain if len(plain) <= 6 and "e" not in plain else min(scientific, plain, key=len)


def _plain(text: str) -> str:
    """Safe in a path, and in a query to MLflow."""
    return re.sub(r"[^\w.-]+", "_", text, flags=re.ASCII).strip("_")


def _marked(text: str, whole: Any) -> str:
    return f"{text}~{digest(whole)[:6]}"


class Recorder:
    """While MLflow is away, the trials wait here and the search goes on."""

    def __init__(self, search: Search, metrics_of: Callable[[Trial], dict[str, float]]) -> None:
        self._search, self._metrics_of = search, metrics_of
        self.tracker = Tracker(search.model, search.name, {_SEARCH_TAG: search.name})
        self._unsent: dict[str, Trial] = {}

    def reconcile(self) -> None:
        """Whichever of this disk and MLflow is behind catches up."""
        file, own = self._search.record, read_entries(self._search.record)
        stored = read_artifact(self.tracker.run_id, file.name)
        remembered = Entries.parse(stored, f"The record of {self._search.name}") if stored else Entries()
        if remembered.revision > own.revision:
            remembered.save(file)
        elif remembered.revision < own.revision:
            self._unsent = {trial.name: trial for trial in own.trials if trial not in remembered.trials}
            self.note(None)

    def note(self, trial: Trial | None) -> None:
        self._unsent |= {trial.name: trial} if trial else {}
        with _unless_away():
            for waiting in list(self._unsent.values()):
                self._send(waiting)
                del self._unsent[waiting.name]
            self.tracker.log_file(self._search.record)

    def name_best(self, best: Trial, files: list[Path]) -> None:
        self.note(None)
        with _unless_away():
            self.tracker.set_tags({"best": best.name})
            self.tracker.log_metrics(self._metrics_of(best), step=0)
            for file in files:
                self.tracker.log_file(file)

    def _send(self, trial: Trial) -> None:
        tracker = Tracker(self._search.model, trial.name, {_PARENT_TAG: self.tracker.run_id, _TRIAL_TAG: trial.name})
        tracker.log_params(trial.choices)
        tracker.log_steps(read_history(self._search.workplace(trial.name) / "steps.jsonl"))
        tracker.log_metrics(self._metrics_of(trial), step=len(trial.measured))
        tracker.set_tags({"status": trial.status, "cause": trial.cause or ""})
        if trial.status != "running":
            tracker.end(_RUN_STATUS.get(trial.status, "FAILED"))


@contextmanager
def recorded(
    search: Search, metrics_of: Callable[[Trial], dict[str, float]], again: bool = False
) -> Iterator[tuple[TrialLog, Recorder]]:
    """With `again`, a search that has come to its end starts afresh. An interrupted one always resumes."""
    with folders.locked(search.folder):
        recorder = Recorder(search, metrics_of)
        try:
            recorder.reconcile()
            trial_log = TrialLog(search, recorder.note)
            if again and trial_log.entries.concluded_under:
                trial_log.start_afresh()
            yield trial_log, recorder
        except BaseException as error:
            with suppress(RegraftError):  # If MLflow is what failed, the first error says so.
                recorder.tracker.end("FAILED" if isinstance(error, Exception) else "KILLED")
            raise
        with _unless_away():
            recorder.tracker.end("FINISHED")


@contextmanager
def _unless_away() -> Iterator[None]:
    try:
        yield
    except TransientError as error:
        log.warning("%s The search goes on, and its records are sent later.", error)
