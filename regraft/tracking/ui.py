"""MLflow's UI over the store in use."""

import logging
import os
import socket
import sys

from regraft.errors import InputError, RegraftError
from regraft.processes.tether import spawn, stop
from regraft.tracking.store import artifact_root, open_client, tracking_uri

log = logging.getLogger(__name__)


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
