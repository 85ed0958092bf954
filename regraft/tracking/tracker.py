"""One MLflow run for a regraft run, however often that is killed, resumed or repeated.

Its tags hold what the run was asked for, so that a worker with an empty disk knows as much as any other.
"""

import io
import json
import logging
import tempfile
import time
from collections.abc import Iterable, Mapping
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import numpy as np
from mlflow.entities import Metric, Param, Run, RunTag
from mlflow.store.artifact.artifact_repository_registry import get_artifact_repository

from regraft.data.row_ids import RowIds
from regraft.errors import TransientError, first_line
from regraft.lora.parents import Resolved
from regraft.models.base import Pin
from regraft.records import Record, StoredRecord, digest
from regraft.system import folders
from regraft.system.folders import home
from regraft.tracking import is_blank
from regraft.tracking.store import explained, open_client, open_experiment, tracking_uri
from regraft.training.checkpoints import Step

log = logging.getLogger(__name__)

RUN_TAG, _OUTCOME, _REASON = "regraft.run", "gate.outcome", "gate.reason"
_DESCRIPTION = "mlflow.note.content"  # The UI cuts a tag short, but shows this whole.
_LONGEST_VALUE = 5000  # MLflow's limit for a tag; a param may be a little longer
_SECONDS_BETWEEN_SENDS = 5
_REQUEST, _RESUME_POINT, _FLOW_RUN = "regraft.request", "regraft.beginning", "regraft.flow_run"
_ANSWERED_AT, _ATTEMPT, _PARENTS = "regraft.answered_at", "regraft.attempt", "regraft.parents"
_LAST_EVENT, _TRUSTED_AT, _FAILURE = "regraft.last_event", "regraft.trusted_at", "failure"
_SEARCHABLE = ("key", "read_key", "settings", "train_source")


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

    def log_hashes(self, name: str, hashes: RowIds) -> None:
        with tempfile.TemporaryDirectory(prefix="regraft-") as scratch:
            np.save(Path(scratch, name), hashes)
            self.log_file(Path(scratch, name))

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

    def fail(self, cause: str) -> None:
        self.set_tags({_FAILURE: _as_text(cause)})
        self.end("FAILED")

    def end(self, status: str) -> None:
        with explained():
            self._client.set_terminated(self.run_id, status)


def read_artifact(run_id: str, name: str) -> bytes | None:
    client = open_client()
    with tempfile.TemporaryDirectory(prefix="regraft-") as scratch, explained():
        if name not in {found.path for found in client.list_artifacts(run_id, name.rpartition("/")[0] or None)}:
            return None
        return Path(client.download_artifacts(run_id, name, scratch)).read_bytes()


def read_hashes(run_id: str, name: str) -> RowIds | None:
    stored = read_artifact(run_id, name)
    return np.load(io.BytesIO(stored)) if stored else None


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
            reason=run.data.tags.get(_FAILURE if run.info.status == "FAILED" else _REASON),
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
        **(step.metrics or {}),
    }
    return [Metric(f"train/{name}", value, _now(), step.step) for name, value in values.items()]


def _as_text(value: Any) -> str:
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    return text if len(text) <= _LONGEST_VALUE else text[: _LONGEST_VALUE - 1] + "…"


def _now() -> int:
    return int(time.time() * 1000)


class Request(StoredRecord):
    """What a flow run was asked for, as digests."""

    settings: str
    rows: str
    sources: dict[str, str]
    """Where rows come from, by the config key that names them."""
    row_counts: dict[str, dict[int, int]]
    """Distinct rows, by the same keys and then by the source's place in its list."""
    training: str = ""
    """Of only the rows and settings that the weights depend on."""
    recipe: str = ""
    """As `training`, but without the rows."""
    read_rows: str = ""
    """As `rows`, but of only the columns that something reads."""
    tokenization: int = 1
    """The latest that is known to give the run's tokens. It is no part of any key."""

    @property
    def train_source(self) -> str:
        return self.sources["data.train"]

    @property
    def key(self) -> str:
        return digest(self.settings, self.rows)

    @property
    def read_key(self) -> str:
        return digest(self.settings, self.read_rows or self.rows)


class ResumePoint(StoredRecord):
    """What a flow run began with, and goes on with if it is submitted again."""

    request: Request
    base: Pin
    run: str
    data: str
    """The name of the prepared data's folder."""

    @property
    def data_folder(self) -> Path:
        return home("cache", "data") / Path(self.data).name


class _Parents(StoredRecord):
    resolved: Resolved


