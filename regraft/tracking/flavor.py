"""What every objective's MLflow flavor has: the names of its files, and its environment.

`mlflow.transformers.save_model` would first copy the weights, and refuses a tokenizer with code of its own.
"""

import platform
from importlib import metadata
from pathlib import Path

import yaml

WEIGHTS, TOKENIZER, MLMODEL = "model", "components/tokenizer", "MLmodel"


def write_environment(out: Path, *more_packages: str) -> None:
    """The packages that MLflow installs to serve a model."""
    pins = (f"{name}=={installed_version(name)}\n" for name in ("mlflow", "transformers", "torch", *more_packages))
    out.mkdir(parents=True, exist_ok=True)
    (out / "requirements.txt").write_text("".join(pins))
    environment = {"python": platform.python_version(), "dependencies": ["-r requirements.txt"]}
    (out / "python_env.yaml").write_text(yaml.safe_dump(environment | {"build_dependencies": ["pip"]}))


def installed_version(package: str) -> str:
    return metadata.version(package).partition("+")[0]
