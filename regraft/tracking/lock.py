"""A lock on a registered model that holds across machines, kept in the model's own tags.

A contender writes a tag of its own and then reads all tags. Of two that do so at once, at least one sees the other,
withdraws and tries again. No clocks are compared: a tag counts as a dead process's once a waiter has itself watched
it for the length of the lease.
"""

import logging
import os
import random
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from mlflow import MlflowClient

from regraft.errors import TransientError
from regraft.tracking.store import explained

log = logging.getLogger(__name__)

LEASE_SECONDS = 60.0

_PREFIX = "regraft.lock."
_LONGEST_PAUSE_SECONDS = 1.0


class Lease:
    def __init__(self) -> None:
        self.tag = _PREFIX + uuid.uuid4().hex
        self._started = time.monotonic()

    def require_time_left(self) -> None:
        """Called before a write. The other half of the lease is for that write to arrive."""
        if time.monotonic() - self._started > LEASE_SECONDS / 2:
            raise TransientError("MLflow answers too slowly to change the champion safely. Run the command again.")


@contextmanager
def registry_lock(client: MlflowClient, name: str) -> Iterator[Lease]:
    first_seen: dict[str, float] = {}
    while True:
        _wait_until_free(client, name, first_seen)
        lease = Lease()
        try:
            with explained():
                client.set_registered_model_tag(name, lease.tag, "held")
            if _lock_tags(client, name) == {lease.tag}:
                with _without_late_requests():
                    yield lease
                return
        finally:
            with suppress(TransientError), explained():  # A tag that stays behind expires.
                client.delete_registered_model_tag(name, lease.tag)
        _pause()


@contextmanager
def _without_late_requests() -> Iterator[None]:
    """MLflow's client waits two minutes and then tries again, by when the lock would be another's."""
    strict = {
        "MLFLOW_HTTP_REQUEST_TIMEOUT": str(max(1, int(LEASE_SECONDS / 2))),
        "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "0",
    }
    before = {name: os.environ[name] for name in strict if name in os.environ}
    os.environ.update(strict)
    try:
        yield
    finally:
        for name in strict:
            os.environ.pop(name, None)
        os.environ.update(before)


def _wait_until_free(client: MlflowClient, name: str, first_seen: dict[str, float]) -> None:
    while tags := _lock_tags(client, name):
        if not first_seen:
            log.info("Waiting for another process that is changing the champion of %s.", name)
        for tag in tags:
            if time.monotonic() - first_seen.setdefault(tag, time.monotonic()) > LEASE_SECONDS:
                log.warning("The holder of the lock on %s is gone, so the lock is taken over.", name)
                with explained():
                    client.delete_registered_model_tag(name, tag)
        _pause()


def _lock_tags(client: MlflowClient, name: str) -> set[str]:
    with explained():
        return {tag for tag in client.get_registered_model(name).tags if tag.startswith(_PREFIX)}


def _pause() -> None:
    time.sleep(random.SystemRandom().uniform(0, _LONGEST_PAUSE_SECONDS))  # Seeded workers must not pause in step.
