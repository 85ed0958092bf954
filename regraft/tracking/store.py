"""Which MLflow is used (the one that MLFLOW_TRACKING_URI names, or a database in REGRAFT_HOME), and its UI."""

import logging
import os
import socket
import sys
import uuid
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext
from json import JSONDecodeError
from urllib.parse import urlsplit

from mlflow import MlflowClient
from mlflow.exceptions import MlflowException
from sqlalchemy.exc import SQLAlchemyError

from regraft.errors import InputError, RegraftError, TransientError, first_line
from regraft.system import folders
from regraft.system.folders import has_writable_home, home
from regraft.system.spawn import spawn, stop
from regraft.tracking import is_blank
from regraft.tracking.tags import own_tags, spellings, stored_key

log = logging.getLogger(__name__)

SERVER_SCHEMES = ("http://", "https://", "databricks", "azureml://", "arn:")
# Without it, the UI shows an experiment as one of traces and judges.
_OPENS_AS_TRAINING = {"mlflow.experimentKind": "custom_model_development"}


def tracking_uri() -> str:
    return os.environ.get("MLFLOW_TRACKING_URI") or f"sqlite:///{home() / 'mlflow.db'}"


def run_link(run_id: str) -> str | None:
    """A run's page in the server's UI. A database has no address that a browser could open."""
    address = urlsplit(tracking_uri())
    if address.scheme not in ("http", "https"):
        return None
    with explained():
        experiment_id = open_client().get_run(run_id).info.experiment_id
    server = f"{address.scheme}://{address.netloc.rpartition('@')[2]}{address.path.rstrip('/')}"
    return f"{server}/#/experiments/{experiment_id}/runs/{run_id}"


def artifact_root() -> str | None:
    """A server decides this itself. For a database, MLflow would choose the working directory."""
    return None if is_server() else home("mlartifacts").as_uri()


def is_server() -> bool:
    return tracking_uri().startswith(SERVER_SCHEMES)


@contextmanager
def explained() -> Iterator[None]:
    try:
        yield
    except RegraftError:
        raise
    except (MlflowException, SQLAlchemyError, OSError, JSONDecodeError) as error:
        raise TransientError(
            f"MLflow at {tracking_uri()} failed: {first_line(error)}. Check the server and MLFLOW_TRACKING_URI."
        ) from None


def open_client() -> MlflowClient:
    with _setting_up():
        return _connect()


def open_experiment(name: str) -> tuple[MlflowClient, str]:
    """A client, and the id of the experiment, which is created if need be."""
    with _setting_up():
        client = _connect()
        experiment = client.get_experiment_by_name(name)
        if experiment is None:
            try:
                return client, client.create_experiment(name, artifact_root(), _OPENS_AS_TRAINING)
            except MlflowException:  # A run on another machine may have been quicker.
                if (experiment := client.get_experiment_by_name(name)) is None:
                    raise
    if experiment.lifecycle_stage != "active":
        raise InputError(f"The MLflow experiment '{name}' was deleted. Restore it, or choose another name.")
    return client, experiment.experiment_id


def experiment_tags(name: str, prefix: str = "") -> dict[str, str]:
    if is_blank():
        return {}
    client = open_client()
    with explained():
        experiment = client.get_experiment_by_name(name)
    return {
        tag: text for tag, text in own_tags(experiment.tags if experiment else {}).items() if tag.startswith(prefix)
    }


def set_experiment_tags(name: str, tags: Mapping[str, str | None]) -> None:
    """None deletes one."""
    client, experiment = open_experiment(name)
    with explained():
        for key, text in tags.items():
            if text is not None:
                client.set_experiment_tag(experiment, stored_key(key), text)
        present = client.get_experiment(experiment).tags
        for key, text in tags.items():
            for stale in (one for one in spellings(key, present) if text is None or one != stored_key(key)):
                client.delete_experiment_tag(experiment, stale)


@contextmanager
def _setting_up() -> Iterator[None]:
    """Two processes that set up one new database at once crash one of them. Reading needs no writable home."""
    is_made = is_server() or not (os.environ.get("MLFLOW_TRACKING_URI") or is_blank())
    with nullcontext() if is_made or not has_writable_home() else folders.locked(home() / "mlflow.db"), explained():
        yield


def _create_database() -> None:
    """MLflow makes its tables in some hundred steps, and cannot open a database in which a kill stopped that."""
    with folders.scratch_folder(home() / ".mlflow.db.partial") as scratch:
        database = scratch / f"{uuid.uuid4().hex}.db"  # MLflow keeps its connections by address.
        MlflowClient(f"sqlite:///{database}")
        database.rename(home() / "mlflow.db")


def _refuse_unity_catalog() -> None:
    """Its searches give no tags, and it refuses dots in their keys."""
    default = "databricks-uc" if tracking_uri().startswith("databricks") else ""
    if (os.environ.get("MLFLOW_REGISTRY_URI") or default).startswith(("databricks-uc", "uc:")):
        raise InputError(
            "MLflow's registry here is Unity Catalog, which cannot keep regraft's history of champions. "
            "Set MLFLOW_REGISTRY_URI=databricks for the workspace's own registry, or use an MLflow server."
        )


def _connect() -> MlflowClient:
    _refuse_unity_catalog()
    if is_blank():
        _create_database()
    try:
        return MlflowClient(tracking_uri())
    except MlflowException as error:  # Nothing has been sent yet, so it is the URI that is wrong.
        raise InputError(
            f"MLflow cannot use {tracking_uri()}: {first_line(error).partition('. ')[0]}. "
            "Set MLFLOW_TRACKING_URI to a server (http://...) or a database (sqlite:///...), or unset it."
        ) from None


def _require_free_port(host: str, port: int) -> None:
    try:
        socket.create_server((host, port), family=socket.getaddrinfo(host, None)[0][0]).close()
    except (OSError, OverflowError) as error:
        raise InputError(f"Cannot listen on {host}:{port}: {error}. Choose another --host or --port.") from None


def serve_ui(host: str, port: int) -> None:
    """Serves until it is interrupted."""
    _require_free_port(host, port)
    open_client()  # The server would create a missing database in place.
    log.info("MLflow's UI is starting at http://%s:%d. Ctrl-C stops it.", host, port)
    command = [sys.executable, "-P", "-m", "mlflow", "server", "--host", host, "--port", str(port), "--workers", "1"]
    settings = {
        "MLFLOW_BACKEND_STORE_URI": tracking_uri(),  # It may hold a password, so it is not an argument.
        "MLFLOW_DEFAULT_ARTIFACT_ROOT": artifact_root() or "",
        "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false",  # saves a dozen processes
    }
    server = spawn(command, env=os.environ | settings, stdout=sys.stderr)
    try:
        if server.wait():
            raise RegraftError(f"MLflow's UI ended with status {server.returncode}. Its own messages are above.")
    except KeyboardInterrupt:
        log.info("Stopping MLflow's UI.")
    finally:
        stop([server], grace_seconds=10)
