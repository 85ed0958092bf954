"""The flow's side of training: starts the ranks and follows their progress."""

import logging
import os
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

from regraft.models.base import Base
from regraft.processes.jobs import run_job
from regraft.progress import progress
from regraft.records import Record
from regraft.training.checkpoints import checkpoint_path, latest_checkpoint
from regraft.training.history import Step
from regraft.training.plan import Plan
from regraft.training.setup import Setup

log = logging.getLogger(__name__)

RENDEZVOUS = "REGRAFT_RENDEZVOUS"


class TrainJob(Record):
    base: Base
    initial_adapter: Path
    data: Path
    plan: Plan
    setup: Setup
    checkpoints: Path
    history: Path
    resume_from: Path | None = None


def ensure_trained(job: TrainJob, on_step: Callable[[Step], None] = lambda step: None) -> bool:
    """Trains from the latest intact checkpoint to the last step. Returns whether nothing was left to do."""
    latest = latest_checkpoint(job.checkpoints)
    if latest == checkpoint_path(job.checkpoints, job.plan.steps):
        return True
    if latest:
        log.info("Resuming from %s.", latest.name)
    with tempfile.TemporaryDirectory(prefix="regraft-") as scratch, progress("Training") as show:

        def on_event(event: dict[str, Any]) -> None:
            step = Step.model_validate(event)
            show(step.step, job.plan.steps, f"loss {step.loss:.4f}, {step.tokens / step.seconds:,.0f} tokens/s")
            on_step(step)

        environments = [
            rank_environment(job.setup, rank, Path(scratch, "rendezvous")) for rank in range(job.setup.ranks)
        ]
        resuming = job.model_copy(update={"resume_from": latest})
        run_job("Training", "regraft.training.rank:train_rank", resuming, on_event, environments)
    return False


def rank_environment(setup: Setup, rank: int, rendezvous: Path) -> dict[str, str]:
    """With these set, DeepSpeed asks for no MPI and nothing listens beyond loopback."""
    defaults = {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
    if setup.ranks > 1:
        defaults["OMP_NUM_THREADS"] = str(max(1, len(os.sched_getaffinity(0)) // setup.ranks))
    return {
        **{name: os.environ.get(name, value) for name, value in defaults.items()},
        "RANK": str(rank),
        "LOCAL_RANK": str(rank),
        "WORLD_SIZE": str(setup.ranks),
        "LOCAL_SIZE": str(setup.ranks),
        "DS_ACCELERATOR": setup.device,
        RENDEZVOUS: str(rendezvous),
    }
