"""`status`, `accept`, `promote` and `rollback`: the champion and its history."""

from argparse import ArgumentParser, Namespace
from collections.abc import Iterator
from datetime import UTC, datetime, timedelta
from typing import TYPE_CHECKING, Any

from rich.console import RenderableType
from rich.text import Text

from regraft.api import registry as api
from regraft.cli.common import Command, Output, model_arguments
from regraft.data.rows import as_text
from regraft.redaction import harmless

if TYPE_CHECKING:
    from regraft.registry.rollback import Change

_WIDTH, _NIGHTS_SHOWN, _EVENTS_SHOWN, _WAITING_CHARACTERS = 80, 7, 3, 560
_EXAMPLE_WIDTHS = {"input": 32, "served": 20, "shadow": 20}


def _name_argument(command: ArgumentParser) -> None:
    command.add_argument("name", metavar="NAME", help="the config's name")


def _status_arguments(command: ArgumentParser) -> None:
    _name_argument(command)
    command.add_argument("--check", action="store_true", help="exit with 1 if the model needs a person")


def _promote_arguments(command: ArgumentParser) -> None:
    model_arguments(command)
    command.add_argument(
        "configs", nargs="*", metavar="CONFIG", help="the name and prompt of a model that regraft did not train"
    )
    command.epilog = "Config keys can be given as flags, as in --name=support."


def status(arguments: Namespace) -> Output:
    document = api.status(arguments.name).model_dump(mode="json")
    return Output(document, _show_status(document), int(arguments.check and bool(document["needs_a_person"])))


def accept(arguments: Namespace) -> Output:
    return _changed(api.accept(arguments.name))


def promote(arguments: Namespace) -> Output:
    loading = {"base": arguments.base, "trust_remote_code": arguments.trust_remote_code}
    return _changed(api.promote(arguments.model, arguments.configs, arguments.overrides, **loading))


def rollback(arguments: Namespace) -> Output:
    return _changed(api.rollback(arguments.name))


def _changed(change: "Change") -> Output:
    return Output(change.model_dump(), _show_change(change.model_dump()))


def _show_status(document: dict[str, Any]) -> list[RenderableType]:
    """At most 24 lines of 80 columns. `--json` has the rest."""
    name, champion, waiting = document["name"], document["champion"], document["needs_a_person"]
    shown = [Text(f"Champion of {name}: {_version(champion) if champion else 'none yet'}.", style="bold")]
    shown += [Text(_shortened(what, _WAITING_CHARACTERS // len(waiting)), style="bold yellow") for what in waiting]
    runs = [(run["time"], _ending(run), run["reason"] or run["run"]) for run in document["latest_runs"]]
    nights = [(night["time"], night["outcome"], night["reason"] or night["run"]) for night in document["nights"]]
    events = [(event["time"], _event(event), "") for event in reversed(document["history"][-_EVENTS_SHOWN:])]
    shown += (shadowing := _show_shadowing(document["shadow"]) if document["shadow"] else [])
    latest = (nights or runs)[: _NIGHTS_SHOWN - len(shadowing)]
    shown += [*_section("Latest nights", latest), *_section("Latest changes", events)]
    return [*shown[:1], *([] if waiting else [Text("Nothing waits for a person.")]), *shown[1:]]


def _show_shadowing(shadowing: dict[str, Any]) -> list[Text]:
    summary = "{shadow} differs from {served} on {differ:,} of {compared:,} requests.".format(**shadowing)
    examples = [
        "  {}: {} -> {}".format(*(_shortened(as_text(one[key]), width) for key, width in _EXAMPLE_WIDTHS.items()))
        for one in shadowing["examples"]
    ]
    return [Text(_shortened(f"Shadow: {summary}", _WIDTH)), *(Text(line, style="dim") for line in examples)]


def _show_change(document: dict[str, Any]) -> list[RenderableType]:
    name, version, previous = document["name"], document["version"], document["previous"]
    if document.get("accepted") and previous == version:
        return [Text(f"The data of {document['accepted']} is accepted. Its model did not win, so the champion stays.")]
    if previous == version:
        return [Text(f"Version {version} is already the champion of {name}.")]
    return [
        Text(f"Version {version} is the champion of {name}{f', in place of version {previous}' if previous else ''}.")
    ]


def _version(version: dict[str, Any]) -> str:
    hours = (datetime.now(UTC) - datetime.fromisoformat(version["created"])) // timedelta(hours=1)
    age = f"{hours // 24} days" if hours >= 48 else f"{hours} hours" if hours >= 2 else "under two hours"
    return f"version {version['version']}, {age} old" + (f", from the run {version['run']}" if version["run"] else "")


def _event(event: dict[str, Any]) -> str:
    version = f"version {event['version']}"
    if event["action"] == "challenger":
        return f"{version} became the challenger"
    happened = f"rolled back to {version}" if event["action"] == "rolled back" else f"{version} {event['action']}"
    return happened + (f", in place of version {event['replaced']}" if event["replaced"] else "")


def _ending(run: dict[str, Any]) -> str:
    return str(run["outcome"] if run["outcome"] and run["status"] == "finished" else run["status"])


def _section(heading: str, entries: list[tuple[str, str, str]]) -> Iterator[Text]:
    if entries:
        yield Text(f"\n{heading} (UTC)", style="bold")
    for time, what, reason in entries:
        start = f"{time[:16].replace('T', ' ')}  {what:10}"
        yield Text.assemble(start, (f" {_shortened(reason, _WIDTH - len(start) - 1)}" if reason else "", "dim"))


def _shortened(text: str, width: int) -> str:
    text = harmless(" ".join(text.split()))
    return text if len(text) <= width else text[: width - 1] + "…"


COMMANDS = [
    Command("status", "show the champion, the latest nights, and what waits for a person", _status_arguments, status),
    Command("accept", "accept a held night's data, and promote its challenger", _name_argument, accept),
    Command("promote", "make a model the champion by hand", _promote_arguments, promote, takes_overrides=True),
    Command("rollback", "go back to the previous champion", _name_argument, rollback),
]
