"""Which objective a task, a config or a model belongs to. Objectives are named here, and imported when needed."""

from __future__ import annotations

import pkgutil
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING

from regraft.errors import InputError

if TYPE_CHECKING:
    from regraft.config import Config
    from regraft.data.rows import Fields
    from regraft.objectives.interface import Objective

OBJECTIVES = {
    "text": "regraft.objectives.sft:Supervised",
    "completion": "regraft.objectives.sft:Supervised",
    "chat": "regraft.objectives.sft:Supervised",
    "classification": "regraft.objectives.classification:Classification",
    "preference": "regraft.objectives.preference:Preference",
    "reward_model": "regraft.objectives.reward_model:RewardModel",
    "rl": "regraft.objectives.rl:Reinforcement",
    "document": "regraft.objectives.document:Documents",
    "embedding": "regraft.objectives.embedding:Embedding",
}
"""By the value of `task`. The first is the default."""
_STUDENTS = {
    OBJECTIVES["chat"]: "regraft.objectives.distillation:Distillation",
    OBJECTIVES["classification"]: "regraft.objectives.distillation.classifier:ClassifierStudent",
    OBJECTIVES["document"]: OBJECTIVES["document"],
}
"""What takes an objective's place when `distill` names a teacher."""


def objective_for(task: str) -> Objective:
    return load_objective(OBJECTIVES[task])


@cache
def load_objective(target: str) -> Objective:
    objective: Objective = pkgutil.resolve_name(target)()
    return objective


def all_objectives() -> list[Objective]:
    return list(map(load_objective, dict.fromkeys(OBJECTIVES.values())))


def default_objective() -> Objective:
    return objective_for(next(iter(OBJECTIVES)))


def stated_objective(config: Config) -> Objective | None:
    task = config.stated_task
    if not config.distill.has_a_teacher:
        return objective_for(task) if task else None
    if student := _STUDENTS.get(OBJECTIVES[task or "chat"]):
        return load_objective(student)
    raise InputError(f"distill has no effect on the task '{task}'. Remove it, or train a language model or classifier.")


def resolve_objective(config: Config, first_row: Callable[[], Fields]) -> Objective:
    """The data is looked at only if the config leaves it open."""
    if stated_objective(config) or config.data.prompt or config.data.text:
        return stated_objective(config) or default_objective()
    fields = first_row()
    return next((one for one in all_objectives() if one.recognises_row(fields, config.data)), default_objective())


def recognise_model(folder: Path, writes_text: bool = True) -> Objective | None:
    """For a model that regraft did not train. None for a plain language model."""
    return next((one for one in all_objectives() if one.recognises_model(folder, writes_text)), None)
