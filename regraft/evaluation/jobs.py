"""The flow's side of running models over rows. Outcomes are cached by content, so no model sits an exam twice."""

from collections.abc import Sequence
from pathlib import Path

import regraft
from regraft import folders
from regraft.config.types import Auto
from regraft.data.eval_rows import RowSet
from regraft.evaluation.contestant import Contestant
from regraft.evaluation.exams import Exam
from regraft.evaluation.labels import LABEL_METRICS
from regraft.evaluation.outcomes import Outcomes
from regraft.home import home
from regraft.models.card import PromptFormat
from regraft.processes.jobs import run_job
from regraft.progress import progress
from regraft.records import Record, digest

OUTCOMES = "outcomes.json"


class Sitting(Record):
    """One model on one set of rows in one format."""

    contestant: Contestant
    set_name: str | None
    rows: RowSet
    prompt_format: PromptFormat
    limit: int | None
    max_length: int
    max_new_tokens: int | Auto | None
    """None when no metric needs answers."""
    labels: list[str] | None
    """Those beyond the rows' own. None when no metric needs labels."""
    chooses: bool

    @property
    def key(self) -> str:
        settings = self.model_dump(exclude={"contestant", "set_name", "rows"})
        return digest(regraft.__version__, self.contestant.content, self.contestant.dtype, self.rows.digest, settings)

    @property
    def folder(self) -> Path:
        return home("cache", "outcomes") / self.key[:24]

    def outcomes(self) -> Outcomes:
        return Outcomes.load(self.folder / OUTCOMES)


class ScoringJob(Record):
    sittings: list[Sitting]


class Advance(Record):
    done: int
    total: int
    note: str


def plan_sitting(contestant: Contestant, exam: Exam, prompt_format: PromptFormat) -> Sitting:
    return Sitting(
        contestant=contestant,
        set_name=exam.name,
        rows=exam.rows,
        prompt_format=prompt_format,
        limit=exam.limit,
        max_length=exam.max_length,
        max_new_tokens=exam.max_new_tokens if exam.needs("answers") else None,
        labels=exam.labels if LABEL_METRICS.intersection(exam.metrics) else None,
        chooses=exam.needs("choices"),
    )


def ensure_sat(sittings: Sequence[Sitting]) -> None:
    missing = {sitting.key: sitting for sitting in sittings if folders.find_damage(sitting.folder)}
    if missing:
        run_with_progress("Evaluation", "regraft.evaluation.scoring:sit_all", ScoringJob(sittings=[*missing.values()]))


def run_with_progress(title: str, target: str, job: Record) -> None:
    with progress(title) as show:
        run_job(title, target, job, lambda event: show(*event.values()))
