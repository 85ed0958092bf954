"""What each run was asked for and began with. It is in its tags, so a worker with an empty disk knows it too."""

from datetime import UTC, datetime
from pathlib import Path

from regraft.lora.parents import Resolved
from regraft.models.base import Pin
from regraft.records import Record, StoredRecord, digest
from regraft.system.folders import home
from regraft.tracking.store import explained, open_client
from regraft.tracking.tags import stored_key
from regraft.tracking.tracker import RUN_TAG, Tracker, first_found, read_artifact

_REQUEST, _RESUME_POINT, _FLOW_RUN = "regraft.request", "regraft.beginning", "regraft.flow_run"
_ANSWERED_AT, _ATTEMPT, _PARENTS = "regraft.answered_at", "regraft.attempt", "regraft.parents"
_LAST_EVENT, _TRUSTED_AT = "regraft.last_event", "regraft.trusted_at"
_SEARCHABLE = ("key", "read_key", "settings", "train_source")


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
            open_client().set_tag(self.mlflow_run_id, stored_key(_REQUEST), request.model_dump_json())


def remember_resume_point(tracker: Tracker, flow_run_id: str, attempt: int, resume_point: ResumePoint) -> None:
    tracker.set_tags({_FLOW_RUN: flow_run_id, _ATTEMPT: f"{attempt:06}", _RESUME_POINT: resume_point.model_dump_json()})


def remember_parents(tracker: Tracker, training: str, resolved: Resolved) -> None:
    if resolved:
        record = _Parents(resolved=resolved).model_dump_json()
        tracker.set_tags({f"{_PARENTS}.{training}": record})


def remembered_parents(experiment: str, training: str) -> Resolved:
    tag = f"{_PARENTS}.{training}"
    run = first_found(experiment, tag, "LIKE '%'")
    return _Parents.parse(run.tags[tag], f"The MLflow run {run.id}").resolved if run else {}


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
    if not (run := first_found(experiment, _TRUSTED_AT, "!= 'held'", by=_TRUSTED_AT)):
        return None
    return TrustedRun(mlflow_run_id=run.id, time=run.tags[_TRUSTED_AT], last_event=run.tags[_LAST_EVENT])


def has_told_of(tracker: Tracker, event: int) -> bool:
    """Whether the run has come to its end since this event in the registry."""
    known = tracker.tag(_LAST_EVENT)
    return int(known) >= event if known else tracker.tag(_REQUEST) is not None


def unfinished_resume_point(experiment: str, flow_run_id: str) -> ResumePoint | None:
    run = first_found(experiment, _FLOW_RUN, f"= '{flow_run_id}'", by=_ATTEMPT)
    if not run or run.is_finished:
        return None
    return ResumePoint.parse(run.tags[_RESUME_POINT], f"The MLflow run {run.id}")


def latest_decided_run(experiment: str, request: Request, alike_in: str) -> DecidedRun | None:
    """The run that was decided last among those whose request is the same in `alike_in`, one of `_SEARCHABLE`."""
    condition = f"= '{getattr(request, alike_in)}'"
    if not (run := first_found(experiment, f"{_REQUEST}.{alike_in}", condition, by=_ANSWERED_AT)):
        return None
    return DecidedRun(
        run=run.tags[RUN_TAG],
        mlflow_run_id=run.id,
        request=Request.parse(run.tags[_REQUEST], f"The MLflow run {run.id}"),
        is_finished=run.is_finished,
    )
