"""The flow's side of running models over rows. Outcomes are cached by content, so no model sits an exam twice."""

import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import regraft
from regraft import folders
from regraft.config.types import Auto
from regraft.data.eval_rows import RowSet
from regraft.evaluation.contestant import Contestant
from regraft.evaluation.exams import Exam
from regraft.evaluation.labels import LABEL_METRICS
from regraft.evaluation.outcomes import Outcomes
from regraft.evaluation.placement import SHARE, count_processes
from regraft.models.card import PromptFormat
from regraft.processes.jobs import run_job, share_of_cores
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
        return folders.cache_entry("outcomes", self.key)

    def outcomes(self) -> Outcomes:
        return Outcomes.load(self.folder / OUTCOMES)


class ScoringJob(Record):
    sittings: list[Sitting]
    shares: int
    scratch: Path

    def part(self, sitting: Sitting, share: int) -> Path:
        return self.scratch / f"{sitting.key}-{share}.json"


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
    if not missing:
        return
    environments = shares_for([sitting.contestant for sitting in missing.values()])
    with tempfile.TemporaryDirectory(prefix="regraft-") as scratch, progress("Evaluation") as show:
        job = ScoringJob(sittings=[*missing.values()], shares=len(environments), scratch=Path(scratch))

        def on_event(event: dict[str, Any]) -> None:
            show(*event.values())
            for key, sitting in list(missing.items()):  # Each is kept at once, in case a later one fails.
                if _keep_if_whole(job, sitting):
                    del missing[key]

        run_job("Evaluation", "regraft.evaluation.worker:sit_all", job, on_event, environments)


def _keep_if_whole(job: ScoringJob, sitting: Sitting) -> bool:
    files = [job.part(sitting, share) for share in range(job.shares)]
    if not all(file.exists() for file in files):
        return False
    parts = list(map(Outcomes.load, files))
    whole = parts[0].model_copy(update={"rows": [row for part in parts for row in part.rows]})
    with folders.locked(sitting.folder):
        folders.ensure(sitting.folder, sitting.key, lambda out: whole.save(out / OUTCOMES))
    return True


def shares_for(contestants: Sequence[Contestant]) -> list[dict[str, str]]:
    """The environment of each process that is to run them."""
    shares = count_processes(contestants)
    return [{SHARE: str(share), **share_of_cores(shares)} for share in range(shares)]


def run_with_progress(title: str, target: str, job: Record, environments: Sequence[dict[str, str]] = ({},)) -> None:
    with progress(title) as show:
        run_job(title, target, job, lambda event: show(*event.values()), environments)
