"""The flow's side of surveying a run's memory and of timing its steps."""

from typing import Any

from regraft.records import Record
from regraft.training.launch import TrainJob, run_on_ranks
from regraft.training.setup import Settled, Setup
from regraft.training.sizing import Appetite


class Survey(Record):
    """What a rank finds with the model loaded, before any step. Memory is in bytes, and weights are counted."""

    device_type: str
    setup: Setup
    in_use: float
    free: float
    weight_bytes: int
    frozen: int
    trained: int
    table: int
    """The weights of an embedding table."""
    appetite: Appetite
    chunked_logits: bool
    chunk: int
    """The labels whose logits are then held at once."""
    longest_row: int
    heaviest_step: int
    step_tokens: int
    """That the heaviest step computes, on all ranks."""
    step_labels: int

    @property
    def room(self) -> float:
        return self.in_use + self.free


class TimingJob(Record):
    training: TrainJob
    warm_up: list[int]
    timed: list[int]
    """The numbers of the run's steps whose batches are taken."""


class Timing(Record):
    settled: Settled
    tokens_per_second: float
    peak_memory: int
    loss: float


def survey(job: TrainJob) -> Survey:
    events: list[dict[str, Any]] = []
    run_on_ranks("Measuring the model", "regraft.training.measuring:survey_rank", job, job.setup, events.append)
    return Survey.model_validate(events[0])


def time_steps(job: TimingJob) -> Timing:
    events: list[dict[str, Any]] = []
    run_on_ranks("The trial", "regraft.training.measuring:time_rank", job, job.training.setup, events.append)
    return Timing.model_validate(events[0])
