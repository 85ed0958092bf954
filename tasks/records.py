"""The tasks that write a run down, in its folder and in MLflow."""

from prefect.client.orchestration import get_client
from prefect.runtime import flow_run

from regraft.runs.provenance import record_provenance
from regraft.runs.result import Result, collect_result
from regraft.runs.run import Run
from regraft.tasks.base import note_reuse, regraft_task, reused_tasks
from regraft.tracking.tracker import Tracker, flatten
from regraft.training.history import read_history


@regraft_task
def open_run(run: Run) -> Tracker:
    with get_client(sync_client=True) as prefect:  # One name finds the run in Prefect, in MLflow and on disk.
        prefect.update_flow_run(flow_run.id, name=run.name)
    config_is_unchanged = record_provenance(run)
    tracker = Tracker(run.config.name, run.name)
    task = run.data.summary.prompt_format.task
    resolved = {"task": task, "base_revision": run.base.pin.revision, "steps": run.plan.steps, "lr": run.plan.lr}
    counts = run.data.summary.counts.model_dump()
    tracker.log_params(flatten(run.config.shareable()) | flatten({"data": counts, "resolved": resolved}))
    tracker.log_file(run.folder.config)
    # config.yaml is resolve_config's output, but has no place until the run has a name.
    note_reuse(config_is_unchanged, "resolve_config")
    return tracker


@regraft_task
def record_result(run: Run, tracker: Tracker) -> Result:
    folder = run.folder
    result = collect_result(run, tracker.run_id, cached=list(reused_tasks.get([])))
    result.save(folder.result)
    metrics = {f"{model}/{name}": value for model, scores in result.metrics.items() for name, value in scores.items()}
    metrics |= {f"merge/{name}": value for name, value in result.merge.items() if isinstance(value, float)}
    tracker.log_steps(read_history(folder.history))
    tracker.log_metrics(metrics, step=run.plan.steps)
    tracker.log_folder(folder.adapter)
    tracker.log_folder(folder.eval)
    tracker.log_file(folder.result)
    tracker.end("FINISHED")
    return result
