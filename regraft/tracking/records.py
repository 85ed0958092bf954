"""All that MLflow holds for one name and that may quote its data: runs' artifacts, and tags and descriptions."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from mlflow import MlflowClient
from mlflow.entities import ViewType

from regraft.tracking.artifacts import Artifacts
from regraft.tracking.store import explained, open_client
from regraft.tracking.tags import own_key
from regraft.tracking.tracker import RUN_TAG

QUOTING_TAGS = (
    "gate.reason",
    "mlflow.note.content",
    "failure",
    "regraft.night.",
    "regraft.hold",
    "regraft.accepted",
    "regraft.event.",
)
"""Each is a tag's name or its beginning."""


class StoredText(NamedTuple):
    where: str
    text: str
    replace: Callable[[str], object]


@dataclass(frozen=True)
class StoredRun:
    client: MlflowClient
    id: str
    name: str
    tags: dict[str, str]
    is_deleted: bool
    artifacts: Artifacts

    @property
    def is_a_trial(self) -> bool:
        return RUN_TAG not in self.tags

    def set_tag(self, key: str, value: str) -> None:
        """MLflow keeps a deleted run, but does not let it change."""
        if self.is_deleted:
            self.client.restore_run(self.id)
        try:
            self.client.set_tag(self.id, key, value)
        finally:
            if self.is_deleted:
                self.client.delete_run(self.id)


def stored_runs(name: str) -> list[StoredRun]:
    """The latest first, also those that were deleted."""
    client, runs, token = open_client(), list[StoredRun](), None
    with explained():
        experiment = client.get_experiment_by_name(name)
        while experiment:
            page = client.search_runs([experiment.experiment_id], run_view_type=ViewType.ALL, page_token=token)
            for run in page:
                is_deleted = run.info.lifecycle_stage != "active"
                runs.append(
                    StoredRun(
                        client,
                        run.info.run_id,
                        run.info.run_name,
                        run.data.tags,
                        is_deleted,
                        Artifacts(run.info.artifact_uri),
                    )
                )
            if not (token := page.token):
                break
    return runs


def stored_texts(name: str, runs: list[StoredRun]) -> list[StoredText]:
    client = open_client()
    with explained():
        experiment = client.get_experiment_by_name(name)
        assert experiment
        texts = quoting_tags(
            "the experiment", experiment.tags, partial(client.set_experiment_tag, experiment.experiment_id)
        )
    return texts + [text for run in runs for text in quoting_tags(f"the run {run.name}", run.tags, run.set_tag)]


def quoting_tags(owner: str, tags: dict[str, str], set_tag: Callable[[str, str], object]) -> list[StoredText]:
    return [
        StoredText(f"the tag {key} of {owner}", text, explained()(partial(set_tag, key)))
        for key, text in tags.items()
        if own_key(key).startswith(QUOTING_TAGS)
    ]
