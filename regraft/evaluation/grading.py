"""Adds to outcomes the scores that need more than the outcome: `reward`, `win_rate`, and models named as metrics."""

import tempfile
from collections.abc import Mapping
from pathlib import Path

from regraft.evaluation.eval_job import EvalJob
from regraft.evaluation.metrics import is_graded
from regraft.evaluation.results import Outcomes, VerdictCounts
from regraft.evaluation.rewards.records import Scorers
from regraft.records import Record, StoredRecord
from regraft.system.jobs import run_with_progress


class Answered(Record):
    role: str
    eval_job: EvalJob
    outcomes: Outcomes


class GradingJob(Record):
    scorers: Scorers
    metrics: list[str]
    models: list[Answered]
    rival: int
    """The one that `win_rate` is against."""
    out: Path


class Grades(StoredRecord):
    scores: list[dict[str, list[float]]]
    """For each model, by the metric's name in results."""
    verdicts: VerdictCounts | None


def grade(
    scorers: Scorers, metrics: list[str], models: list[Answered], rival: int
) -> tuple[list[Outcomes], VerdictCounts | None]:
    with tempfile.TemporaryDirectory(prefix="regraft-") as scratch:
        wanted, out = list(filter(is_graded, metrics)), Path(scratch, "grades.json")
        job = GradingJob(scorers=scorers, metrics=wanted, models=models, rival=rival, out=out)
        run_with_progress("Scoring the answers", "regraft.evaluation.grading_worker:grade_all", job)
        grades = Grades.load(out)
    return [_with(one.outcomes, scores) for one, scores in zip(models, grades.scores, strict=True)], grades.verdicts


def _with(outcomes: Outcomes, scores: Mapping[str, list[float]]) -> Outcomes:
    rows = [
        row.model_copy(update={"scores": {name: column[number] for name, column in scores.items()}})
        for number, row in enumerate(outcomes.rows)
    ]
    return outcomes.model_copy(update={"rows": rows})
