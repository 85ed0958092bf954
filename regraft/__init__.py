"""regraft keeps a fine-tuned model current. The flows are in `regraft.flows`."""

import os

from regraft.config import Config, load_config
from regraft.errors import InputError, RegraftError

__all__ = ["Config", "InputError", "RegraftError", "__version__", "load_config"]
__version__ = "0.1.0"

# These libraries read the switches once, when they are imported. Child processes inherit them.
os.environ.setdefault("DO_NOT_TRACK", "1")
os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
os.environ.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")
os.environ.setdefault("PREFECT_SERVER_ANALYTICS_ENABLED", "false")
os.environ.setdefault("PREFECT_CLOUD_ENABLE_ORCHESTRATION_TELEMETRY", "false")
