"""`status`, `promote` and `rollback`: the champion and its history."""

from argparse import ArgumentParser, Namespace
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from rich.console import RenderableType
from rich.text import Text

from regraft.cli.common import Command, Output, loading_of, model_arguments
from regraft.config.loading import load_config_without_training
from regraft.system.folders import using_cache

if TYPE_CHECKING:
    from regraft.registry.rollback import Change


def _name_argument(command: ArgumentParser) -> None:
    command.add_argument("name", metavar="NAME", help="the config's name")


def _promote_arguments(command: ArgumentParser) -> None:
    model_arguments(command)
    command.add_argument(
        "configs", nargs="*", metavar="CONFIG", help="the name and prompt of a model that regraft did not train"
    )
    command.epilog = "Config keys can be given as flags, as in --name=support."


def status(arguments: Namespace) -> Output:
    from regraft.registry.client import read_status

    document = read_status(arguments.name)
    return Output(document, _show_status(document))


@using_cache()
def promote(arguments: Namespace) -> Output:
    config = load_config_without_training(arguments.configs, arguments.overrides)
    from regraft.registry.rollback import Request, promote_by_hand

    name = config.name if "name" in config.model_fields_set or arguments.configs else None
    return _changed("promoted", promote_by_hand(Request(arguments.model, loading_of(arguments, config), config, name)))


def rollback(arguments: Namespace) -> Output:
    from regraft.registry.rollback import roll_back

    return _changed("rolled-back", roll_back(arguments.name))


def _changed(event: str, change: "Change") -> Output:
    from regraft.flows.server import announce

    announce(event, change)
    return Output(change.model_dump(), _show_change(change.model_dump()))


def _show_status(document: dict[str, Any]) -> list[RenderableType]:
    name, champion, challenger = document["name"], document["champion"], document["challenger"]
    shown = [Text(f"Champion of {name}: {_version(champion) if champion else 'none yet'}.", style="bold")]
    if challenger:
        approve = f"regraft promote models:/{name}@challenger"
        shown.append(Text(f"Challenger: {_version(challenger)}. To approve it: {approve}"))
    events = [(event["time"], _event(event), event["reason"]) for event in reversed(document["history"])]
    runs = [(run["time"], f"{run['run']}: {_ending(run)}", run["reason"]) for run in document["latest_runs"]]
    return [*shown, *_section("History", events), *_section("Latest runs", runs)]


def _show_change(document: dict[str, Any]) -> list[RenderableType]:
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


COMMANDS = [
    Command("status", "show the champion and its history", _name_argument, status),
    Command("promote", "make a model the champion by hand", _promote_arguments, promote, takes_overrides=True),
    Command("rollback", "go back to the previous champion", _name_argument, rollback),
]
