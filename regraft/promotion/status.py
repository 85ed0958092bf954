"""What `regraft status` reports."""

import re
from typing import Any

from regraft.config.types import NAME_PATTERN, NAME_RULE
from regraft.errors import InputError
from regraft.tracking.registry import Registry
from regraft.tracking.store import tracking_uri
from regraft.tracking.tracker import latest_runs
from regraft.tracking.versions import CHALLENGER, Version

_RUNS_SHOWN = 5


def read_status(name: str) -> dict[str, Any]:
    if not re.fullmatch(NAME_PATTERN, name):
        raise InputError(f"'{name}' cannot be a name. {NAME_RULE}.")
    standings, runs = Registry(name).read(), latest_runs(name, _RUNS_SHOWN)
    if not (standings.versions or runs):
        raise InputError(f"MLflow at {tracking_uri()} has nothing called '{name}'. Use the name in your config.")
    return {
        "name": name,
        "champion": _summary(standings.champion),
        "challenger": _summary(standings.holder_of(CHALLENGER)),
        "history": [event.model_dump(mode="json", exclude={"number", "replaced_model"}) for event in standings.history],
        "latest_runs": [run.model_dump(mode="json") for run in runs],
    }


def _summary(version: Version | None) -> dict[str, Any] | None:
    if version is None:
        return None
    identity = {"version": version.number, "run": version.model, "mlflow_run_id": version.mlflow_run_id}
    return version.lineage | identity | {"beat_version": version.beat}
