"""`deploy`, `doctor`, `gc`, `erase` and `ui`: running regraft on a schedule, and looking after its machines."""

import json
import logging
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from collections.abc import Iterator
from contextlib import suppress
from itertools import groupby
from pathlib import Path
from typing import Any

from rich.console import RenderableType
from rich.filesize import decimal
from rich.text import Text

from regraft.cli.common import Command, Output, config_arguments, count_argument
from regraft.config.loading import config_to_deploy, load_config_without_training
from regraft.redaction import harmless

log = logging.getLogger(__name__)

_STATUS_STYLES = {"ok": "green", "failed": "bold red", "skipped": "dim"}

_MOST_LISTED = 20


def _deploy_arguments(command: ArgumentParser) -> None:
    config_arguments(command)
    command.add_argument("--pool", required=True, metavar="NAME", help="a work pool of your Prefect server")
    command.add_argument("--flow", choices=["retrain", "tune", "sweep"], default="retrain", help="default: retrain")
    command.add_argument("--cron", metavar="EXPR", help="the schedule, as in '0 2 * * *' (default: none)")
    command.add_argument("--timezone", default="UTC", metavar="ZONE", help="of the schedule (default: UTC)")
    command.add_argument(
        "--on-event",
        action="append",
        default=[],
        metavar="EVENT",
        help="a Prefect event that starts a run; may be repeated",
    )
    command.add_argument("--on-resource", metavar="ID", help="only the events of this resource; it may end in *")
    command.add_argument(
        "--notify", metavar="BLOCK", help="a Prefect notification block for promotions, holds and failures"
    )
    command.add_argument(
        "--job-variable",
        type=_assignment,
        action="append",
        default=[],
        metavar="KEY=VALUE",
        help="for the pool, as in image=regraft:1 or env.NAME=text; may be repeated",
    )
    command.add_argument(
        "--resubmissions",
        type=count_argument,
        default=3,
        metavar="N",
        help="of a run that crashes or is evicted (default: 3)",
    )


def _assignment(text: str) -> tuple[str, str]:
    key, equals, value = text.partition("=")
    if not (key and equals) or key == "env":
        raise ArgumentTypeError("write it as KEY=VALUE, or as env.NAME=VALUE")
    return key, value


def deploy(arguments: Namespace) -> Output:
    config = config_to_deploy(arguments.configs, arguments.overrides)
    from regraft.flows import deploying

    variables = job_variables(arguments.job_variable)
    options = deploying.DeploymentOptions(
        arguments.pool,
        arguments.cron,
        arguments.timezone,
        variables,
        arguments.resubmissions,
        arguments.flow,
        arguments.notify,
        arguments.on_event,
        arguments.on_resource,
    )
    document = deploying.deploy(config, options)
    return Output(document, _show_deployment(document))


def job_variables(assignments: list[tuple[str, str]]) -> dict[str, Any]:
    """A value is JSON if it can be, as in Prefect's own command line. The environment holds only text."""
    variables: dict[str, Any] = {}
    for key, text in assignments:
        if key.startswith("env."):
            variables.setdefault("env", {})[key.removeprefix("env.")] = text
            continue
        variables[key] = text
        with suppress(ValueError):
            variables[key] = json.loads(text)
    return variables


def _show_deployment(document: dict[str, Any]) -> list[RenderableType]:
    when = f"at '{document['cron']}' ({document['timezone']})" if document["cron"] else "with no schedule"
    return [
        Text(f"Deployed {document['deployment']} on the pool {document['pool']}, {when}."),
        *(Text(f"The event {event} starts a run.") for event in document["on_events"]),
        *([Text(f"Promotions, holds and failures go to {document['notify']}.")] if document["notify"] else []),
        Text(f"To run it now: prefect deployment run {document['deployment']}"),
    ]


def _doctor_arguments(command: ArgumentParser) -> None:
    command.add_argument("configs", nargs="*", metavar="CONFIG", help="YAML files whose storage and precision to check")


def doctor(arguments: Namespace) -> Output:
    config = load_config_without_training(arguments.configs, arguments.overrides)
    from regraft.doctor.trial import examine

    checks = [check.model_dump() for check in examine(config)]
    document = {"ok": all(check["status"] != "failed" for check in checks), "checks": checks}
    return Output(document, _show_checks(document), exit_status=0 if document["ok"] else 1)


