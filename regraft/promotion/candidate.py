"""What a run hands to the gate and the registry."""

from dataclasses import dataclass
from typing import Any

from regraft.config.judging import GateConfig
from regraft.evaluation.exams import Exam
from regraft.models.base import Base
from regraft.models.card import Origin
from regraft.runs.folder import RunFolder


@dataclass(frozen=True)
class Candidate:
    """A run's merged model, and how it is to be judged."""

    origin: Origin
    folder: RunFolder
    base: Base
    exams: list[Exam]
    gate: GateConfig
    config: dict[str, Any]
    """For its lineage."""
