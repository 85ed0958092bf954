"""The tasks that write a run down, in its folder and in MLflow."""

from prefect.client.orchestration import get_client
from prefect.runtime import flow_run

from regraft.records import write_atomically
from regraft.report.page import render_report
from regraft.report.sharing import log_result
from regraft.runs.provenance import record_provenance
from regraft.runs.result import Decision, Result, collect_result
from regraft.runs.run import Run
from regraft.tasks.base import note_reuse, regraft_task, reused_tasks
from regraft.tracking.tracker import Tracker, flatten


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
def record_result(run: Run, decision: Decision, tracker: Tracker) -> Result:
    cached = [name for name, reused in reused_tasks.get({}).items() if reused]
    result = collect_result(run, decision, tracker.run_id, cached)
    result.save(run.folder.result)
    write_atomically(run.folder.report, render_report(run, result))
    log_result(run, result, tracker)
    tracker.end("FINISHED")
    return result
