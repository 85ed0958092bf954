"""Whether the configured servers and storage answer. MLflow and Prefect are imported late, since they may be absent."""

import os
import threading
import uuid
from collections.abc import Callable
from concurrent.futures import Future, wait
from contextvars import copy_context
from importlib.util import find_spec

from regraft.doctor.checks import NotApplicableError
from regraft.errors import RegraftError
from regraft.storage.remote import Remote

_PATIENCE_SECONDS = 60


def in_time(check: Callable[[], str]) -> str:
    """Each client has its own waits and retries, which add up to minutes. Its thread is left behind."""
    outcome: Future[str] = Future()

    def run() -> None:
        try:
            outcome.set_result(check())
        except Exception as error:
            outcome.set_exception(error)

    threading.Thread(target=copy_context().run, args=(run,), daemon=True).start()
    if not wait([outcome], _PATIENCE_SECONDS).done:
        raise RegraftError(f"There was no answer in {_PATIENCE_SECONDS} seconds. Check the address and any firewall.")
    return outcome.result()


def check_mlflow() -> str:
    _require_installed("mlflow", "MLFLOW_TRACKING_URI")
    from regraft.tracking import store

    if store.is_blank():
        raise NotApplicableError("MLFLOW_TRACKING_URI is not set, so the first run creates a database in REGRAFT_HOME.")
    with store.explained():
        store.open_client().search_registered_models(max_results=1)
    return f"{store.tracking_uri()} answers."


def check_prefect() -> str:
    _require_installed("prefect", "PREFECT_API_URL")
    from regraft.flows.server import reachable_server

    if url := reachable_server():
        return f"{url} answers."
    raise NotApplicableError("PREFECT_API_URL is not set, so each command starts a server of its own.")


def check_storage(url: str | None) -> str:
    if not url:
        raise NotApplicableError("The config key 'storage' is not set.")
    storage, content = Remote.open(url, "storage"), uuid.uuid4().hex
    probe = storage / f"doctor-{content}"
    probe.write(content.encode())
    found = probe.read()
    probe.delete()
    if found != content.encode():
        raise RegraftError(f"{storage} did not give back a file that was written to it. Check your right to read it.")
    return f"A file was written to {storage}, read and deleted."


def _require_installed(package: str, variable: str) -> None:
    if find_spec(package):
        return
    if os.environ.get(variable):
        raise RegraftError(f"{variable} is set, but {package} is not installed. Install regraft with pip.")
    raise NotApplicableError(f"{package} is not installed, and 'regraft run' needs it.")
