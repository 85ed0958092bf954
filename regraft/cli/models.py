"""`merge`, `evaluate`, `predict` and `export`: the commands that take any model."""

import shlex
from argparse import ArgumentParser, Namespace
from collections.abc import Iterator, Mapping
from itertools import starmap
from pathlib import Path
from typing import Any

from rich import box
from rich.console import RenderableType
from rich.table import Column, Table
from rich.text import Text

from regraft.api import models as api
from regraft.cli.common import (
    Command,
    Output,
    Verbatim,
    count_argument,
    loading_arguments,
    model_arguments,
    precision_argument,
)
from regraft.redaction import harmless
from regraft.system.folders import using_cache

_OWN_PRECISION = "the one it was trained or merged in; for other models bf16 on a GPU, and fp32 on a CPU"
_LABELS_SHOWN = 5


def _merge_arguments(command: ArgumentParser) -> None:
    command.add_argument(
        "source", type=Path, metavar="SOURCE", help="a run folder, a checkpoint, or a PEFT or trainer's folder"
    )
    command.add_argument("--out", type=Path, required=True, metavar="DIR", help="a new folder for the merged model")
    precision_argument(command, "the precision it was trained in")
    loading_arguments(command)


@using_cache()
def merge(arguments: Namespace) -> Output:
    from regraft.merge.jobs import merge_source

    report = merge_source(arguments.source, arguments.out, arguments.dtype, arguments.base, arguments.trust_remote_code)
    document = {"merged_dir": str(arguments.out.resolve()), "merge": report.content()}
    return Output(document, show_merge(document))


def show_merge(document: dict[str, Any]) -> list[RenderableType]:
    report = document["merge"]
    compared = report.get("compared", "logits")
    tokens = f", and {report['top1_agreement']:.1%} of the top tokens agree" if compared == "logits" else ""
    difference = f"its {report['dtype']} {compared} differ by at most {report['max_logit_diff']:.2g}"
    return [Text(f"Merged model: {document['merged_dir']}"), Text(f"Against base + adapter, {difference}{tokens}.")]


def _evaluate_arguments(command: ArgumentParser) -> None:
    model_arguments(command)
    command.add_argument("configs", nargs="*", metavar="CONFIG", help="YAML files that name the rows and the metrics")
    precision_argument(command, _OWN_PRECISION)


def evaluate(arguments: Namespace) -> Output:
    options = _named(arguments, "dtype base trust_remote_code")
    document = api.evaluate(arguments.model, arguments.configs, arguments.overrides, **options).model_dump(mode="json")
    return Output(document, _show_evaluation(document))


def _named(arguments: Namespace, names: str) -> dict[str, Any]:
    return {name: getattr(arguments, name) for name in names.split()}


def _show_evaluation(document: dict[str, Any]) -> list[RenderableType]:
    details = document["details"]["candidate"] or {}
    return [
        *score_tables(document, {"candidate": "score"}),
        *_templates(details),
        *_labels(details.get("labels")),
        *([_table("field", {"right": details["fields"]})] if details.get("fields") else []),
        *starmap(_slice_table, details.get("slices", {}).items()),
        Text(f"Each row's prediction and scores: {document['eval_dir']}"),
    ]


def score_tables(document: dict[str, Any], titles: Mapping[str, str]) -> Iterator[RenderableType]:
    """One for the held-out rows, and one for each set and suite."""
    metrics = document["metrics"]
    held_out = [] if metrics["candidate"] is None else [("metric", metrics)]
    for heading, by_role in [*held_out, *metrics["sets"].items(), *metrics.get("suites", {}).items()]:
        columns = {
            title: by_role[role] for role, title in {"bm25": "BM25", **titles}.items() if by_role.get(role) is not None
        }
        yield _table(heading, columns) if by_role["candidate"] else Text("There were no rows to evaluate on.")


def _table(heading: str, columns: Mapping[str, Mapping[str, float]]) -> Table:
    table = Table(Column(Text(heading)), *(Column(title, justify="right") for title in columns), box=box.SIMPLE)
    for name in dict.fromkeys(name for values in columns.values() for name in values):
        table.add_row(
            Text(harmless(name)), *(f"{values[name]:.4f}" if name in values else "" for values in columns.values())
        )
    return table


def _slice_table(column: str, slices: dict[str, Any]) -> Table:
    metrics = dict.fromkeys(metric for one in slices.values() for metric in one["metrics"])
    return _table(column, {name: {value: one["metrics"][name] for value, one in slices.items()} for name in metrics})


def _templates(details: dict[str, Any]) -> Iterator[RenderableType]:
    if by_template := details.get("templates"):
        marks = {details["template"]: " (selected)"}
        yield _table("template", {name + marks.get(name, ""): values for name, values in by_template.items()})


