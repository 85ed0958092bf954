"""MLflow's experiments and runs."""

import os

from regraft.system.folders import home

# MLflow's default of seven retries makes one call to a server that is down take four minutes.
os.environ.setdefault("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "2")


def is_blank() -> bool:
    """Whether MLflow is embedded and has yet to be created. It then holds nothing, and its slow import is spared."""
    return not (os.environ.get("MLFLOW_TRACKING_URI") or (home() / "mlflow.db").exists())
