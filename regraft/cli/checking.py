"""`regraft check`: what the data and the run will be like, before any weights are loaded."""

import logging
from collections.abc import Iterator
from typing import Any

from rich.console import RenderableType
from rich.text import Text

from regraft.cli import display
from regraft.config import Config
from regraft.models.tokenizer import load_tokenizer
from regraft.runs.validation import validate
from regraft.search.engine.forecast import forecast_memory

log = logging.getLogger(__name__)

_BAR, _LABELS_SHOWN = 40, 3


def check_config(config: Config, show: int) -> tuple[dict[str, Any], list[RenderableType]]:
    run = validate(config)
    summary = run.data.summary
    for warning in summary.warnings:
        log.warning("%s", warning)
    tokenizer = load_tokenizer(run.adapter_job.tokenizer, run.base.trust_remote_code, summary.vocabulary.new_tokens)
    preview = run.objective.preview(run, tokenizer, show)
    document = {
        "config": run.config.shareable() | {"task": config.task or summary.prompt_format.task},
        "data": summary.counts.model_dump(),
        "profile": preview.profile,
        "plan": {"run": run.name, "steps": run.plan.steps, "lr": run.plan.lr},
        "memory": forecast_memory(run).model_dump(),
        "warnings": summary.warnings,
        "examples": preview.examples,
    }
    return document, [*display.check(document, preview), *_findings(document)]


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


def _histogram(bins: list[dict[str, int]]) -> Iterator[Text]:
    most = max((one["sequences"] for one in bins), default=0)
    for one in bins:
        bar = "#" * -(-_BAR * one["sequences"] // most)
        yield Text(f"{one['shortest']:>7,} to {one['longest']:<7,} tokens {one['sequences']:>9,} {bar}")
