"""Keeps a search in MLflow: one run with the ledger, and a nested run for each trial."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from regraft import folders
from regraft.errors import RegraftError, TransientError
from regraft.search.ledger import Entries, Ledger, Search, read_entries
from regraft.search.trials import Trial
from regraft.tracking.tracker import Tracker, read_artifact
from regraft.training.history import read_history

log = logging.getLogger(__name__)

_SEARCH_TAG, _TRIAL_TAG, _PARENT_TAG = "regraft.search", "regraft.trial", "mlflow.parentRunId"
_RUN_STATUS = {"ok": "FINISHED", "stopped": "KILLED"}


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
) -> Iterator[tuple[Ledger, Recorder]]:
    """With `again`, a search that has come to its end starts afresh. An interrupted one always resumes."""
    with folders.locked(search.folder):
        recorder = Recorder(search, metrics_of)
        try:
            recorder.reconcile()
            ledger = Ledger(search, recorder.note)
            if again and ledger.entries.concluded_under:
                ledger.start_afresh()
            yield ledger, recorder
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
