"""The champion and its history, for a terminal."""

from collections.abc import Iterator
from typing import Any

from rich.console import RenderableType
from rich.text import Text


def status(document: dict[str, Any]) -> list[RenderableType]:
    name, champion, challenger = document["name"], document["champion"], document["challenger"]
    shown = [Text(f"Champion of {name}: {_version(champion) if champion else 'none yet'}.", style="bold")]
    if challenger:
        approve = f"regraft promote models:/{name}@challenger"
        shown.append(Text(f"Challenger: {_version(challenger)}. To approve it: {approve}"))
    events = [(event["time"], _event(event), event["reason"]) for event in reversed(document["history"])]
    runs = [(run["time"], f"{run['run']}: {_ending(run)}", run["reason"]) for run in document["latest_runs"]]
    return [*shown, *_section("History", events), *_section("Latest runs", runs)]


def change(document: dict[str, Any]) -> list[RenderableType]:
    name, version, previous = document["name"], document["version"], document["previous"]
    if previous == version:
        return [Text(f"Version {version} is already the champion of {name}.")]
    return [
        Text(f"Version {version} is the champion of {name}{f', in place of version {previous}' if previous else ''}.")
    ]


def _version(version: dict[str, Any]) -> str:
    base = f", on {version['base']}" if "base" in version else ""
    return f"version {version['version']}" + (f", from the run {version['run']}{base}" if version["run"] else "")


def _event(event: dict[str, Any]) -> str:
    version = f"version {event['version']}"
    if event["action"] == "challenger":
        return f"{version} became the challenger"
    happened = f"rolled back to {version}" if event["action"] == "rolled back" else f"{version} {event['action']}"
    return happened + (f", in place of version {event['replaced']}" if event["replaced"] else "")


def _ending(run: dict[str, Any]) -> str:
    return str(run["outcome"] if run["outcome"] and run["status"] == "finished" else run["status"])


def _section(heading: str, entries: list[tuple[str, str, str | None]]) -> Iterator[Text]:
    if entries:
        yield Text(f"\n{heading} (UTC)", style="bold")
    for time, what, reason in entries:
        yield Text(f"{time[:16].replace('T', ' ')}  {what}")
        if reason:
            yield Text(f"{'':18}{reason}", style="dim")
