"""What MLflow remembers of each training, so that a later night can continue it: its kind and its examples."""

from regraft.data.row_ids import RowIds
from regraft.models.metadata import distinct
from regraft.tracking.tracker import RUN_TAG, FoundRun, Tracker, first_found, read_hashes
from regraft.training.kind import TrainingKind

_KIND, _RECORD, _EXAMPLES = "training", "regraft.training", "examples.npy"


def remember_training(tracker: Tracker, training: str, kind: TrainingKind, examples: RowIds) -> None:
    """`training` is the request's digest of that name. Several can lead to one run."""
    tracker.log_hashes(_EXAMPLES, distinct(examples))
    record = kind.model_dump_json()
    tracker.set_tags({_KIND: kind.name, _RECORD: record, f"{_RECORD}.{training}": record})


def kind_for_request(name: str, training: str) -> TrainingKind | None:
    return _parsed(first_found(name, f"{_RECORD}.{training}", "LIKE '%'"), f"{_RECORD}.{training}")


def kind_of_run(name: str, run: str) -> TrainingKind | None:
    return _parsed(first_found(name, RUN_TAG, f"= '{run}'"), _RECORD)


def latest_full_training(name: str) -> TrainingKind | None:
    return _parsed(first_found(name, _KIND, "= 'full' AND attributes.status = 'FINISHED'"), _RECORD)


def examples_of(mlflow_run_id: str | None) -> RowIds | None:
    return read_hashes(mlflow_run_id, _EXAMPLES) if mlflow_run_id else None


def _parsed(run: FoundRun | None, tag: str) -> TrainingKind | None:
    if not run or tag not in run.tags:
        return None
    return TrainingKind.parse(run.tags[tag], f"The MLflow run {run.id}")
