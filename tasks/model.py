"""The tasks that make the model. Each leaves one folder, in the run's or in the cache."""

import logging
from collections.abc import Callable

from regraft.lora.start import describe_loss, read_start
from regraft.models.jobs import PARAMETER_COUNTS, ParameterCounts, ensure_initial_adapter
from regraft.runs.run import Run
from regraft.runs.steps import ensure_merged
from regraft.scheduling.mirror import Mirror
from regraft.tasks.base import note_reuse, regraft_task
from regraft.tracking.tracker import Tracker, flatten
from regraft.training.checkpoints import ensure_final_adapter
from regraft.training.history import Step
from regraft.training.launch import ensure_trained

log = logging.getLogger(__name__)


@regraft_task
def prepare_adapter(run: Run, tracker: Tracker) -> None:
    note_reuse(ensure_initial_adapter(run.adapter_job))
    counts = ParameterCounts.load(run.folder.initial_adapter / PARAMETER_COUNTS)
    share = counts.trainable / counts.total
    log.info("%s", f"Adapter: {counts.trainable:,} trainable parameters of {counts.total:,} ({share:.2%}).")
    if loss := describe_loss(read_start(run.folder.initial_adapter).kept):
        log.warning("The continued adapter is shrunk. %s", loss)
    tracker.log_params(flatten({"parameters": counts.content()}))


def run_extra_steps(run: Run) -> None:
    """Each of the objective's is a task of its own."""
    for name, step in run.objective.extra_steps(run).items():
        _extra_step.with_options(name=name, task_run_name=name)(run, step)


@regraft_task
def _extra_step(run: Run, step: Callable[[], bool]) -> None:
    note_reuse(run.is_trained or step())


@regraft_task
def train(run: Run, tracker: Tracker, mirror: Mirror | None) -> None:
    def on_step(step: Step) -> None:
        if mirror:
            mirror.require_lock()
        tracker.log_step(step)

    note_reuse(run.is_trained or ensure_trained(run.train_job, on_step))


@regraft_task
def find_latest_checkpoint(run: Run) -> None:
    note_reuse(ensure_final_adapter(run.folder.checkpoints, run.plan.steps, run.folder.adapter))


@regraft_task
def merge(run: Run) -> None:
    note_reuse(ensure_merged(run))
