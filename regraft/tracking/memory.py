"""What MLflow remembers of each run's request, so that a worker with an empty disk knows as much as any other."""

from datetime import UTC, datetime
from pathlib import Path

from mlflow.entities import Run

from regraft.home import home
from regraft.models.base import Pin
from regraft.models.parents import Resolved
from regraft.records import Record, StoredRecord, digest
from regraft.tracking.store import explained, is_blank, open_client
from regraft.tracking.tracker import RUN_TAG, Tracker, read_artifact

_REQUEST, _BEGINNING, _FLOW_RUN = "regraft.request", "regraft.beginning", "regraft.flow_run"
_ANSWERED_AT, _ATTEMPT, _PARENTS = "regraft.answered_at", "regraft.attempt", "regraft.parents"
_LAST_EVENT = "regraft.last_event"
_SEARCHABLE = ("key", "settings", "train_source")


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

    @property
    def data_folder(self) -> Path:
        return home("cache", "data") / Path(self.data).name


class _Parents(StoredRecord):
    resolved: Resolved


class Answered(Record):
    """A run that reached its decision."""

    run: str
    mlflow_run_id: str
    request: Request
    is_finished: bool
    """False if it has been opened again since, so that its artifacts may be another request's."""

    def read_artifact(self, name: str) -> bytes | None:
        return read_artifact(self.mlflow_run_id, name)


def remember_beginning(tracker: Tracker, flow_run_id: str, attempt: int, beginning: Beginning) -> None:
    tracker.set_tags({_FLOW_RUN: flow_run_id, _ATTEMPT: f"{attempt:06}", _BEGINNING: beginning.model_dump_json()})


def remember_parents(tracker: Tracker, training: str, resolved: Resolved) -> None:
    if resolved:
        record = _Parents(resolved=resolved).model_dump_json()
        tracker.set_tags({f"{_PARENTS}.{training}": record})


def remembered_parents(experiment: str, training: str) -> Resolved:
    tag = f"{_PARENTS}.{training}"
    run = _first_found(experiment, f"tags.`{tag}` LIKE '%'", "attributes.start_time DESC")
    return _Parents.parse(run.data.tags[tag], f"The MLflow run {run.info.run_id}").resolved if run else {}


def remember_answer(tracker: Tracker, request: Request, last_event: int) -> None:
    """`last_event` is the number of the registry's latest."""
    now = datetime.now(UTC).isoformat(timespec="microseconds")
    searchable = {f"{_REQUEST}.{field}": getattr(request, field) for field in _SEARCHABLE}
    tracker.set_tags(
        {_REQUEST: request.model_dump_json(), _ANSWERED_AT: now, _LAST_EVENT: str(last_event), **searchable}
    )


def has_told_of(tracker: Tracker, event: int) -> bool:
    """Whether the run has come to its end since this event in the registry."""
    known = tracker.tag(_LAST_EVENT)
    return int(known) >= event if known else tracker.tag(_REQUEST) is not None


def unfinished_beginning(experiment: str, flow_run_id: str) -> Beginning | None:
    run = _latest(experiment, _FLOW_RUN, flow_run_id, by=_ATTEMPT)
    if not run or run.info.status == "FINISHED":
        return None
    return Beginning.parse(run.data.tags[_BEGINNING], f"The MLflow run {run.info.run_id}")


def latest_answer(experiment: str, request: Request, alike_in: str) -> Answered | None:
    """The run that was decided last among those whose request has the same `key`, `settings` or `train_source`."""
    if not (run := _latest(experiment, f"{_REQUEST}.{alike_in}", getattr(request, alike_in), by=_ANSWERED_AT)):
        return None
    return Answered(
        run=run.data.tags[RUN_TAG],
        mlflow_run_id=run.info.run_id,
        request=Request.parse(run.data.tags[_REQUEST], f"The MLflow run {run.info.run_id}"),
        is_finished=run.info.status == "FINISHED",
    )


def _latest(experiment: str, tag: str, value: str, by: str) -> Run | None:
    return _first_found(experiment, f"tags.`{tag}` = '{value}'", f"tags.`{by}` DESC")


def _first_found(experiment: str, condition: str, order: str) -> Run | None:
    if is_blank():
        return None
    client = open_client()
    with explained():
        if not (found := client.get_experiment_by_name(experiment)):
            return None
        return next(iter(client.search_runs([found.experiment_id], condition, max_results=1, order_by=[order])), None)