class DecidedRun(Record):
    """A run that reached its decision."""

    run: str
    mlflow_run_id: str
    request: Request
    is_finished: bool
    """False if it has been opened again since, so that its artifacts may be another request's."""

    def read_artifact(self, name: str) -> bytes | None:
        return read_artifact(self.mlflow_run_id, name)

    def confirm_tokenization(self, tokenization: int) -> None:
        request = self.request.model_copy(update={"tokenization": tokenization})
        with explained():
            open_client().set_tag(self.mlflow_run_id, _REQUEST, request.model_dump_json())


def remember_resume_point(tracker: Tracker, flow_run_id: str, attempt: int, resume_point: ResumePoint) -> None:
    tracker.set_tags({_FLOW_RUN: flow_run_id, _ATTEMPT: f"{attempt:06}", _RESUME_POINT: resume_point.model_dump_json()})


def remember_parents(tracker: Tracker, training: str, resolved: Resolved) -> None:
    if resolved:
        record = _Parents(resolved=resolved).model_dump_json()
        tracker.set_tags({f"{_PARENTS}.{training}": record})


def remembered_parents(experiment: str, training: str) -> Resolved:
    tag = f"{_PARENTS}.{training}"
    run = first_found(experiment, f"tags.`{tag}` LIKE '%'", "attributes.start_time DESC")
    return _Parents.parse(run.data.tags[tag], f"The MLflow run {run.info.run_id}").resolved if run else {}


def remember_decision(tracker: Tracker, request: Request, last_event: int, is_held: bool = False) -> None:
    """`last_event` is the number of the registry's latest."""
    now = datetime.now(UTC).isoformat(timespec="microseconds")
    searchable = {f"{_REQUEST}.{field}": getattr(request, field) for field in _SEARCHABLE}
    if is_held:  # Mended data must not count as shrunk beside it.
        searchable[f"{_REQUEST}.train_source"] = "held"
    times = {_ANSWERED_AT: now, _TRUSTED_AT: "held" if is_held else now}
    tracker.set_tags({_REQUEST: request.model_dump_json(), _LAST_EVENT: str(last_event), **times, **searchable})


class TrustedRun(Record):
    """One that was decided and not held."""

    mlflow_run_id: str
    time: datetime
    last_event: int


def latest_trusted_run(experiment: str) -> TrustedRun | None:
    if not (run := first_found(experiment, f"tags.`{_TRUSTED_AT}` != 'held'", f"tags.`{_TRUSTED_AT}` DESC")):
        return None
    return TrustedRun(
        mlflow_run_id=run.info.run_id, time=run.data.tags[_TRUSTED_AT], last_event=run.data.tags[_LAST_EVENT]
    )


def has_told_of(tracker: Tracker, event: int) -> bool:
    """Whether the run has come to its end since this event in the registry."""
    known = tracker.tag(_LAST_EVENT)
    return int(known) >= event if known else tracker.tag(_REQUEST) is not None


def unfinished_resume_point(experiment: str, flow_run_id: str) -> ResumePoint | None:
    run = _latest(experiment, _FLOW_RUN, flow_run_id, by=_ATTEMPT)
    if not run or run.info.status == "FINISHED":
        return None
    return ResumePoint.parse(run.data.tags[_RESUME_POINT], f"The MLflow run {run.info.run_id}")


def latest_decided_run(experiment: str, request: Request, alike_in: str) -> DecidedRun | None:
    """The run that was decided last among those whose request is the same in `alike_in`, one of `_SEARCHABLE`."""
    if not (run := _latest(experiment, f"{_REQUEST}.{alike_in}", getattr(request, alike_in), by=_ANSWERED_AT)):
        return None
    return DecidedRun(
        run=run.data.tags[RUN_TAG],
        mlflow_run_id=run.info.run_id,
        request=Request.parse(run.data.tags[_REQUEST], f"The MLflow run {run.info.run_id}"),
        is_finished=run.info.status == "FINISHED",
    )


def _latest(experiment: str, tag: str, value: str, by: str) -> Run | None:
    return first_found(experiment, f"tags.`{tag}` = '{value}'", f"tags.`{by}` DESC")


def first_found(experiment: str, condition: str, order: str) -> Run | None:
    if is_blank():
        return None
    client = open_client()
    with explained():
        if not (found := client.get_experiment_by_name(experiment)):
            return None
        return next(iter(client.search_runs([found.experiment_id], condition, max_results=1, order_by=[order])), None)
