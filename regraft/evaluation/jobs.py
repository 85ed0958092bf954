"""The flow's side of evaluation. The models run in a child process."""

from pathlib import Path
from typing import Any

from regraft import folders
from regraft.config.schema import Auto, Dtype, EvaluateConfig, Metric
from regraft.data.summary import EVAL_ROWS, PreparedData
from regraft.models.base import Base
from regraft.models.card import PromptFormat
from regraft.models.jobs import MERGE_REPORT, MergeReport
from regraft.processes.jobs import run_job
from regraft.progress import progress
from regraft.records import Record, StoredRecord, digest

SCORES = "scores.json"


class Contestant(Record):
    """A model, and how it is asked. Each one reads the raw rows with its own tokenizer."""

    folder: Path
    trust_remote_code: bool
    prompt_format: PromptFormat
    new_tokens: list[str]


class EvaluationJob(Record):
    contestants: dict[str, Contestant]
    rows: Path
    limit: int | None
    metrics: list[Metric]
    max_length: int
    max_new_tokens: int | Auto
    dtype: Dtype
    out: Path


class Scores(StoredRecord):
    metrics: dict[str, dict[str, float]]
    """By contestant."""
    rows: dict[str, int]


class Advance(Record):
    done: int
    total: int
    note: str


def ensure_evaluated(settings: EvaluateConfig, data: PreparedData, base: Base, merged: Path, target: Path) -> bool:
    """Scores the merged files and the base on the same rows. Returns whether earlier scores were reused."""
    summary = data.summary
    defaults: list[Metric] = ["perplexity"] if summary.prompt_format.task == "text" else ["exact_match"]
    common: dict[str, Any] = {"trust_remote_code": base.trust_remote_code, "prompt_format": summary.prompt_format}

    def build(out: Path) -> None:
        job = EvaluationJob(
            contestants={
                "candidate": Contestant(folder=merged, new_tokens=summary.vocabulary.new_tokens, **common),
                "base": Contestant(folder=base.folder, new_tokens=[], **common),
            },
            rows=data.folder / EVAL_ROWS,
            limit=settings.limit,
            metrics=list(dict.fromkeys(["loss", *(defaults if settings.metrics is None else settings.metrics)])),
            max_length=summary.max_length,
            max_new_tokens=settings.max_new_tokens,
            dtype=MergeReport.load(merged / MERGE_REPORT).dtype,
            out=out,
        )
        with progress("Evaluating") as show:
            run_job("Evaluation", "regraft.evaluation.scoring:score_models", job, lambda event: show(*event.values()))

    key = digest(folders.content_digest(merged), base.pin.revision, summary.eval_digest, summary.max_length, settings)
    return folders.ensure(target, key, build)