def _show_checks(document: dict[str, Any]) -> list[RenderableType]:
    lines: list[RenderableType] = []
    for check in document["checks"]:
        status = f"{check['status']:<8}", _STATUS_STYLES[check["status"]]
        lines.append(Text.assemble(status, f"{check['name']:<9} {check['detail']}"))
        lines += [Text(f"{'':18}{check['remedy']}", style="bold")] if check["remedy"] else []
    return [*lines, Text(f"This machine is {'' if document['ok'] else 'not '}fit to train.", style="bold")]


def _gc_arguments(command: ArgumentParser) -> None:
    command.add_argument("--yes", action="store_true", help="delete; without it, the files are only listed")


def gc(arguments: Namespace) -> Output:
    from regraft.runs.retention import collect_garbage

    cleanup = collect_garbage(for_real=arguments.yes)
    document = {
        "deleted": cleanup.for_real,
        "bytes": sum(cleanup.freed.values()),
        "paths": [{"path": str(path), "bytes": size} for path, size in cleanup.freed.items()],
        "kept": [{"path": str(path), "reason": reason} for path, reason in cleanup.spared.items()],
    }
    return Output(document, _show_garbage(document))


def _show_garbage(document: dict[str, Any]) -> list[RenderableType]:
    total = decimal(document["bytes"])
    ending = f"Freed {total}." if document["deleted"] else f"Nothing was deleted. 'regraft gc --yes' frees {total}."
    return [
        *(Text(f"{decimal(size):>10}  {what}") for what, size in _by_folder(document["paths"])),
        *(Text(f"{'kept':>10}  {item['path']}: {item['reason']}", style="dim") for item in document["kept"]),
        Text(ending if document["paths"] else "There is nothing to free.", style="bold"),
    ]


def _by_folder(items: list[dict[str, Any]]) -> Iterator[tuple[str, int]]:
    """The cache has an entry for each image."""
    for folder, own in groupby(items, key=lambda item: Path(item["path"]).parent):
        if len(sizes := {item["path"]: item["bytes"] for item in own}) > _MOST_LISTED:
            yield f"{folder} ({len(sizes):,} entries)", sum(sizes.values())
        else:
            yield from sizes.items()


def _erase_arguments(command: ArgumentParser) -> None:
    command.add_argument("name", metavar="NAME", help="the config's name")
    command.add_argument("file", metavar="FILE", help="a data file with the rows to erase")
    command.add_argument("--yes", action="store_true", help="erase; without it, the copies are only listed")


def erase(arguments: Namespace) -> Output:
    from regraft.erasing import erasure

    document = erasure.erase(arguments.name, arguments.file, for_real=arguments.yes).model_dump()
    return Output(document, _show_erasure(document))


def _show_erasure(document: dict[str, Any]) -> list[RenderableType]:
    copies, versions = document["copies"], ", ".join(map(str, document["versions"])) or "none"
    ending = (
        f"Removed {len(copies):,} copies, and marked those versions. The rows stay out of later runs."
        if document["erased"]
        else f"Found {len(copies):,} copies. Nothing was changed; --yes removes them."
    )
    return [
        *(Text(f"{copy['kind']:<9}{copy['where']}") for copy in copies),
        *(Text(f"{'cache':<9}{path} (all of it)", style="dim") for path in document["caches"]),
        Text(f"\nVersions that were trained on these rows: {versions}.\nregraft cannot remove:"),
        *(Text(f"- {harmless(what)}") for what in document["cannot_remove"]),
        Text(ending, style="bold"),
    ]


def _ui_arguments(command: ArgumentParser) -> None:
    command.add_argument("--host", default="127.0.0.1", help="default: 127.0.0.1, for this machine only")
    command.add_argument("--port", type=int, default=5000, help="default: 5000")


def ui(arguments: Namespace) -> None:
    from regraft.tracking import store

    if store.is_server():
        log.info("MLflow's UI is at %s", store.tracking_uri())
    else:
        store.serve_ui(arguments.host, arguments.port)


COMMANDS = [
    Command(
        "deploy", "run a flow on a schedule, on a Prefect work pool", _deploy_arguments, deploy, takes_overrides=True
    ),
    Command("doctor", "check that this machine is fit to train", _doctor_arguments, doctor, takes_overrides=True),
    Command("gc", "free disk space", _gc_arguments, gc),
    Command("erase", "find and remove regraft's copies of some rows", _erase_arguments, erase),
    Command("ui", "open MLflow's UI", _ui_arguments, ui),
]
