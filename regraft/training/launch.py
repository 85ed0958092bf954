"""The flow's side of training: starts the ranks, follows their progress, and starts leaner ones if memory runs out."""

import logging
import os
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from regraft.errors import OutOfMemoryError
from regraft.home import home
from regraft.models.base import Base
from regraft.objectives.interface import Objective
from regraft.processes.allocation import current_allocation
from regraft.processes.hostfile import processes_on_hosts
from regraft.processes.jobs import OnEvent, request_for, run_job, run_on, share_of_cores
from regraft.progress import progress
from regraft.records import Record
from regraft.runs.folder import checkpoint_path
from regraft.training.checkpoints import latest_checkpoint
from regraft.training.history import Step
from regraft.training.plan import Plan
from regraft.training.setup import Settled, Setup
from regraft.training.sizing import leaner

log = logging.getLogger(__name__)

RENDEZVOUS = "REGRAFT_RENDEZVOUS"
_TITLE, _TARGET = "Training", "regraft.training.rank:train_rank"


class TrainJob(Record):
    objective: Objective
    base: Base
    initial_adapter: Path
    data: Path
    plan: Plan
    setup: Setup
    checkpoints: Path
    history: Path
    lr_ratio: float = 1.0
    """LoRA+: B's learning rate, as a multiple of all else's."""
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
    all_settled: list[Settled] = []
    try:
        _follow_ranks(job.model_copy(update={"resume_from": latest}), all_settled.append, on_step)
    except OutOfMemoryError:
        ensure_trained(_leaner_job(job, all_settled[0] if all_settled else None), on_step)
    return False


def _leaner_job(job: TrainJob, used: Settled | None) -> TrainJob:
    longest, sequences, *_ = job.objective.row_sizes(job)
    if (remedy := leaner(job.setup, used, longest, sequences * job.plan.batch_size)) is None:
        raise OutOfMemoryError(
            f"Training ran out of memory even with activation checkpointing, on rows of up to {longest:,} tokens. "
            "Lower data.max_length, set model.quantization: nf4, or use train.zero: 3 with more GPUs or offload_param."
        ) from None
    log.warning("Training ran out of memory, and goes on with %s. The experiment is the same.", remedy[1])
    return job.model_copy(update={"setup": remedy[0]})


def _follow_ranks(job: TrainJob, on_settled: Callable[[Settled], None], on_step: Callable[[Step], None]) -> None:
    with progress(_TITLE) as show:

        def on_event(event: dict[str, Any]) -> None:
            if "step" not in event:
                return on_settled(Settled.model_validate(event))
            step = Step.model_validate(event)
            show(step.step, job.plan.steps, f"loss {step.loss:.4f}, {step.tokens / step.seconds:,.0f} tokens/s")
            return on_step(step)

        run_ranks(job, on_event)


def run_ranks(job: TrainJob, on_event: OnEvent) -> None:
    run_on_ranks(_TITLE, _TARGET, job, job.setup, on_event, job.setup.stall_minutes)


def run_on_ranks(
    title: str, target: str, job: Record, setup: Setup, on_event: OnEvent, stall_minutes: float | None = None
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
