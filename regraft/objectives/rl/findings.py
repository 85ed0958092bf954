"""What a run tells beside its scores: some of its samples, and why it has learnt nothing if that is so."""

from __future__ import annotations

import csv
import io
from collections.abc import Mapping, Sequence
from pathlib import Path
from statistics import fmean
from typing import TYPE_CHECKING

from regraft.objectives.interface import Findings, RowTable
from regraft.records import write_atomically
from regraft.system.spreadsheet import for_a_spreadsheet
from regraft.training.checkpoints import read_history
from regraft.training.launch import TrainJob

if TYPE_CHECKING:
    from regraft.objectives.rl.sampling import Group
    from regraft.runs.run import Run

SAMPLES = "samples.csv"
_HEADER = ["step", "prompt", "answer", "reward"]
_STEPS_KEPT, _LONGEST_CELL = 10, 20_000
_NO_CHOICE = 0.01
"""An entropy at which the samples are all but the same."""


class SampleLog:
    """Of the first step, the last and some between: the best and the worst answer of one group."""

    def __init__(self, job: TrainJob) -> None:
        self._file, self._steps = job.history.with_name(SAMPLES), job.plan.steps
        self._unsaved: list[list[str]] = []

    def add(self, batch: Sequence[Group]) -> None:
        group = max(batch, key=lambda group: group.spread > 0)
        if group.step in (1, self._steps) or group.step % -(-self._steps // _STEPS_KEPT) == 0:
            ordered = sorted(group.rollouts, key=lambda one: (one.reward is None, -(one.reward or 0)))
            for one in (ordered[0], ordered[-1]):
                texts = group.question[-_LONGEST_CELL:], one.text[:_LONGEST_CELL]
                self._unsaved.append([str(group.step), *texts, "" if one.reward is None else f"{one.reward:.3f}"])

    def save(self) -> None:
        """Over those of any steps that a resumed run has repeated."""
        if self._unsaved:
            earlier = [row for row in _read(self._file) if int(row[0]) < int(self._unsaved[0][0])]
            write_atomically(self._file, for_a_spreadsheet([_HEADER, *earlier, *self._unsaved]))
            self._unsaved = []


def _read(file: Path) -> list[list[str]]:
    return (
        list(csv.reader(io.StringIO(file.read_bytes().decode("utf-8-sig"), newline="")))[1:] if file.is_file() else []
    )


def why_nothing_is_learnt(steps: Sequence[Mapping[str, float]]) -> str | None:
    """From the steps' metrics. None if the rewards within any group have differed."""
    if not steps or any(step["flat_groups"] < 1 for step in steps):
        return None
    return f"The model is learning nothing: in {len(steps):,} steps, no group's rewards have differed. {_cause(steps)}"


def _cause(steps: Sequence[Mapping[str, float]]) -> str:
    if not (rewards := [step["reward"] for step in steps if "reward" in step]):
        return "No answer got a reward. Check that the functions return numbers, and that a judge's scores can be read."
    if fmean(step["entropy"] for step in steps) < _NO_CHOICE:
        return "The samples of a prompt are all the same. Raise rl.temperature."
    alike = f"The answers differ, but those to one prompt all score alike, {fmean(rewards):.3g} on average."
    if all(step["cut_short"] == 1 for step in steps):
        return f"{alike} None of them ended in time, so try a higher rl.max_new_tokens, or a finer reward."
    return f"{alike} If that is low, give partial credit or fine-tune first. If it is high, use harder prompts."


def findings(run: Run) -> Findings:
    steps, file = [step.metrics or {} for step in read_history(run.folder.history)], run.folder.root / SAMPLES
    rewards, nothing = [step["reward"] for step in steps if "reward" in step], why_nothing_is_learnt(steps)
    sentences, tenth = [nothing] if nothing else [], max(1, len(rewards) // 10)
    if rewards and not nothing:
        sentences.append(
            f"The samples' mean reward went from {fmean(rewards[:tenth]):.3g} in the first tenth of the steps to "
            f"{fmean(rewards[-tenth:]):.3g} in the last. In {fmean(step['flat_groups'] for step in steps):.0%} of the "
            "groups all answers scored alike, which teaches nothing."
        )
    about = f"The best and the worst answer to one prompt, at some steps. {SAMPLES} in the run's folder has them too."
    table = RowTable("Samples of training", about, [name.capitalize() for name in _HEADER], _read(file))
    figures = {"learnt_nothing": nothing} if nothing else {}
    return Findings(figures, "Rewards", sentences, [table] if table.rows else [], [file] if table.rows else [])
