"""A long task's progress, as a bar in Prefect's UI."""

import logging
import threading
from contextvars import copy_context
from typing import Self
from uuid import UUID

from prefect.artifacts import create_progress_artifact, update_progress_artifact

log = logging.getLogger(__name__)

_SECONDS_BETWEEN_SENDS = 5


class ProgressBar:
    """A thread sends it, so that a slow server never holds the work up."""

    def __init__(self) -> None:
        self._latest, self._has_ended = (0.0, ""), threading.Event()
        self._sender: threading.Thread | None = None

    def show(self, percent: float, status: str) -> None:
        self._latest = percent, status
        if not self._sender:
            self._sender = threading.Thread(target=copy_context().run, args=[self._keep_current], daemon=True)
            self._sender.start()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self._has_ended.set()
        if self._sender:
            self._sender.join(_SECONDS_BETWEEN_SENDS)

    def _keep_current(self) -> None:
        artifact, is_last = self._send(None), False
        while not is_last:
            is_last = self._has_ended.wait(_SECONDS_BETWEEN_SENDS)
            artifact = self._send(artifact)

    def _send(self, artifact: UUID | None) -> UUID | None:
        percent, status = self._latest
        try:
            if artifact:
                update_progress_artifact(artifact, percent, status)
            return artifact or UUID(str(create_progress_artifact(percent, description=status)))
        except Exception as error:  # Nothing depends on it, and the next is due soon.
            log.debug("Prefect did not take the progress: %s", error)
            return artifact
