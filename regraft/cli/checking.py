"""`regraft check`: what the data and the run will be like, before any weights are loaded."""

import logging
from collections.abc import Iterator
from functools import partial
from typing import TYPE_CHECKING, Any

from rich.console import RenderableType
from rich.text import Text

from regraft.cli import display
from regraft.config import Config
from regraft.data import profile
from regraft.data.embedding.groups import GroupStore
from regraft.data.store import TokenStore
from regraft.models.tokenizer import load_tokenizer
from regraft.runs.run import Run, rehearse
from regraft.runs.samples import shown_rows
from regraft.search.engine.forecast import forecast_memory

if TYPE_CHECKING:
    from regraft.models.tokenizer import Tokenizer

log = logging.getLogger(__name__)

_BAR, _LABELS_SHOWN = 40, 3


def check_config(config: Config, show: int) -> tuple[dict[str, Any], list[RenderableType]]:
    run = _rehearsed(config)
    summary = run.data.summary
    for warning in summary.warnings:
        log.warning("%s", warning)
    tokenizer = load_tokenizer(run.adapter_job.tokenizer, run.base.trust_remote_code, summary.vocabulary.new_tokens)
    document = {
        "config": run.config.shareable() | {"task": summary.prompt_format.task},
        "data": summary.counts.model_dump(),
        "profile": _profile(run, tokenizer),
        "plan": {"run": run.name, "steps": run.plan.steps, "lr": run.plan.lr},
        "memory": forecast_memory(run).model_dump(),
        "warnings": summary.warnings,
        "examples": shown_rows(run, show),
    }
    return document, [*display.check(document, tokenizer), *_findings(document)]


def _rehearsed(config: Config) -> Run:
    if not config.lora.parents:  # Only they can need MLflow, which takes seconds to import.
        return rehearse(config)
    from regraft.scheduling.intake import rehearse_intake, take_in

    return rehearse_intake(config, take_in(config))


def _profile(run: Run, tokenizer: "Tokenizer") -> dict[str, Any]:
    """An embedder's texts become tokens only as they are drawn, so it has no lengths."""
    if run.base.headless:
        duplicates = profile.count_duplicates(GroupStore(run.data.folder).row_ids())
        return {"duplicate_rows": duplicates, "lengths": [], "labels": None}
    store, decode = TokenStore(run.data.folder), partial(tokenizer.decode, skip_special_tokens=True)
    return {
        "duplicate_rows": profile.count_duplicates(store.row_ids()),
        "lengths": [one.model_dump() for one in profile.length_histogram(store)],
        "labels": profile.label_balance(store, lambda ids: str(decode(ids)).strip()),
    }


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
    where = "a GPU's" if memory["device"] == "cuda" else "a rank's"
    needs = f"Training needs about {memory['needed'] / 2**30:.1f} GiB of {where} {memory['available'] / 2**30:.1f}."
    remedy = " Use model.quantization: nf4, train.zero: 3 with more GPUs, or a smaller base."
    yield Text(needs + remedy, style="bold yellow") if memory["needed"] > memory["available"] else Text(needs)


def _histogram(bins: list[dict[str, int]]) -> Iterator[Text]:
    most = max((one["sequences"] for one in bins), default=0)
    for one in bins:
        bar = "#" * -(-_BAR * one["sequences"] // most)
        yield Text(f"{one['shortest']:>7,} to {one['longest']:<7,} tokens {one['sequences']:>9,} {bar}")
