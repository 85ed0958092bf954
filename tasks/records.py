"""The tasks that write a run down: in its folder, in MLflow and in Prefect."""

import logging
import re

from prefect.artifacts import create_markdown_artifact
from prefect.client.orchestration import get_client
from prefect.runtime import flow_run

from regraft.config import Config
from regraft.gate.verdict import Decision
from regraft.records import write_atomically
from regraft.report.page import render_report
from regraft.report.sharing import log_result
from regraft.report.summary import render_summary
from regraft.runs.provenance import record_provenance
from regraft.runs.result import Result, collect_result
from regraft.runs.run import Run
from regraft.runs.validation import RunInputs
from regraft.scheduling.novelty import keep_skip, remember_rows
from regraft.tasks.base import note_reuse, regraft_task, reused_tasks
from regraft.tasks.events import emit
from regraft.tracking.memory import (
    Beginning,
    Request,
    has_told_of,
    remember_answer,
    remember_beginning,
    remember_parents,
)
from regraft.tracking.registry import Registry
from regraft.tracking.store import run_link
from regraft.tracking.tracker import Tracker, flatten
from regraft.tracking.versions import Event

log = logging.getLogger(__name__)

_WORK = [
    *("resolve_config", "load_model", "prepare_data", "prepare_adapter"),
    *("train", "find_latest_checkpoint", "merge", "evaluate", "promote"),
]


@regraft_task
def open_run(run: Run, inputs: RunInputs) -> Tracker:
    _rename_flow_run(run.name)  # One name finds the run in Prefect, in MLflow and on disk.
    config_is_unchanged = record_provenance(run)
    tracker = Tracker(run.config.name, run.name)
    task = run.config.task or run.data.summary.prompt_format.task
    resolved: dict[str, object] = {
        "task": task,
        "base_revision": run.base.pin.revision,
        "steps": run.plan.steps,
        "lr": run.plan.lr,
    }
    if run.parents.all:
        resolved["parents"] = [parent.title for parent in run.parents.all]
    counts = run.data.summary.counts.model_dump()
    tracker.log_params(flatten(run.config.shareable()) | flatten({"data": counts, "resolved": resolved}))
    tracker.log_file(run.folder.config)
    if not inputs.beginning:
        remember_rows(tracker, inputs.files.train)
    beginning = Beginning(request=inputs.request, base=run.base.pin, run=run.name, data=run.data.folder.name)
    remember_beginning(tracker, flow_run.id, flow_run.run_count, beginning)
    remember_parents(tracker, inputs.request.training, run.parents.resolved)
    # config.yaml is resolve_config's output, but has no place until the run has a name.
    note_reuse(config_is_unchanged, "resolve_config")
    return tracker


@regraft_task
def record_result(run: Run, request: Request, decision: Decision, tracker: Tracker) -> Result:
    cached = [name for name, reused in reused_tasks.get({}).items() if reused]
    latest = next(reversed(Registry(run.config.name).read().history), None)
    result = collect_result(run, _as_if_unbroken(decision, latest, tracker), tracker.run_id, cached, request.key)
    result.save(run.folder.result)
    write_atomically(run.folder.report, render_report(run, result))
    log_result(run, result, tracker)
    _announce(run.config.name, result)
    remember_answer(tracker, request, latest.number if latest else 0)
    tracker.end("FINISHED")
    return result


@regraft_task
def record_skip(config: Config, earlier: Result) -> Result:
    _rename_flow_run(f"{config.name}-nothing-new")
    result = keep_skip(earlier, cached=_WORK)
    log.info("Skipped. %s", result.gate and result.gate.reason)
    _announce(config.name, result)
    return result


def _as_if_unbroken(decision: Decision, latest: Event | None, tracker: Tracker) -> Decision:
    """A run that was killed after its promotion finds itself unchanged, although nobody has heard of it yet."""
    is_its_own = latest and latest.version == decision.version and latest.action in ("promoted", "challenger")
    if decision.outcome != "unchanged" or not (latest and is_its_own) or has_told_of(tracker, latest.number):
        return decision
    said = {"outcome": latest.action, "promoted": latest.action == "promoted", "reason": latest.reason}
    return decision.model_copy(update=said)


def _announce(name: str, result: Result) -> None:
    assert result.gate
    decision, link = result.gate, run_link(result.mlflow_run_id)
    key = re.sub(r"[^a-z0-9]+", "-", f"regraft-{name.lower()}")  # Prefect keeps a history under each key.
    create_markdown_artifact(render_summary(name, result, decision, link), key, decision.headline)
    emit(
        decision.outcome,
        name,
        decision.version,
        reason=decision.reason,
        mlflow_run_id=result.mlflow_run_id,
        mlflow_url=link,
    )


def _rename_flow_run(name: str) -> None:
    with get_client(sync_client=True) as prefect:
        prefect.update_flow_run(flow_run.id, name=name)
