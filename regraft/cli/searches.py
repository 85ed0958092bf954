"""The results of `regraft tune` and `regraft sweep` for a terminal."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from rich.console import RenderableType
from rich.text import Text

from regraft.cli import display

Trial = dict[str, Any]


def tune(document: dict[str, Any]) -> list[RenderableType]:
    columns: dict[str, Callable[[Trial], str]] = {
        "tokens/s": lambda trial: _figure(trial["tokens_per_second"], ",.0f"),
        "peak, GiB": lambda trial: _gib(trial["peak_memory"]),
        "estimate": lambda trial: _gib(trial["estimated_memory"]),
    }
    reasons = Counter(one["reason"].split(" as ")[0].partition(":")[0].lower() for one in document["pruned"])
    pruned = ", ".join(f"{count} {reason.replace('the same', 'alike')}" for reason, count in reasons.items())
    return [
        *_table(document, columns),
        *_causes(document),
        *([Text(f"Pruned without a trial: {pruned}.")] if pruned else []),
        Text.assemble(("Fastest: ", "bold green"), document["best"]["name"]),
        Text(f"Name this file after your config: {document['config_file']}"),
    ]


def sweep(document: dict[str, Any]) -> list[RenderableType]:
    columns: dict[str, Callable[[Trial], str]] = {
        "steps": lambda trial: f"{trial['steps']:,}",
        document["metric"]: lambda trial: _figure(trial["scores"][-1] if trial["scores"] else None, ".4f"),
    }
    rows = f"{document['validation_rows']:,} validation rows"
    return [
        *_table(document, columns),
        *_causes(document),
        Text.assemble((f"Best on {rows}: ", "bold green"), document["best"]["name"]),
        Text(f"To keep it, name this file after your config: {document['config_file']}"),
        Text(f"The sweep's report: {document['report']}\n"),
        *display.result(document["run"]),
    ]


def _table(document: dict[str, Any], columns: dict[str, Callable[[Trial], str]]) -> Iterator[Text]:
    """As plain lines with the name last, where a long one is neither cut nor folded."""

    def line(figures: Iterable[str], status: str, name: str, style: str) -> Text:
        cells = (figure.rjust(max(len(title), 8)) for figure, title in zip(figures, columns, strict=True))
        return Text("  ".join([*cells, f"{status:13}", name]), style=style)

    yield line(columns, "status", "trial", "underline")
    for trial in document["trials"]:
        style = "bold" if trial["name"] == document["best"]["name"] else ""
        yield line((cell(trial) for cell in columns.values()), trial["status"].replace("_", " "), trial["name"], style)
    yield Text()


def _causes(document: dict[str, Any]) -> Iterator[Text]:
    failed = (trial for trial in document["trials"] if trial["status"] not in ("ok", "stopped"))
    return (Text(f"{trial['name']}: {trial['cause']}", style="dim") for trial in failed)


def _gib(size: int | None) -> str:
    return _figure(size and size / 2**30, ".2f")


def _figure(value: float | None, form: str) -> str:
    return "" if value is None else format(value, form)
