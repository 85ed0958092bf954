"""The Prefect server that a command uses: the user's own, or one that lives as long as the command."""

import errno
import logging
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

from prefect.client.orchestration import get_client
from prefect.events.worker import EventsWorker
from prefect.exceptions import PrefectHTTPStatusError
from prefect.logging.handlers import APILogWorker
from prefect.settings import PREFECT_API_URL, get_current_settings, temporary_settings

from regraft.errors import InputError, RegraftError, TransientError, first_line
from regraft.registry.rollback import Change
from regraft.system.embedded_prefect import EarlyServer, embedded_server
from regraft.system.folders import home
from regraft.tasks.base import emit

log = logging.getLogger(__name__)

_LEAST_FREE_BYTES = 2**20


@contextmanager
def prefect_server(early: EarlyServer | None = None) -> Iterator[None]:
    if reachable_server():
        yield
        return
    with nullcontext(early.url()) if early else embedded_server() as url, temporary_settings({PREFECT_API_URL: url}):
        try:
            yield
        except PrefectHTTPStatusError as error:  # Its server tells no client why it cannot write.
            if shutil.disk_usage(home()).free < _LEAST_FREE_BYTES:
                raise OSError(errno.ENOSPC, "Prefect cannot write to its database") from error
            raise
        finally:
            # Task records and logs are sent in the background, and are lost if the server goes first.
            EventsWorker.drain_all()
            APILogWorker.drain_all()


def require_own_server() -> None:
    if not reachable_server():
        raise InputError("This needs a Prefect server. Start one with 'prefect server start', and set PREFECT_API_URL.")


def has_own_server() -> bool:
    return bool(get_current_settings().api.url)


def reachable_server() -> str | None:
    """The user's own, or None if they have named none. One that does not answer is an error."""
    if not (url := get_current_settings().api.url):
        return None
    with get_client(sync_client=True) as client:
        error = client.api_healthcheck()
    if error:
        raise TransientError(
            f"Prefect at {url} does not answer: {first_line(error)}. Start it, or unset PREFECT_API_URL."
        )
    return url


def announce(what: str, change: Change) -> None:
    if change.version == change.previous or not has_own_server():
        return
    try:
        require_own_server()
    except RegraftError as error:
        log.warning("The champion has changed, but no automation will hear of it. %s", error)
        return
    emit(what, change.name, change.version, reason="By hand.", previous=change.previous)
    EventsWorker.drain_all()
