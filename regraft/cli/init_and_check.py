"""`init` writes a first config for a data file, and `check` shows what a config would train."""

import json
import logging
import os
import re
from argparse import ArgumentParser, Namespace
from collections.abc import Iterator, Sequence
from dataclasses import asdict, replace
from pathlib import Path, PurePosixPath
from typing import TYPE_CHECKING, Any

import jinja2
from rich.console import RenderableType
from rich.text import Text

from regraft.cli.common import Command, Output, Verbatim, config_arguments, count_argument
from regraft.config.loading import load_config
from regraft.config.overrides import escape_references
from regraft.config.schema.training import DataConfig
from regraft.config.yaml_text import map_text
from regraft.errors import InputError
from regraft.objectives.interface import Calls, ColumnChoice, FirstConfig, Preview
from regraft.objectives.registry import all_objectives
from regraft.redaction import redact
from regraft.system.folders import user_path, using_cache

if TYPE_CHECKING:
    from regraft.data.readers import DataFile

log = logging.getLogger(__name__)

_SIZE_HINT = "image_size: 512   # the longest side in pixels; fewer are faster, and more read small print"
_BF16 = "This CPU multiplies in bf16, so train.precision: bf16 should train faster. The merged model is then bf16 too."
_BAR, _LABELS_SHOWN = 40, 3


def _init_arguments(command: ArgumentParser) -> None:
    command.add_argument("data", metavar="DATA", help="a file, folder, glob or URL")
    command.add_argument("--out", type=Path, metavar="FILE", help="a new file (default: DATA's name, with .yaml)")
    command.add_argument("--base", metavar="MODEL", help="a hub id or folder (default: a small model for the task)")
    command.add_argument(
        "--input", action="append", default=[], metavar="COLUMN", help="what the model is given; repeat it for several"
    )
    command.add_argument(
        "--target", metavar="COLUMN", help="what it answers: a column, or a path such as answers.text.0"
    )


@using_cache()
def init(arguments: Namespace) -> Output:
    stated = ColumnChoice([name.strip() for names in arguments.input for name in names.split(",")], arguments.target)
    document = _write_config(arguments.data, arguments.out, arguments.base, stated)
    for line in _explained(ColumnChoice(**document["columns"])) if document["columns"] else ():
        log.info("%s", line)
    message = "Wrote %s. Next, 'regraft check' it to see what is trained, and 'regraft run' it."
    log.info(message, document["config_file"])
    return Output(document, [Verbatim(document["text"].rstrip())])


def _explained(choice: ColumnChoice) -> Iterator[str]:
    def listed(names: list[str]) -> str:
        return ", ".join(map(repr, names))

    answer = f"learns to answer with {choice.target!r}" if choice.target else "learns to write such text"
    yield f"The model is given {listed(choice.inputs)}, and {answer}."
    if choice.other_inputs:
        yield f"It could also be given {listed(choice.other_inputs)}. Choose with --input."
    if choice.other_targets:
        yield f"The answer could also be {listed(choice.other_targets)}. Choose with --target."


def _write_config(data: str, out: Path | None, base: str | None, stated: ColumnChoice) -> dict[str, Any]:
    if redact(data) != data:
        raise InputError("DATA holds a secret, which would be written into the config. Download the file first.")
    is_local = "://" not in data
    found = _guess(str(user_path(data).absolute()) if is_local else data, stated, base)
    name = _name_for(out.name if out else data)
    out = out or Path(f"{name}.yaml")
    text = _template().render(
        name=name,
        base=_from(out, base) if base and user_path(base).is_dir() else base or found.base,
        train=_from(out, data) if is_local else data,
        guess=found,
    )
    try:
        with out.open("x", encoding="utf-8") as file:
            file.write(text)
    except (FileExistsError, FileNotFoundError) as error:
        raise InputError(f"Cannot write {out}: {error.strerror}. Name a new file with --out.") from None
    return {
        "config_file": str(out.absolute()),
        "task": found.task,
        "columns": found.columns and asdict(found.columns),
        "text": text,
        "config": load_config(out).shareable(),
    }


def _guess(source: str, stated: ColumnChoice, base: str | None) -> FirstConfig:
    """The default objective comes last, since it makes something of any table."""
    from regraft.data.readers import rows_of
    from regraft.data.sources import find_files
    from regraft.images.processors import SMALL_IMAGE_MODEL

    named = [name for name in (*stated.inputs, stated.target) if name]
    if not named and (
        found := next(filter(None, (one.first_config_of_files(source) for one in all_objectives())), None)
    ):
        return found
    file = find_files(source, "train", "DATA", columns=named)[0]
    (default, *others), fields = all_objectives(), next(rows_of(file)).fields
    fitting = (one for one in others if not named and one.recognises_row(fields, DataConfig()))
    objective = next(fitting, default)
    file = _with_any_images(file, stated) if objective.takes_images else file
    found = objective.first_config(file, stated)
    if file.image_sides:
        return replace(found, base=SMALL_IMAGE_MODEL, hints=[*found.hints, _SIZE_HINT])
    return next(filter(None, (one.better_first_config(found, file, base) for one in others)), found)


def _with_any_images(file: "DataFile", stated: ColumnChoice) -> "DataFile":
    """If `--input` names only text, that alone is read."""
    from regraft.data.image_rows import image_column, with_images

    column = image_column(file, stated.inputs)
    if stated.inputs and not column:
        return file
    return with_images(file, column, has_templates=bool(stated.inputs or stated.target))


