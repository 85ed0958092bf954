"""Scores as tables for a terminal."""

from collections.abc import Iterator, Mapping
from typing import Any

from rich import box
from rich.console import RenderableType
from rich.table import Column, Table
from rich.text import Text

_LABELS_SHOWN = 5


def evaluation(document: dict[str, Any]) -> list[RenderableType]:
    return [
        *tables(document, {"candidate": "score"}),
        *_templates(document["details"]["candidate"]),
        *_labels(document["details"]["candidate"]["labels"]),
        Text(f"Each row's prediction and scores: {document['eval_dir']}"),
    ]


def tables(document: dict[str, Any], titles: Mapping[str, str]) -> Iterator[RenderableType]:
    """One for the held-out rows, and one for each set."""
    for heading, by_role in [("metric", document["metrics"]), *document["metrics"]["sets"].items()]:
        columns = {
            title: by_role[role] for role, title in {"bm25": "BM25", **titles}.items() if by_role.get(role) is not None
        }
        yield _table(heading, columns) if by_role["candidate"] else Text("There were no rows to evaluate on.")


def _table(heading: str, columns: Mapping[str, Mapping[str, float]]) -> Table:
    table = Table(heading, *(Column(title, justify="right") for title in columns), box=box.SIMPLE)
    for name in dict.fromkeys(name for values in columns.values() for name in values):
        table.add_row(Text(name), *(f"{values[name]:.4f}" if name in values else "" for values in columns.values()))
    return table


def _templates(details: dict[str, Any]) -> Iterator[RenderableType]:
    if by_template := details["templates"]:
        marks = {details["template"]: " (selected)"}
        yield _table("template", {name + marks.get(name, ""): values for name, values in by_template.items()})


def _labels(labels: dict[str, Any] | None) -> Iterator[RenderableType]:
    if labels is None:
        return
    yield Text(f"Answers that are no label: {labels['no_label']:.1%}.")
    lowest = sorted(labels["recall"].items(), key=lambda item: item[1])[:_LABELS_SHOWN]
    yield Text(f"Lowest recall: {', '.join(f'{label!r} {recall:.2f}' for label, recall in lowest)}.")
    for confusion in labels["confusions"][:_LABELS_SHOWN]:
        yield Text("{reference!r} was taken for {prediction!r}: {rows:,}.".format(**confusion))
