"""Whether the configured servers and storage answer. MLflow and Prefect are imported late, since they may be absent."""

import os
import uuid
from importlib.util import find_spec
from unittest import mock

from regraft.doctor.checks import NotApplicableError
from regraft.errors import RegraftError
from regraft.storage.remote import Remote

# By default, a server that accepts the connection and then says nothing is waited for during minutes.
_IMPATIENT = {"MLFLOW_HTTP_REQUEST_TIMEOUT": "15", "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "0"}


def check_mlflow() -> str:
    _require_installed("mlflow", "MLFLOW_TRACKING_URI")
    from regraft.tracking import store

    if store.is_blank():
        raise NotApplicableError("MLFLOW_TRACKING_URI is not set, so the first run creates a database in REGRAFT_HOME.")
    with mock.patch.dict(os.environ, _IMPATIENT), store.explained():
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
