"""One MLflow run for a regraft run, however often that is killed, resumed or repeated."""

import io
import json
import logging
import re
import tempfile
import time
from collections.abc import Iterable, Mapping
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from mlflow.entities import Dataset, DatasetInput, InputTag, Metric, Param, Run, RunTag
from mlflow.utils.time import get_current_time_millis

from regraft.data.row_ids import RowIds
from regraft.errors import TransientError, first_line
from regraft.records import Record, digest
from regraft.system import folders
from regraft.tracking import is_blank
from regraft.tracking.artifacts import Artifacts
from regraft.tracking.store import explained, open_client, open_experiment
from regraft.tracking.tags import own_tags, stored_key
from regraft.training.checkpoints import Step

log = logging.getLogger(__name__)

RUN_TAG, _OUTCOME, _REASON = "regraft.run", "gate.outcome", "gate.reason"
_DESCRIPTION = "mlflow.note.content"  # The UI cuts a tag short, but shows this whole.
_LONGEST_VALUE = 5000  # MLflow's limit for a tag; a param may be a little longer
_SECONDS_BETWEEN_SENDS = 5
_FAILURE, _DESCRIBED, _TABLES = "failure", "regraft.description", "mlflow.loggedArtifacts"
_OUR_NAME = re.compile(r"([\w ]+ · )?\d{4}-\d\d-\d\d \d\d:\d\d")


class Table(NamedTuple):
    columns: list[str]
    data: list[list[object]]


class DatasetRecord(NamedTuple):
    name: str
    digest: str
    context: str
    source_type: str
    source: dict[str, str]
    profile: dict[str, int]

    def as_an_input(self) -> DatasetInput:
        dataset = Dataset(
            self.name, self.digest, self.source_type, json.dumps(self.source), None, json.dumps(self.profile)
        )
        return DatasetInput(dataset, [InputTag("mlflow.data.context", self.context)])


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
            self._hide_state(run.data.tags)
            self._steps_sent = {metric.step for metric in self._client.get_metric_history(self.run_id, "train/loss")}
        self._unsent: dict[int, Step] = {}
        self._next_send = 0.0

    def _hide_state(self, tags: Mapping[str, str]) -> None:
        """Of a run that 0.1.0 began. A search must not find an outdated value under the old name."""
        if shown := [key for key in tags if stored_key(key) != key]:
            self.set_tags({key: own_tags(tags)[key] for key in shown})
        for key in shown:
            self._client.delete_tag(self.run_id, key)

    def name_after(self, outcome: str | None) -> None:
        """As in "promoted v2 · 2027-01-03 02:00". A name that a person has given stays."""
        with explained():
            run = self._client.get_run(self.run_id)
            if run.info.run_name == run.data.tags.get(RUN_TAG) or _OUR_NAME.fullmatch(run.info.run_name):
                began = f"{datetime.fromtimestamp(run.info.start_time // 1000, UTC):%Y-%m-%d %H:%M}"
                self._client.update_run(self.run_id, name=f"{outcome} · {began}" if outcome else began)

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
            changed = [
                Metric(key, value, get_current_time_millis(), step)
                for key, value in metrics.items()
                if known.get(key) != value
            ]
            self._client.log_batch(self.run_id, changed)

    def log_datasets(self, datasets: Iterable[DatasetRecord]) -> None:
        with explained():
            self._client.log_inputs(self.run_id, [one.as_an_input() for one in datasets])

    def log_tables(self, tables: Mapping[str, Table]) -> None:
        """By file name. The tag makes the UI offer them for comparing runs."""
        artifacts = Artifacts.of_run(self.run_id)
        for name, table in tables.items():
            artifacts.write(name, json.dumps(table._asdict(), ensure_ascii=False).encode(errors="replace"))
        known = json.loads(self.tag(_TABLES) or "[]")
        new = [one for name in tables if (one := {"path": name, "type": "table"}) not in known]
        self.set_tags({_TABLES: json.dumps(known + new)})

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
            if (known := own_tags(run.data.tags).get(tag)) == content:
                return
            if known:
                self.set_tags({tag: "incomplete"})
                _delete_artifacts(run.info.artifact_uri, folder.name)
            self._client.log_artifacts(self.run_id, str(folder), folder.name)
            self.set_tags({tag: content})

    def log_decision(self, outcome: str, version: int | None, reason: str, description: str) -> None:
        """A run that is only repeated keeps its first. So does a description that a person has written."""
        with explained():
            known = own_tags(self._client.get_run(self.run_id).data.tags)
            if _FAILURE in known:
                self._client.delete_tag(self.run_id, _FAILURE)
        if outcome != "unchanged" or _OUTCOME not in known:
            note, description = known.get(_DESCRIPTION), _as_text(description)
            is_ours = note in (None, known.get(_REASON)) or digest(note) == known.get(_DESCRIBED)
            shown = {_DESCRIPTION: description, _DESCRIBED: digest(description)} if is_ours else {}
            self.set_tags({_OUTCOME: outcome, _REASON: _as_text(reason), **shown})
        else:
            outcome = known[_OUTCOME]
        self.name_after(f"{outcome} v{version}" if version else outcome)

    def set_tags(self, tags: Mapping[str, str]) -> None:
        with explained():
            self._client.log_batch(self.run_id, tags=[RunTag(stored_key(key), value) for key, value in tags.items()])

    def tag(self, key: str) -> str | None:
        with explained():
            return own_tags(self._client.get_run(self.run_id).data.tags).get(key)

    def fail(self, cause: str) -> None:
        self.set_tags({_FAILURE: _as_text(cause)})
        self.name_after("failed")
        self.end("FAILED")

    def end(self, status: str) -> None:
        with explained():
            self._client.set_terminated(self.run_id, status)


def read_artifact(run_id: str, name: str) -> bytes | None:
    return Artifacts.of_run(run_id).read_if_there(name)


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
            run=run.data.tags[RUN_TAG],
            time=datetime.fromtimestamp(run.info.start_time // 1000, UTC),
            status=run.info.status.lower(),
            outcome=run.data.tags.get(_OUTCOME),
            reason=run.data.tags.get(_FAILURE if run.info.status == "FAILED" else _REASON),
        )
        for run in runs
    ]


def _delete_artifacts(artifact_uri: str, path: str) -> None:
    try:
        Artifacts(artifact_uri).repository.delete_artifacts(path)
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
    return [Metric(f"train/{name}", value, get_current_time_millis(), step.step) for name, value in values.items()]


def _as_text(value: Any) -> str:
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    return text if len(text) <= _LONGEST_VALUE else text[: _LONGEST_VALUE - 1] + "…"


class FoundRun(NamedTuple):
    id: str
    tags: dict[str, str]
    is_finished: bool


def first_found(experiment: str, tag: str, condition: str, by: str | None = None) -> FoundRun | None:
    """The run whose `tag` meets the condition, with the highest value of the tag `by`, or else the latest start."""
    if is_blank():
        return None
    client, runs = open_client(), list[Run]()
    with explained():
        if not (found := client.get_experiment_by_name(experiment)):
            return None
        for key, order in {stored_key(tag): by and stored_key(by), tag: by}.items():
            order_by = [f"tags.`{order}` DESC" if order else "attributes.start_time DESC"]
            runs += client.search_runs(
                [found.experiment_id], f"tags.`{key}` {condition}", max_results=1, order_by=order_by
            )
    run = max(runs, key=lambda one: own_tags(one.data.tags).get(by, "") if by else one.info.start_time, default=None)
    return FoundRun(run.info.run_id, own_tags(run.data.tags), run.info.status == "FINISHED") if run else None
