"""The process of a Prefect server that lives as long as a command. It can start before Prefect is imported here."""

import logging
import os
import shutil
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import CancelledError, Future
from contextlib import contextmanager, suppress
from pathlib import Path

from regraft.errors import TransientError
from regraft.system import folders
from regraft.system.folders import home
from regraft.system.spawn import spawn, stop

log = logging.getLogger(__name__)

_START_SECONDS = 180


class EarlyServer:
    """It starts in a thread, while the command goes on. That thread has to stay, since the process is tied to it."""

    def __init__(self) -> None:
        self._url, self._is_needed, self._is_closed = Future[str](), Future[bool](), threading.Event()
        self._thread = threading.Thread(target=self._serve, daemon=True)

    def start_if_usual(self) -> None:
        """Unless the user may have a server of their own. Only Prefect's settings, which are slow to load, can tell."""
        has_had_one = (home() / "prefect" / "prefect.db").exists()
        if not os.environ.get("PREFECT_API_URL") and (has_had_one or not _has_prefect_settings()):
            self.start()

    def start(self) -> None:
        if not self._thread.ident:
            self._thread.start()

    def url(self) -> str:
        self._decide(True)
        self.start()
        return self._url.result()

    def close(self) -> None:
        self._decide(False)
        self._is_closed.set()
        if self._thread.ident:
            self._thread.join()

    def _decide(self, is_needed: bool) -> None:
        if not self._is_needed.done():
            self._is_needed.set_result(is_needed)

    def _serve(self) -> None:
        try:
            with embedded_server(self._is_closed.is_set, self._is_needed.result) as url:
                self._url.set_result(url)
                self._is_closed.wait()
        except Exception as error:
            if not self._url.done():
                self._url.set_exception(error)


def _has_prefect_settings() -> bool:
    profiles = Path(os.environ.get("PREFECT_HOME", "~/.prefect"), "profiles.toml").expanduser()
    return profiles.exists() or Path("prefect.toml").exists()


@contextmanager
def embedded_server(
    is_unwanted: Callable[[], bool] = lambda: False, is_needed: Callable[[], bool] = lambda: True
) -> Iterator[str]:
    """Prefect's own temporary server would outlive a killed flow, and keep its database outside REGRAFT_HOME.

    `is_needed` waits until that is known. A first command that is refused leaves no database behind.
    """
    log.info("Starting Prefect.")
    # The server inherits a bound socket, so no other process can take the port while it starts.
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        server, has_records, folder = None, False, home("prefect")
        try:
            # Two servers must not migrate one database at once.
            with folders.locked(folder), _whole_or_anew(folder / "prefect.db") as is_new:
                server, has_records = _start(listener), not is_new
                is_listening = _wait_until_listening(server, listener, is_unwanted)
                if is_new and not is_needed():
                    stop([server], grace_seconds=0)
                    shutil.rmtree(folder)
                    raise CancelledError
                if not is_listening:
                    raise TransientError(
                        f"Prefect's server did not start. See {folder / 'server.log'}, or set PREFECT_API_URL."
                    )
            has_records = True
            yield f"http://127.0.0.1:{listener.getsockname()[1]}/api"
        finally:
            stop([server] if server else [], grace_seconds=10 if has_records else 0)


@contextmanager
def _whole_or_anew(database: Path) -> Iterator[bool]:
    """No server starts on a database whose first migrations were cut off. Such a one is as empty as a new one."""
    unfinished = database.with_name("unfinished")
    if unfinished.exists() or not database.exists():
        database.parent.mkdir(exist_ok=True)  # The process that had the lock before may have removed it.
        unfinished.touch()
        for file in database.parent.glob(f"{database.name}*"):
            file.unlink()
    yield unfinished.exists()
    unfinished.unlink(missing_ok=True)


def _start(listener: socket.socket) -> subprocess.Popen[str]:
    app = ["--factory", "prefect.server.api.server:create_app", "--fd", str(listener.fileno()), "--log-level", "error"]
    settings = {
        "PREFECT_HOME": str(home("prefect")),
        "PREFECT_UI_ENABLED": "false",
        "PREFECT_API_BLOCKS_REGISTER_ON_START": "false",
        # A transaction for each state of each task is most of the server's work. It writes the rest when it stops.
        "PREFECT_SERVER_SERVICES_TASK_RUN_RECORDER_BATCH_SIZE": "100",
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


def _wait_until_listening(
    server: subprocess.Popen[str], listener: socket.socket, is_unwanted: Callable[[], bool]
) -> bool:
    deadline = time.monotonic() + _START_SECONDS
    while server.poll() is None and time.monotonic() < deadline and not is_unwanted():
        with suppress(ConnectionRefusedError), socket.create_connection(listener.getsockname()):
            return True
        time.sleep(0.03)
    return False
