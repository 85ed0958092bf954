"""The events on which Prefect's automations can notify or roll out. docs/scheduling.md lists them."""

from typing import Any

from prefect.events import emit_event


def emit(what: str, name: str, version: int | None = None, **payload: Any) -> None:
    resource = {"prefect.resource.id": f"regraft.model.{name}", "prefect.resource.name": name}
    if version:
        payload |= {"version": version, "model_uri": f"models:/{name}/{version}"}
    emit_event(f"regraft.{what}", resource, payload={"name": name, **payload})
