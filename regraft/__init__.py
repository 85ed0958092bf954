"""regraft keeps a fine-tuned model current. docs/python.md explains its functions. The flows are in `regraft.flows`."""

import os
from importlib import import_module
from typing import TYPE_CHECKING, Any

from regraft.config import Config, load_config
from regraft.errors import InputError, RegraftError

if TYPE_CHECKING:
    from regraft.api.models import evaluate, export, predict
    from regraft.api.registry import accept, promote, rollback, status
    from regraft.api.results import Evaluation, Prediction, Predictions, Status
    from regraft.api.training import train
    from regraft.lora.generated import GeneratedLora, export_lora, import_lora
    from regraft.registry.rollback import Change
    from regraft.runs.result import Result
    from regraft.serving.export import Export

__all__ = [
    "Change",
    "Config",
    "Evaluation",
    "Export",
    "GeneratedLora",
    "InputError",
    "Prediction",
    "Predictions",
    "RegraftError",
    "Result",
    "Status",
    "__version__",
    "accept",
    "evaluate",
    "export",
    "export_lora",
    "import_lora",
    "load_config",
    "predict",
    "promote",
    "rollback",
    "status",
    "train",
]
__version__ = "0.2.0"

# These libraries read the switches once, when they are imported. Child processes inherit them.
os.environ.setdefault("DO_NOT_TRACK", "1")
os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
os.environ.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")
os.environ.setdefault("PREFECT_SERVER_ANALYTICS_ENABLED", "false")
os.environ.setdefault("PREFECT_CLOUD_ENABLE_ORCHESTRATION_TELEMETRY", "false")

_LATE = {
    "regraft.api.models": "evaluate export predict",
    "regraft.api.registry": "accept promote rollback status",
    "regraft.api.results": "Evaluation Prediction Predictions Status",
    "regraft.api.training": "train",
    "regraft.lora.generated": "GeneratedLora export_lora import_lora",
    "regraft.registry.rollback": "Change",
    "regraft.runs.result": "Result",
    "regraft.serving.export": "Export",
}


def __getattr__(name: str) -> Any:
    """These are imported when they are first used, since some need MLflow or torch."""
    if not (module := next((module for module, names in _LATE.items() if name in names.split()), None)):
        raise AttributeError(f"module 'regraft' has no attribute '{name}'")
    return getattr(import_module(module), name)


def __dir__() -> list[str]:
    return __all__
