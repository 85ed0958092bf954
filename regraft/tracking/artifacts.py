"""The files that MLflow keeps for a run or for a logged model."""

import tempfile
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import Self

from mlflow.store.artifact.artifact_repo import ArtifactRepository
from mlflow.store.artifact.artifact_repository_registry import get_artifact_repository

from regraft.tracking.store import explained, open_client, tracking_uri


class Artifacts:
    def __init__(self, location: str) -> None:
        self.location = location

    @classmethod
    def of_run(cls, run_id: str) -> Self:
        with explained():
            return cls(open_client().get_run(run_id).info.artifact_uri)

    @property
    def repository(self) -> ArtifactRepository:
        return get_artifact_repository(self.location, tracking_uri=tracking_uri())

    def files(self, folder: str | None = None) -> Iterator[str]:
        with explained():
            found = self.repository.list_artifacts(folder)
        for one in found:
            yield from self.files(one.path) if one.is_dir else [one.path]

    def read(self, name: str) -> bytes:
        with tempfile.TemporaryDirectory(prefix="regraft-") as scratch, explained():
            return Path(self.repository.download_artifacts(name, scratch)).read_bytes()

    def read_if_there(self, name: str) -> bytes | None:
        with explained():
            beside = self.repository.list_artifacts(name.rpartition("/")[0] or None)
        return self.read(name) if name in {found.path for found in beside} else None

    def write(self, name: str, content: bytes) -> None:
        folder, own = name.rpartition("/")[0], PurePosixPath(name).name
        with tempfile.TemporaryDirectory(prefix="regraft-") as scratch, explained():
            Path(scratch, own).write_bytes(content)
            self.repository.log_artifact(str(Path(scratch, own)), folder or None)
