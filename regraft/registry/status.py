"""What `regraft status` knows of a model: its champion, its latest nights, and what waits for a person."""

from collections.abc import Iterator
from datetime import UTC, datetime
from typing import Any

from regraft.config.schema.types import valid_name
from regraft.errors import InputError
from regraft.registry.client import Registry
from regraft.registry.versions import CHALLENGER, RegistryState, Version
from regraft.tracking import is_blank
from regraft.tracking.nights import Nights, read_nights
from regraft.tracking.shadowing import read_shadowing
from regraft.tracking.store import tracking_uri
from regraft.tracking.tracker import PastRun, latest_runs

_RUNS_SHOWN = 5


def read_status(name: str) -> dict[str, Any]:
    nights = read_nights(valid_name(name))
    state, runs = (RegistryState(), []) if is_blank() else (Registry(name).read(), latest_runs(name, _RUNS_SHOWN))
    if not (state.versions or runs or nights.latest or nights.due):
        raise InputError(f"MLflow at {tracking_uri()} has nothing called '{name}'. Use the name in your config.")
    hidden = {"number", "replaced_model"}
    return {
        "name": name,
        "champion": _summary(state.champion),
        "challenger": _summary(state.holder_of(CHALLENGER)),
        "hold": state.hold and state.hold.model_dump(mode="json", include={"run", "time", "reason"}),
        "needs_a_person": [*_in_the_registry(name, state), *_of_the_nights(nights, runs)],
        "shadow": read_shadowing(name, {f"{name}/{number}" for number in state.aliases.values()}),
        "nights": [night.content() for night in nights.latest],
        "next_night_due": nights.due and nights.due.isoformat(timespec="seconds"),
        "history": [event.model_dump(mode="json", exclude=hidden) for event in state.history],
        "latest_runs": [run.model_dump(mode="json") for run in runs],
    }


def _summary(version: Version | None) -> dict[str, Any] | None:
    if version is None:
        return None
    created = datetime.fromtimestamp(version.created // 1000, UTC)
    since = max(version.events, key=lambda event: event.number).time if version.events else created
    identity = {"version": version.number, "run": version.model, "mlflow_run_id": version.mlflow_run_id}
    times = {"created": created.isoformat(), "since": since.isoformat()}
    return version.lineage | identity | times | {"beat_version": version.beat}


def _in_the_registry(name: str, state: RegistryState) -> Iterator[str]:
    if state.hold:
        yield f"The night of {state.hold.time:%Y-%m-%d} is held. {state.hold.reason}"
    if (challenger := state.holder_of(CHALLENGER)) and not (state.hold and state.hold.run == challenger.model):
        yield f"{challenger.title.capitalize()} waits for approval: regraft promote models:/{name}@challenger"
    if state.champion and state.champion.has_learnt_erased_rows:
        yield "The champion was trained on rows that are now erased. If no run replaces it, promote one by hand."
    if not state.champion and (survivor := state.incumbent):
        yield f"The champion has been deleted. To restore {survivor.title}: regraft rollback {name}"


def _of_the_nights(nights: Nights, runs: list[PastRun]) -> Iterator[str]:
    """A model whose runs are all of regraft 0.1.0 has no nights on record."""
    last = next((night for night in nights.latest if night.outcome not in ("running", "cancelled")), None)
    if last and last.outcome in ("failed", "crashed"):
        yield f"The last night {last.outcome}: {last.reason}"
    elif not nights.latest and runs and runs[0].status == "failed":
        yield f"The last run, {runs[0].run}, failed."
    if nights.due and nights.due < datetime.now(UTC):
        yield f"It has gone quiet: a night was due by {nights.due:%Y-%m-%d %H:%M} UTC. Check the schedule and workers."
