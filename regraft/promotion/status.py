"""What `regraft status` reports."""

from typing import Any

from regraft.config.types import valid_name
from regraft.errors import InputError
from regraft.tracking.registry import Registry
from regraft.tracking.store import tracking_uri
from regraft.tracking.tracker import latest_runs
from regraft.tracking.versions import CHALLENGER, Version

_RUNS_SHOWN = 5


def read_status(name: str) -> dict[str, Any]:
    standings, runs = Registry(valid_name(name)).read(), latest_runs(name, _RUNS_SHOWN)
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
