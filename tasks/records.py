"""What writes a run down (in its folder, MLflow and Prefect), and the logs, locks and mirror that it holds."""

import logging
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

from prefect.artifacts import create_markdown_artifact
from prefect.client.orchestration import get_client
from prefect.logging.handlers import APILogHandler
from prefect.runtime import flow_run

from regraft.config import Config
from regraft.config.schema.types import NAME_PATTERN
from regraft.errors import RegraftError, cause_of
from regraft.gate.policy import Decision
from regraft.records import write_atomically
from regraft.registry.client import Registry
from regraft.registry.promotion import release_hold
from regraft.registry.versions import Event
from regraft.report.mlflow_datasets import datasets_of
from regraft.report.mlflow_logging import log_result
from regraft.report.page import render_report, render_summary
from regraft.runs.history import remember_review, remembered_review
from regraft.runs.incremental import full_training
from regraft.runs.mirror import Mirror, mirrored
from regraft.runs.result import DebugLog, RedactingFormatter, Result, collect_result, listening, record_provenance
from regraft.runs.retention import apply_retention
from regraft.runs.run import Run
from regraft.runs.skip_check import keep_skip, remember_rows
from regraft.runs.validation import RunInputs, guarded
from regraft.system import folders
from regraft.system.folders import using_cache
from regraft.tasks.base import emit, note_reuse, regraft_task, reused_tasks
from regraft.tasks.deployed import expect_next_night
from regraft.tracking.nights import NightLog
from regraft.tracking.requests import (
    ResumePoint,
    has_told_of,
    remember_decision,
    remember_parents,
    remember_resume_point,
)
from regraft.tracking.store import run_link
from regraft.tracking.system_metrics import logging_system_metrics
from regraft.tracking.tracker import Tracker, flatten
from regraft.tracking.trainings import remember_training

log = logging.getLogger(__name__)

_WORK = [
    *("resolve_config", "load_model", "prepare_data", "prepare_adapter"),
    *("train", "find_latest_checkpoint", "merge", "evaluate", "promote"),
]
_night: ContextVar[NightLog] = ContextVar("night")


@regraft_task("Open the MLflow run")
def open_run(run: Run, inputs: RunInputs) -> Tracker:
    _rename_flow_run(run.name)  # That of its folder, which MLflow has as a tag.
    config_is_unchanged = record_provenance(run)
    tracker = Tracker(run.config.name, run.name)
    tracker.name_after(None)
    tracker.set_tags({"mlflow.source.name": f"regraft {flow_run.flow_name}", "mlflow.source.type": "JOB"})
    resolved: dict[str, object] = {
        "task": run.task,
        "base_revision": run.base.pin.revision,
        "steps": run.plan.steps,
        "lr": run.plan.lr,
    }
    if run.parents.all:
        resolved["parents"] = [parent.title for parent in run.parents.all]
    counts = run.data.summary.counts.model_dump()
    tracker.log_params(flatten(run.config.shareable()) | flatten({"data": counts, "resolved": resolved}))
    tracker.log_file(run.folder.config)
    _night.get().note(run=run.name)
    if inputs.resume_point:
        inputs.review = remembered_review(tracker)
    else:
        tracker.log_datasets(datasets_of(run, inputs.files))
        remember_rows(tracker, inputs.files.train, inputs.columns)
        remember_review(tracker, inputs.snapshot, inputs.review, run.config.evaluate.log_text)
    resume_point = ResumePoint(request=inputs.request, base=run.base.pin, run=run.name, data=run.data.folder.name)
    remember_resume_point(tracker, flow_run.id, flow_run.run_count, resume_point)
    remember_parents(tracker, inputs.request.training, run.parents.resolved)
    kind = run.kind or full_training(inputs.request, "retrain.incremental was off")
    remember_training(tracker, inputs.request.training, kind, run.objective.open_store(run.data.folder).contents())
    # config.yaml is resolve_config's output, but has no place until the run has a name.
    note_reuse(config_is_unchanged, "resolve_config")
    return tracker


