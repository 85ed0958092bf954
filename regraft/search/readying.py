"""Makes what a trial's training starts from. In a flow, each of these is a task."""

from regraft.evaluation.embedding.jobs import ensure_mined
from regraft.models.base import fetch_weights
from regraft.models.jobs import ensure_initial_adapter
from regraft.runs.run import Run


def ready_for_training(run: Run) -> None:
    fetch_weights(run.base)
    ensure_initial_adapter(run.adapter_job)
    if run.mining_job:
        ensure_mined(run.mining_job)
