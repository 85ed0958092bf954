"""MLflow's experiments and runs."""

import os

# MLflow's default of seven retries makes one call to a server that is down take four minutes.
os.environ.setdefault("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "2")