@regraft_task("Write the report")
def record_result(run: Run, inputs: RunInputs, decision: Decision, tracker: Tracker) -> Result:
    cached = [name for name, reused in reused_tasks.get({}).items() if reused]
    latest = next(reversed(Registry(run.config.name).read().history), None)
    decision = _as_if_unbroken(decision, latest, tracker)
    result = collect_result(run, decision, tracker.run_id, cached, inputs.request.key, inputs.review)
    result.save(run.folder.result)
    write_atomically(run.folder.report, render_report(run, result))
    log_result(run, result, tracker)
    _announce(run.config.name, result)
    remember_decision(tracker, inputs.request, latest.number if latest else 0, decision.held)
    tracker.end("FINISHED")
    return result


@regraft_task("Record the skip")
def record_skip(config: Config, earlier: Result) -> Result:
    _rename_flow_run(f"{config.name}-nothing-new")
    result = keep_skip(earlier, cached=_WORK)
    if not (result.gate and result.gate.held):
        release_hold(config.name)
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
    outcome = "held" if decision.held else decision.outcome
    _night.get().note(outcome="skipped" if result.skipped and not decision.held else outcome, reason=decision.reason)
    emit(
        outcome,
        name,
        decision.version,
        reason=decision.reason,
        mlflow_run_id=result.mlflow_run_id,
        mlflow_url=link,
    )


def _rename_flow_run(name: str) -> None:
    with get_client(sync_client=True) as prefect:
        prefect.update_flow_run(flow_run.id, name=name)


@dataclass
class FlowScope:
    name: str
    """The model's, as far as it is known yet."""
    debug_log: DebugLog
    night: NightLog
    is_a_night: bool

    @contextmanager
    def of(self, config: Config) -> Iterator[None]:
        self.name, self.night.name = config.name, config.name if self.is_a_night else None
        if self.is_a_night:
            expect_next_night(config.name)
        try:
            with guarded(config), self.night.running(), using_cache():
                yield
        except Exception:
            apply_retention(config)  # Otherwise a model that fails each night would fill the disk.
            raise
        apply_retention(config)


@contextmanager
def flow_scope(deployed: dict[str, Any] | None, is_a_night: bool = True) -> Iterator[FlowScope]:
    name = str((deployed or {}).get("name", "regraft"))
    night = NightLog(name if deployed and is_a_night and re.fullmatch(NAME_PATTERN, name) else None)
    scope, prefect_log = FlowScope(name, DebugLog(), night, is_a_night), APILogHandler(logging.INFO)
    prefect_log.setFormatter(RedactingFormatter())
    reuse_token, night_token = reused_tasks.set({}), _night.set(night)
    with listening(scope.debug_log), listening(prefect_log):
        try:
            yield scope
        except BaseException as error:
            log.debug("The run failed.", exc_info=True)
            _tell_of(error, scope)
            raise
        else:
            night.write()
        finally:
            reused_tasks.reset(reuse_token)
            _night.reset(night_token)


def _tell_of(error: BaseException, scope: FlowScope) -> None:
    if isinstance(error, Exception):
        emit("failed", scope.name, reason=cause_of(error))
        scope.night.fail(cause_of(error))
    else:  # a cancellation or an eviction
        scope.night.note(outcome="cancelled")
        scope.night.write()


@contextmanager
def run_scope(run: Run, inputs: RunInputs, debug_log: DebugLog) -> Iterator[tuple[Tracker, Mirror | None]]:
    with folders.locked(run.folder.root):
        log.info("Run: %s", run.folder.root)
        run.folder.root.mkdir(exist_ok=True)
        run.folder.trimmed.unlink(missing_ok=True)
        debug_log.keep_in(run.folder.root)
        with mirrored(run) as mirror:
            tracker = open_run(run, inputs)
            try:
                with logging_system_metrics(tracker.run_id):
                    yield tracker, mirror
            except BaseException as error:
                with suppress(RegraftError):  # If MLflow is what failed, the first error says so.
                    if mirror:
                        mirror.require_lock()  # Otherwise the run's status is its new holder's to set.
                    tracker.fail(cause_of(error)) if isinstance(error, Exception) else tracker.end("KILLED")
                raise
