"""Keeps a sweep in MLflow, and writes its winner's file and its report."""

import logging
from functools import partial
from pathlib import Path
from typing import Any

from regraft.config.judging import metric_name
from regraft.records import StoredRecord, write_atomically
from regraft.runs.result import Result
from regraft.search.layer_file import as_sections, write_layer
from regraft.search.recording import recorded
from regraft.search.sweep.planning import Sweep
from regraft.search.sweep.report import render_report
from regraft.search.sweep.searching import find_best
from regraft.search.trials import Trial
from regraft.tracking.memory import remember_parents

log = logging.getLogger(__name__)


class SweepResult(StoredRecord):
    sweep_dir: Path
    config_file: Path
    report: Path
    mlflow_run_id: str
    metric: str
    validation_rows: int
    best: dict[str, Any]
    trials: list[dict[str, Any]]
    run: dict[str, Any] | None = None
    """The result of the winner's own run, once it has one."""

    def store(self) -> None:
        self.save(self.sweep_dir / "result.json")


def select(sweep: Sweep, again: bool = False) -> SweepResult:
    search, metric = sweep.search, metric_name(sweep.metric)
    with recorded(search, partial(_metrics, sweep), again) as (ledger, recorder):
        remember_parents(recorder.tracker, sweep.request, sweep.reference.parents.resolved)
        best = find_best(sweep, ledger)
        result = SweepResult(
            sweep_dir=search.folder,
            config_file=search.best,
            report=search.folder / "report.html",
            mlflow_run_id=recorder.tracker.run_id,
            metric=metric,
            validation_rows=round(best.figures["rows"]),
            best=_shown(best),
            trials=list(map(_shown, ledger.trials)),
        )
        write_layer(search.best, as_sections(best.choices), f"The best of regraft sweep by {metric}: {best.name}")
        write_atomically(result.report, render_report(sweep, ledger.trials, best, result.validation_rows))
        result.store()
        recorder.name_best(best, [result.config_file, result.report])
    log.info("The best settings are %s, with a validation %s of %.4f.", best.name, metric, best.measured[-1])
    return result


def conclude(sweep: Sweep, selection: SweepResult, winner: Result) -> SweepResult:
    """Only now has the sweep come to its end. Until then `again` resumes it."""
    with recorded(sweep.search, partial(_metrics, sweep)) as (ledger, recorder):
        recorder.tracker.set_tags({"winner_run_id": winner.mlflow_run_id})
        result = selection.model_copy(update={"run": winner.model_dump(mode="json")})
        result.store()
        ledger.amend(concluded_under=str(sweep.config.sweep.trials))
    return result


def _metrics(sweep: Sweep, trial: Trial) -> dict[str, float]:
    return {f"validation/{metric_name(sweep.metric)}": trial.measured[-1]} if trial.measured else {}


def _shown(trial: Trial) -> dict[str, Any]:
    return {
        **trial.model_dump(include={"name", "status", "cause", "seconds"}),
        "score": trial.measured[-1] if trial.status == "ok" else None,
        "scores": trial.measured,
        "steps": round(trial.figures.get("steps", 0)),
        "settings": trial.choices,
    }
