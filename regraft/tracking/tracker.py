"""One MLflow run for a regraft run, however often that is killed, resumed or repeated."""

import json
import logging
import tempfile
import time
from collections.abc import Iterable, Mapping
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from mlflow.entities import Metric, Param, RunTag
from mlflow.store.artifact.artifact_repository_registry import get_artifact_repository

from regraft import folders
from regraft.errors import TransientError, first_line
from regraft.records import Record
from regraft.tracking.store import explained, open_client, open_experiment, tracking_uri
from regraft.training.history import Step

log = logging.getLogger(__name__)

RUN_TAG, _OUTCOME, _REASON = "regraft.run", "gate.outcome", "gate.reason"
_DESCRIPTION = "mlflow.note.content"  # The UI cuts a tag short, but shows this whole.
_LONGEST_VALUE = 5000  # MLflow's limit for a tag; a param may be a little longer
_SECONDS_BETWEEN_SENDS = 5


class Tracker:
    def __init__(self, experiment: str, run_name: str, identity: Mapping[str, str] | None = None) -> None:
        """Finds the run by its tags, not through a local file, since MLflow outlives any disk."""
        self._client, experiment_id = open_experiment(experiment)
        tags = dict(identity or {RUN_TAG: run_name})
        condition = " AND ".join(f"tags.`{key}` = '{value}'" for key, value in tags.items())
        with explained():
            found = self._client.search_runs([experiment_id], condition, max_results=1)
            run = found[0] if found else self._client.create_run(experiment_id, tags=tags, run_name=run_name)
            self.run_id: str = run.info.run_id
            self._client.update_run(self.run_id, status="RUNNING")
            self._steps_sent = {metric.step for metric in self._client.get_metric_history(self.run_id, "train/loss")}
        self._unsent: dict[int, Step] = {}
        self._next_send = 0.0

    def log_params(self, params: Mapping[str, Any]) -> None:
        """MLflow's params cannot change, so a later value of one goes into the tag `latest.<key>`."""
        with explained():
            known = self._client.get_run(self.run_id).data
            values = {key: _as_text(value) for key, value in params.items()}
            new = [Param(key, value) for key, value in values.items() if key not in known.params]
            changed = [
                RunTag(f"latest.{key}", value)
                for key, value in values.items()
                if key in known.params and value != known.tags.get(f"latest.{key}", known.params[key])
            ]
            self._client.log_batch(self.run_id, params=new, tags=changed)

    def log_step(self, step: Step) -> None:
        """Sends in batches. While MLflow is away the steps wait here, and training goes on."""
        self._unsent[step.step] = step
        if time.monotonic() >= self._next_send:
            try:
                self.log_steps([])
            except TransientError as error:
                log.warning("%s Training goes on, and its records are sent later.", error)
            self._next_send = time.monotonic() + _SECONDS_BETWEEN_SENDS

    def log_steps(self, steps: Iterable[Step]) -> None:
        """Sends these and any that are waiting, except those that MLflow has from before a resume."""
        self._unsent |= {step.step: step for step in steps}
        fresh = [step for number, step in sorted(self._unsent.items()) if number not in self._steps_sent]
        with explained():
            self._client.log_batch(self.run_id, [metric for step in fresh for metric in _step_metrics(step)])
        self._steps_sent |= self._unsent.keys()
        self._unsent.clear()

    def log_metrics(self, metrics: Mapping[str, float], step: int) -> None:
        with explained():
            known = self._client.get_run(self.run_id).data.metrics
            changed = [Metric(key, value, _now(), step) for key, value in metrics.items() if known.get(key) != value]
            self._client.log_batch(self.run_id, changed)

    def log_file(self, path: Path) -> None:
        with explained():
            self._client.log_artifact(self.run_id, str(path))

    def log_folder(self, folder: Path) -> None:
        """Uploads a published folder in place of an earlier one, unless MLflow has this content already."""
        tag, content = f"regraft.{folder.name}", folders.content_digest(folder)
        with explained():
            run = self._client.get_run(self.run_id)
            if run.data.tags.get(tag) == content:
                return
            if tag in run.data.tags:
                self._client.set_tag(self.run_id, tag, "incomplete")
                _delete_artifacts(run.info.artifact_uri, folder.name)
            self._client.log_artifacts(self.run_id, str(folder), folder.name)
            self._client.set_tag(self.run_id, tag, content)

    def log_decision(self, outcome: str, reason: str, replace: bool) -> None:
        with explained():
            known = self._client.get_run(self.run_id).data.tags
        if replace or _OUTCOME not in known:
            has_own_note = known.get(_DESCRIPTION) not in (None, known.get(_REASON))
            shown = {} if has_own_note else {_DESCRIPTION: _as_text(reason)}
            self.set_tags({_OUTCOME: outcome, _REASON: _as_text(reason), **shown})

    def set_tags(self, tags: Mapping[str, str]) -> None:
        with explained():
            self._client.log_batch(self.run_id, tags=[RunTag(key, value) for key, value in tags.items()])

    def tag(self, key: str) -> str | None:
        with explained():
            found: str | None = self._client.get_run(self.run_id).data.tags.get(key)
        return found

    def end(self, status: str) -> None:
        with explained():
            self._client.set_terminated(self.run_id, status)


def read_artifact(run_id: str, name: str) -> bytes | None:
    client = open_client()
    with tempfile.TemporaryDirectory(prefix="regraft-") as scratch, explained():
        if name not in {found.path for found in client.list_artifacts(run_id)}:
            return None
        return Path(client.download_artifacts(run_id, name, scratch)).read_bytes()


class PastRun(Record):
    run: str
    time: datetime
    status: str
    outcome: str | None
    reason: str | None


def latest_runs(experiment: str, count: int) -> list[PastRun]:
    client = open_client()
    with explained():
        found = client.get_experiment_by_name(experiment)
        no_trials = f"tags.`{RUN_TAG}` LIKE '%'"
        runs = client.search_runs([found.experiment_id], no_trials, max_results=count) if found else []
    return [
        PastRun(
            run=run.info.run_name,
            time=datetime.fromtimestamp(run.info.start_time // 1000, UTC),
            status=run.info.status.lower(),
            outcome=run.data.tags.get(_OUTCOME),
            reason=run.data.tags.get(_REASON),
        )
        for run in runs
    ]


def _delete_artifacts(artifact_uri: str, path: str) -> None:
    try:
        get_artifact_repository(artifact_uri, tracking_uri=tracking_uri()).delete_artifacts(path)
    except Exception as error:  # Workers often may not delete, and each store has its own way to say so.
        log.warning("MLflow's earlier %s/ cannot be deleted, so files of it may remain: %s.", path, first_line(error))


def flatten(sections: Mapping[str, Any]) -> dict[str, Any]:
    """`section.key` names. Deeper keys belong to the user and may hold characters that MLflow refuses."""
    flat: dict[str, Any] = {}
    for name, section in sections.items():
        flat |= (
            {f"{name}.{key}": value for key, value in section.items()} if isinstance(section, dict) else {name: section}
        )
    return flat


def _step_metrics(step: Step) -> list[Metric]:
    values = {
        "loss": step.loss,
        "lr": step.lr,
        "grad_norm": step.grad_norm,
        "tokens_per_second": step.tokens / step.seconds,
        "peak_memory_gib": step.peak_memory / 2**30,
    }
    return [Metric(f"train/{name}", value, _now(), step.step) for name, value in values.items()]


def _as_text(value: Any) -> str:
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    return text if len(text) <= _LONGEST_VALUE else text[: _LONGEST_VALUE - 1] + "…"


def _now() -> int:
    return int(time.time() * 1000)
