"""`run`, `tune` and `sweep`: the commands that run a flow."""

from argparse import ArgumentParser, Namespace
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from rich.console import RenderableType
from rich.text import Text

from regraft.api.training import run_flow
from regraft.cli.common import Command, Output, config_arguments
from regraft.cli.models import score_tables, show_merge
from regraft.config.loading import load_config
from regraft.config.search_space import sweep_space, tune_space

ShownTrial = dict[str, Any]
_STYLES = {"promoted": "bold green", "challenger": "bold yellow", "rejected": "bold red", "unchanged": "bold"}


def _search_arguments(command: ArgumentParser) -> None:
    config_arguments(command)
    command.add_argument("--again", action="store_true", help="repeat the trials of a search that has ended")


def run(arguments: Namespace) -> Output | None:
    config = load_config(arguments.configs, arguments.overrides)
    result = run_flow("retrain", config, arguments.configs, arguments.overrides)
    return None if result is None else Output(result, _show_result(result))


def tune(arguments: Namespace) -> Output | None:
    config = load_config(arguments.configs, arguments.overrides | {"train.tune": True})
    tune_space(config)
    result = run_flow("tune", config, arguments.configs, arguments.overrides, again=arguments.again)
    return None if result is None else Output(result, _show_tune(result))


def sweep(arguments: Namespace) -> Output | None:
    config = load_config(arguments.configs, arguments.overrides)
    sweep_space(config)
    result = run_flow("sweep", config, arguments.configs, arguments.overrides, again=arguments.again)
    return None if result is None else Output(result, _show_sweep(result))


def _show_result(document: dict[str, Any]) -> list[RenderableType]:
    train, gate = document["train"], document["gate"]
    verdict = Text.assemble(
        (f"{gate['headline']}. ", _STYLES["challenger" if gate["held"] else gate["outcome"]]), gate["reason"]
    )
    if document["skipped"]:
        return [verdict]
    titles = {"base": "base", "champion": f"version {gate['compared_with']}", "candidate": "candidate"}
    return [
        Text(f"Trained {train['steps']:,} steps at {train['tokens_per_second']:,.0f} tokens/s."),
        *([Text(f"Reused: {', '.join(document['cached'])}.")] if document["cached"] else []),
        *show_merge(document),
        Text(f"Report: {document['run_dir']}/report.html"),
        Text(f"MLflow run {document['mlflow_run_id']}; see it with 'regraft ui'."),
        *score_tables(document, titles),
        verdict,
        *([Text(document["notice"], style="bold yellow")] if document.get("notice") else []),
    ]


def _show_tune(document: dict[str, Any]) -> list[RenderableType]:
    columns: dict[str, Callable[[ShownTrial], str]] = {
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


def _show_sweep(document: dict[str, Any]) -> list[RenderableType]:
    columns: dict[str, Callable[[ShownTrial], str]] = {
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
        *_show_result(document["run"]),
    ]


def _table(document: dict[str, Any], columns: dict[str, Callable[[ShownTrial], str]]) -> Iterator[Text]:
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


COMMANDS = [
    Command(
        "run",
        "train, merge and evaluate a model, and promote it if it is better",
        config_arguments,
        run,
        takes_overrides=True,
    ),
    Command(
        "tune", "find the fastest engine settings that fit this machine", _search_arguments, tune, takes_overrides=True
    ),
    Command(
        "sweep",
        "find the best settings on a validation split, and run the winner",
        _search_arguments,
        sweep,
        takes_overrides=True,
    ),
]
