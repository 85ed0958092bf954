"""The Prefect server that a command uses: the user's own, or one that lives as long as the command."""

import errno
import logging
import os
import shutil
import socket
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from prefect.client.orchestration import get_client
from prefect.events.worker import EventsWorker
from prefect.exceptions import PrefectHTTPStatusError
from prefect.logging.handlers import APILogWorker
from prefect.settings import PREFECT_API_URL, get_current_settings, temporary_settings

from regraft.errors import InputError, RegraftError, TransientError, first_line
from regraft.registry.rollback import Change
from regraft.system import folders
from regraft.system.folders import home
from regraft.system.spawn import spawn, stop
from regraft.tasks.base import emit

log = logging.getLogger(__name__)

_START_SECONDS = 180
_LEAST_FREE_BYTES = 2**20


@contextmanager
def prefect_server() -> Iterator[None]:
    if reachable_server():
        yield
        return
    with embedded_server() as url, temporary_settings({PREFECT_API_URL: url}):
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


@contextmanager
def embedded_server() -> Iterator[str]:
    """Prefect's own temporary server would outlive a killed flow, and keep its database outside REGRAFT_HOME."""
    log.info("Starting Prefect.")
    # The server inherits a bound socket, so no other process can take the port while it starts.
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        server = None
        try:
            # Two servers must not migrate one database at once.
            with folders.locked(home("prefect")), _whole_or_anew(home("prefect") / "prefect.db"):
                server = _start(listener)
                _wait_until_listening(server, listener)
            yield f"http://127.0.0.1:{listener.getsockname()[1]}/api"
        finally:
            stop([server] if server else [], grace_seconds=10)


@contextmanager
def _whole_or_anew(database: Path) -> Iterator[None]:
    """No server starts on a database whose first migrations were cut off. Such a one holds nothing yet."""
    unfinished = database.with_name("unfinished")
    if unfinished.exists() or not database.exists():
        unfinished.touch()
        for file in database.parent.glob(f"{database.name}*"):
            file.unlink()
    yield
    unfinished.unlink(missing_ok=True)


def _start(listener: socket.socket) -> subprocess.Popen[str]:
    app = ["--factory", "prefect.server.api.server:create_app", "--fd", str(listener.fileno()), "--log-level", "error"]
    settings = {
        "PREFECT_HOME": str(home("prefect")),
        "PREFECT_UI_ENABLED": "false",
        "PREFECT_API_BLOCKS_REGISTER_ON_START": "false",
        "PREFECT__SERVER_EPHEMERAL": "1",  # no scheduler or other background services
        "PREFECT__SERVER_FINAL": "1",
    }
    with (home("prefect") / "server.log").open("w") as output:
        return spawn(
            [sys.executable, "-P", "-m", "regraft.system.environment", "uvicorn", *app],
            env=os.environ | settings,
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            pass_fds=[listener.fileno()],
            start_new_session=True,  # Ctrl-C must not end it before it has recorded the interruption.
        )


def _wait_until_listening(server: subprocess.Popen[str], listener: socket.socket) -> None:
    deadline = time.monotonic() + _START_SECONDS
    while server.poll() is None and time.monotonic() < deadline:
        with suppress(ConnectionRefusedError), socket.create_connection(listener.getsockname()):
            return
        time.sleep(0.1)
    raise TransientError(
        f"Prefect's server did not start. See {home('prefect') / 'server.log'}, or set PREFECT_API_URL."
    )


def announce(what: str, change: Change) -> None:
    if change.version == change.previous or not get_current_settings().api.url:
        return
    try:
        require_own_server()
    except RegraftError as error:
        log.warning("The champion has changed, but no automation will hear of it. %s", error)
        return
    emit(what, change.name, change.version, reason="By hand.", previous=change.previous)
    EventsWorker.drain_all()