def _labels(labels: dict[str, Any] | None) -> Iterator[RenderableType]:
    if labels is None:
        return
    yield Text(f"Answers that are no label: {labels['no_label']:.1%}.")
    if answered := labels.get("answered"):
        right = f", and {answered['precision']:.1%} of those were right" if answered["rows"] else ""
        yield Text(f"It answered {answered['share']:.1%} of the rows{right}.")
    lowest = sorted(labels["recall"].items(), key=lambda item: item[1])[:_LABELS_SHOWN]
    yield Text(f"Lowest recall: {', '.join(f'{label!r} {recall:.2f}' for label, recall in lowest)}.")
    for confusion in labels["confusions"][:_LABELS_SHOWN]:
        yield Text("{reference!r} was taken for {prediction!r}: {rows:,}.".format(**confusion))


def _predict_arguments(command: ArgumentParser) -> None:
    model_arguments(command)
    command.add_argument("text", nargs="?", metavar="TEXT", help="the prompt's column, or a JSON object of its columns")
    command.add_argument("--file", metavar="FILE", help="a data file of rows, or a .txt file with one TEXT a line")
    command.add_argument(
        "--image", action="append", default=[], metavar="PATH_OR_URL", help="beside TEXT; repeat it for several"
    )
    command.add_argument("--max-new-tokens", type=count_argument, default=256, metavar="N", help="default: 256")
    command.add_argument("--out", type=Path, metavar="FILE", help="a .parquet file for an embedder's vectors")
    command.add_argument(
        "--as", dest="role", choices=["query", "passage"], help="default: TEXT is a query, and a file holds passages"
    )
    command.add_argument(
        "--dimensions", type=count_argument, metavar="N", help="to which an embedder's vectors are cut"
    )
    precision_argument(command, _OWN_PRECISION)


def predict(arguments: Namespace) -> Output:
    options = _named(arguments, "file max_new_tokens out role dimensions dtype base trust_remote_code")
    found = api.predict(arguments.model, arguments.text, images=arguments.image, **options)
    return Output(found.model_dump(mode="json"), list(map(Verbatim, found.lines)))


def _export_arguments(command: ArgumentParser) -> None:
    model_arguments(command)
    command.add_argument("--out", required=True, metavar="DIR_OR_URL", help="{version} in it becomes the version")
    command.add_argument("--adapter", action="store_true", help="only the adapter, for vLLM's LoRA serving")
    command.add_argument(
        "--format",
        type=str.lower,
        choices=["safetensors", "gguf"],
        default="safetensors",
        help="gguf is for llama.cpp and Ollama",
    )
    command.add_argument("--quantize", metavar="TYPE", help="of a GGUF file, such as q8_0 or q4_k_m (default: none)")


def export(arguments: Namespace) -> Output:
    options = _named(arguments, "adapter format quantize base trust_remote_code")
    document = api.export(arguments.model, arguments.out, **options).content()
    return Output(document, _show_export(document))


def _show_export(document: dict[str, Any]) -> list[RenderableType]:
    what = f"version {document['version']} of {document['name']}" if document["version"] else "the model"
    return [
        Text(f"Exported {'the adapter of ' if document['kind'] == 'adapter' else ''}{what} to {document['out']}."),
        Text(f"To serve it{', from a local copy' if '://' in document['out'] else ''}: {document['serve_command']}"),
        *(_show_gguf(document) if document["kind"] == "gguf" else ()),
    ]


def _show_gguf(document: dict[str, Any]) -> Iterator[RenderableType]:
    yield Text(f"For Ollama: ollama create NAME --file {shlex.quote(document['out'] + '/Modelfile')}")
    if not (scores := document.get("scores")):
        yield Text("The file was not scored, which needs a working llama-server on the PATH.")
    elif not scores["rows"]:
        yield Text(
            "llama.cpp loads the file. It was not scored, since no run's greedy answers to held-out rows were found."
        )
    else:
        yield Text(
            "llama.cpp gives the model's own answer on {same_answers:,} of {rows:,} held-out rows.".format(**scores)
        )
        changes = {name: scores["file"][name] - own for name, own in scores["model"].items()}
        yield _table("metric", {"model": scores["model"], "file": scores["file"], "difference": changes})


COMMANDS = [
    Command("merge", "merge an adapter into its base, and verify the files", _merge_arguments, merge),
    Command(
        "evaluate", "score any model on a config's evaluation rows", _evaluate_arguments, evaluate, takes_overrides=True
    ),
    Command("predict", "ask a model in the format that it was trained on", _predict_arguments, predict),
    Command("export", "write a model's files for an inference server", _export_arguments, export),
]