def _name_for(path: str) -> str:
    stem = PurePosixPath(path.partition("?")[0]).name.partition(".")[0]
    return re.sub(r"\W+", "-", stem.lower(), flags=re.ASCII).strip("-")[:100] or "model"


def _from(config: Path, path: str) -> str:
    """A config's paths start at its folder."""
    own = user_path(path)
    return str(own) if own.is_absolute() else os.path.relpath(own.absolute(), config.absolute().parent.resolve())


def _template() -> jinja2.Template:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("regraft.cli", ""), trim_blocks=True, keep_trailing_newline=True
    )
    environment.filters["quoted"] = lambda text: json.dumps(map_text(text, escape_references), ensure_ascii=False)
    return environment.get_template("first_config.jinja")


def _check_arguments(command: ArgumentParser) -> None:
    config_arguments(command)
    command.add_argument(
        "--show", type=count_argument, default=3, metavar="N", help="training rows to show (default: 3)"
    )


@using_cache()
def check(arguments: Namespace) -> Output:
    config = load_config(arguments.configs, arguments.overrides)
    from regraft.data.changes import describe_untrained, untrained_labels
    from regraft.models.tokenizer import load_tokenizer
    from regraft.runs.validation import RunInputs
    from regraft.search.memory_estimate import forecast_memory
    from regraft.system.hardware import cpu_has_bf16, gpu_count

    inputs = RunInputs(config, needs_mlflow=False).dry_run
    run = inputs.validate()
    summary = run.data.summary
    warnings = [*inputs.completed.warnings, *summary.warnings]
    warnings += describe_untrained(untrained_labels(inputs.snapshot))
    for warning in warnings:
        log.warning("%s", warning)
    tokenizer = load_tokenizer(run.adapter_job.tokenizer, run.base.trust_remote_code, summary.vocabulary.new_tokens)
    preview = run.objective.preview(run, tokenizer, arguments.show)
    kind = run.kind.summary() if run.kind else {}
    document = {
        "config": run.config.shareable() | {"task": run.task},
        "data": summary.counts.model_dump(),
        "profile": preview.profile,
        "plan": {"run": run.name, "steps": run.plan.steps, "lr": run.plan.lr, **kind},
        "memory": forecast_memory(run).model_dump(),
        "warnings": warnings,
        "suggestions": [_BF16] if run.plan.precision == "auto" and cpu_has_bf16() and not gpu_count() else [],
        "examples": preview.examples,
    }
    calls = inputs.completed.calls
    document |= {"calls": [one._asdict() for one in calls]} if calls else {}
    return Output(document, [*_show_plan(document, preview), *_findings(document), *_show_calls(calls)])


def _show_calls(calls: Sequence[Calls]) -> Iterator[Text]:
    yield from (Text(one.in_words(), style="bold") for one in calls)
    if any(one.new for one in calls):
        yield Text("None has been made. Above, stand-ins take the place of the new replies, so the run will differ.")


def _show_plan(document: dict[str, Any], preview: Preview) -> list[RenderableType]:
    data, plan = document["data"], document["plan"]
    return [
        *preview.lines,
        Text(
            f"Task {document['config']['task']}: {data['train_rows']:,} rows to train on, {data['eval_rows']:,} to "
            f"evaluate on, {data['dropped_rows']:,} dropped, {data['truncated_rows']:,} truncated."
        ),
        Text(f"{data['train_tokens']:,} training tokens, {preview.about_tokens}."),
        Text(f"The run {plan['run']} takes {plan['steps']:,} steps at a peak learning rate of {plan['lr']:g}."),
        *([Text(plan["kind_reason"])] if "kind" in plan else []),
    ]


def _findings(document: dict[str, Any]) -> Iterator[Text]:
    found, memory = document["profile"], document["memory"]
    yield from _histogram(found["lengths"])
    yield Text(
        f"Training rows that repeat another: {found['duplicate_rows']:,}. "
        f"Evaluation rows whose prompt is trained on: {document['data']['overlapping_rows']:,}."
    )
    if labels := found["labels"]:
        counts = [f"{label!r} {rows:,}" for label, rows in labels.items()]
        shown = counts if len(counts) <= 2 * _LABELS_SHOWN else [*counts[:_LABELS_SHOWN], "…", *counts[-_LABELS_SHOWN:]]
        yield Text(f"{len(labels):,} labels, by their rows: {', '.join(shown)}.")
    kind, needed, free = "GPU memory" if memory["device"] == "cuda" else "memory", memory["needed"], memory["available"]
    needs = (
        f"Training needs about {needed / 2**30:.1f} GiB of {kind} in each process; {free / 2**30:.1f} GiB is available."
    )
    remedy = " Use model.quantization: nf4, train.zero: 3 with more GPUs, or a smaller base."
    yield Text(needs + remedy, style="bold yellow") if needed > free else Text(needs)
    yield from map(Text, document["suggestions"])


def _histogram(bins: list[dict[str, int]]) -> Iterator[Text]:
    most = max((one["sequences"] for one in bins), default=0)
    for one in bins:
        bar = "#" * -(-_BAR * one["sequences"] // most)
        yield Text(f"{one['shortest']:>7,} to {one['longest']:<7,} tokens {one['sequences']:>9,} {bar}")


COMMANDS = [
    Command("init", "write a first config for a data file", _init_arguments, init),
    Command(
        "check", "validate the config and data, and show what is trained", _check_arguments, check, takes_overrides=True
    ),
]
