"""What MLflow remembers of each run's request, so that a worker with an empty disk knows as much as any other."""

import tempfile
from pathlib import Path

from mlflow.entities import Run

from regraft.models.base import Pin
from regraft.records import Record, StoredRecord, digest
from regraft.tracking.store import explained, is_blank, open_client
from regraft.tracking.tracker import RUN_TAG, Tracker

_REQUEST, _BEGINNING, _FLOW_RUN = "regraft.request", "regraft.beginning", "regraft.flow_run"
_SEARCHABLE = ("key", "settings", "train_source")


class Request(StoredRecord):
    """What a flow run was asked for, as digests."""

    settings: str
    rows: str
    sources: dict[str, str]
    """Where rows come from, by the config key that names them."""
    row_counts: dict[str, int]
    """Distinct rows, by the same keys."""

    @property
    def train_source(self) -> str:
        return self.sources["data.train"]

    @property
    def key(self) -> str:
        return digest(self.settings, self.rows)


class Beginning(StoredRecord):
    """What a flow run began with, and goes on with if it is submitted again."""

    request: Request
    base: Pin
    run: str
    data: str
    """The name of the prepared data's folder."""


class Answered(Record):
    """A run that reached its decision."""

    run: str
    mlflow_run_id: str
    request: Request

    def read_artifact(self, name: str) -> bytes | None:
        client = open_client()
        with tempfile.TemporaryDirectory(prefix="regraft-") as scratch, explained():
            if name not in {found.path for found in client.list_artifacts(self.mlflow_run_id)}:
                return None
            return Path(client.download_artifacts(self.mlflow_run_id, name, scratch)).read_bytes()


def remember_beginning(tracker: Tracker, flow_run_id: str, beginning: Beginning) -> None:
    tracker.set_tags({_FLOW_RUN: flow_run_id, _BEGINNING: beginning.model_dump_json()})


def remember_answer(tracker: Tracker, request: Request) -> None:
    searchable = {f"{_REQUEST}.{field}": getattr(request, field) for field in _SEARCHABLE}
    tracker.set_tags({_REQUEST: request.model_dump_json(), **searchable})


def has_answered(tracker: Tracker) -> bool:
    return tracker.tag(_REQUEST) is not None


def unfinished_beginning(experiment: str, flow_run_id: str) -> Beginning | None:
    run = _latest(experiment, f"tags.`{_FLOW_RUN}` = '{flow_run_id}' and attributes.status != 'FINISHED'")
    return Beginning.parse(run.data.tags[_BEGINNING], f"The MLflow run {run.info.run_id}") if run else None


def latest_answer(experiment: str, request: Request, alike_in: str) -> Answered | None:
    """The run that finished last among those whose request has the same `key`, `settings` or `train_source`."""
    wanted = f"tags.`{_REQUEST}.{alike_in}` = '{getattr(request, alike_in)}' and attributes.status = 'FINISHED'"
    if not (run := _latest(experiment, wanted)):
        return None
    found = Request.parse(run.data.tags[_REQUEST], f"The MLflow run {run.info.run_id}")
    return Answered(run=run.data.tags[RUN_TAG], mlflow_run_id=run.info.run_id, request=found)


def _latest(experiment: str, condition: str) -> Run | None:
    if is_blank():
        return None
    client = open_client()
    with explained():
        found = client.get_experiment_by_name(experiment)
        ids, order = [found.experiment_id] if found else [], ["attributes.end_time DESC"]
        return next(iter(client.search_runs(ids, condition, max_results=1, order_by=order)), None) if ids else None
