"""The flow's side of training: starts the processes, follows their progress, and retries if memory runs out."""

import logging
import os
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from regraft.errors import OutOfMemoryError
from regraft.models.base import Base
from regraft.objectives.interface import Objective
from regraft.records import Record
from regraft.runs.folder import checkpoint_path
from regraft.system.folders import home
from regraft.system.jobs import OnEvent, request_for, run_job, run_on, share_of_cores
from regraft.system.launchers import current_allocation, processes_on_hosts
from regraft.system.progress import progress
from regraft.training.checkpoints import Step, latest_checkpoint
from regraft.training.engine_setup import EngineSettings, EngineSetup
from regraft.training.memory import ActivationMemory, reduce_memory
from regraft.training.schedule import Plan

log = logging.getLogger(__name__)

RENDEZVOUS = "REGRAFT_RENDEZVOUS"
_TITLE, _TARGET = "Training", "regraft.training.worker:train_worker"


class TrainJob(Record):
    objective: Objective
    base: Base
    initial_adapter: Path
    data: Path
    plan: Plan
    setup: EngineSetup
    checkpoints: Path
    history: Path
    lr_ratio: float = 1.0
    """LoRA+: B's learning rate, as a multiple of all else's."""
    trains_all: bool = False
    """Whether this is full fine-tuning."""
    resume_from: Path | None = None
    settings: dict[str, Any] = {}
    """The objective's own."""
    pause_at: int | None = None
    """A step before the plan's last, at which to save and stop."""

    @property
    def last_step(self) -> int:
        return self.pause_at or self.plan.steps


def ensure_trained(job: TrainJob, on_step: Callable[[Step], None] = lambda step: None) -> bool:
    """Trains from the latest intact checkpoint to the last step. Returns whether nothing was left to do."""
    latest = latest_checkpoint(job.checkpoints)
    if latest == checkpoint_path(job.checkpoints, job.last_step):
        return True
    if latest:
        log.info("Resuming from %s.", latest.name)
    chosen: list[EngineSettings] = []
    try:
        _follow_workers(job.model_copy(update={"resume_from": latest}), chosen.append, on_step)
    except OutOfMemoryError:
        ensure_trained(_job_with_less_memory(job, chosen[0] if chosen else None), on_step)
    return False


def _job_with_less_memory(job: TrainJob, used: EngineSettings | None) -> TrainJob:
    longest, sequences, *_ = job.objective.row_sizes(job)
    if (remedy := reduce_memory(job.setup, used, longest, sequences * job.plan.batch_size)) is None:
        raise OutOfMemoryError(
            f"Training ran out of memory even with activation checkpointing, on rows of up to {longest:,} tokens. "
            "Lower data.max_length, set model.quantization: nf4, or use train.zero: 3 with more GPUs or offload_param."
        ) from None
    log.warning("Training ran out of memory, and goes on with %s. The experiment is the same.", remedy[1])
    return job.model_copy(update={"setup": remedy[0]})


def _follow_workers(
    job: TrainJob, on_settings: Callable[[EngineSettings], None], on_step: Callable[[Step], None]
) -> None:
    with progress(_TITLE) as show:

        def on_event(event: dict[str, Any]) -> None:
            if "step" not in event:
                return on_settings(EngineSettings.model_validate(event))
            step = Step.model_validate(event)
            figures = [
                f"{name} {value:z.4f}" for name, value in [("loss", step.loss), *(step.metrics or {}).items()][:2]
            ]
            show(step.step, job.plan.steps, ", ".join([*figures, f"{step.tokens / step.seconds:,.0f} tokens/s"]))
            return on_step(step)

        run_workers(job, on_event)


def run_workers(job: TrainJob, on_event: OnEvent) -> None:
    run_on_workers(_TITLE, _TARGET, job, job.setup, on_event, job.setup.stall_minutes)


def run_on_workers(
    title: str, target: str, job: Record, setup: EngineSetup, on_event: OnEvent, stall_minutes: float | None = None
) -> None:
    allocation = current_allocation()
    shared_folder = home("jobs") if setup.hosts or allocation else None
    with tempfile.TemporaryDirectory(prefix="regraft-", dir=shared_folder, ignore_cleanup_errors=True) as scratch:
        common = {RENDEZVOUS: str(Path(scratch, "rendezvous"))}
        if shared_folder is None:
            environments = [common | local_rank(rank, setup.ranks) for rank in range(setup.ranks)]
            return run_job(title, target, job, on_event, environments, stall_minutes)
        request = request_for(target, job)
        start = allocation.processes if allocation else partial(processes_on_hosts, setup.hosts, Path(scratch))
        with start(request, common) as processes:
            return run_on(processes, title, request, on_event, stall_minutes)


def local_rank(rank: int, ranks: int) -> dict[str, str]:
    """With these set, DeepSpeed asks for no MPI and nothing listens beyond loopback."""
    interfaces = {name: os.environ.get(name, "lo") for name in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME")}
    place = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": ranks, "LOCAL_SIZE": ranks}
    return interfaces | share_of_cores(ranks) | {name: str(number) for name, number in place.items()}


class MemorySurvey(Record):
    """What a process finds with the model loaded, before any step. Memory is in bytes, and weights are counted."""

    device_type: str
    setup: EngineSetup
    in_use: float
    free: float
    weight_bytes: int
    frozen: int
    trained: int
    trains_all: bool = False
    embedding_matrix: int
    activation_memory: ActivationMemory
    chunked_logits: bool
    chunk: int
    """The labels whose logits are then held at once."""
    longest_row: int
    heaviest_step: int
    step_tokens: int
    """That the heaviest step computes, on all processes."""
    step_labels: int

    @property
    def available(self) -> float:
        return self.in_use + self.free


class TimingJob(Record):
    training: TrainJob
    warm_up: list[int]
    timed: list[int]
    """The numbers of the run's steps whose batches are taken."""


class Timing(Record):
    engine_settings: EngineSettings
    tokens_per_second: float
    peak_memory: int
    loss: float


def survey(job: TrainJob) -> MemorySurvey:
    events: list[dict[str, Any]] = []
    run_on_workers("Measuring the model", "regraft.training.worker:survey_worker", job, job.setup, events.append)
    return MemorySurvey.model_validate(events[0])


def time_steps(job: TimingJob) -> Timing:
    events: list[dict[str, Any]] = []
    run_on_workers("The trial", "regraft.training.worker:time_worker", job, job.training.setup, events.append)
    return Timing.model_validate(events[0])
