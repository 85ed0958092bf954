"""regraft keeps a fine-tuned model current. The flows are in `regraft.flows`."""

import os
from typing import TYPE_CHECKING, Any

from regraft.config import Config, load_config
from regraft.errors import InputError, RegraftError

if TYPE_CHECKING:
    from regraft.lora.generated import GeneratedLora, export_lora, import_lora

__all__ = [
    "Config",
    "GeneratedLora",
    "InputError",
    "RegraftError",
    "__version__",
    "export_lora",
    "import_lora",
    "load_config",
]
__version__ = "0.1.0"

# These libraries read the switches once, when they are imported. Child processes inherit them.
os.environ.setdefault("DO_NOT_TRACK", "1")
os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
os.environ.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")
os.environ.setdefault("PREFECT_SERVER_ANALYTICS_ENABLED", "false")
os.environ.setdefault("PREFECT_CLOUD_ENABLE_ORCHESTRATION_TELEMETRY", "false")


def __getattr__(name: str) -> Any:
    """The names for generated LoRA need torch, which `--help` must not wait for."""
    if name not in __all__:
        raise AttributeError(f"module 'regraft' has no attribute '{name}'")
    from regraft.lora import generated

    return getattr(generated, name)
