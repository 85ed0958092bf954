"""The terminal's side of deploying, exporting, checking a machine and freeing disk."""

import json
from contextlib import suppress
from typing import Any

from rich.console import RenderableType
from rich.filesize import decimal
from rich.text import Text

_STATUS_STYLES = {"ok": "green", "failed": "bold red", "skipped": "dim"}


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


def deployment(document: dict[str, Any]) -> list[RenderableType]:
    when = f"at '{document['cron']}' ({document['timezone']})" if document["cron"] else "with no schedule"
    return [
        Text(f"Deployed {document['deployment']} on the pool {document['pool']}, {when}."),
        Text(f"To run it now: prefect deployment run {document['deployment']}"),
    ]


def export(document: dict[str, Any]) -> list[RenderableType]:
    what = f"version {document['version']} of {document['name']}" if document["version"] else "the model"
    return [
        Text(f"Exported {'the adapter of ' if document['kind'] == 'adapter' else ''}{what} to {document['out']}."),
        Text(f"To serve it{', from a local copy' if '://' in document['out'] else ''}: {document['serve_command']}"),
    ]


def examination(document: dict[str, Any]) -> list[RenderableType]:
    lines: list[RenderableType] = []
    for check in document["checks"]:
        status = f"{check['status']:<8}", _STATUS_STYLES[check["status"]]
        lines.append(Text.assemble(status, f"{check['name']:<9} {check['detail']}"))
        lines += [Text(f"{'':18}{check['remedy']}", style="bold")] if check["remedy"] else []
    return [*lines, Text(f"This machine is {'' if document['ok'] else 'not '}fit to train.", style="bold")]


def garbage(document: dict[str, Any]) -> list[RenderableType]:
    total = decimal(document["bytes"])
    ending = f"Freed {total}." if document["deleted"] else f"Nothing was deleted. 'regraft gc --yes' frees {total}."
    return [
        *(Text(f"{decimal(item['bytes']):>10}  {item['path']}") for item in document["paths"]),
        *(Text(f"{'kept':>10}  {item['path']}: {item['reason']}", style="dim") for item in document["kept"]),
        Text(ending if document["paths"] else "There is nothing to free.", style="bold"),
    ]
