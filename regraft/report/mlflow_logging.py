"""Sends a finished run to MLflow: never its unused columns, and no text of its rows if the config says so."""

import re
import tempfile
from collections.abc import Iterator
from pathlib import Path

from regraft.data.row_ids import keeping
from regraft.evaluation.results import EvalFolder, Scores
from regraft.gate.holding import Review
from regraft.report.mlflow_datasets import scored_rows
from regraft.report.mlflow_tables import tables_of
from regraft.report.page import render_description, render_report
from regraft.runs.columns import used_columns
from regraft.runs.folder import RunFolder
from regraft.runs.result import ROLES, DataResult, Evaluation, Result
from regraft.runs.run import Run
from regraft.system import folders
from regraft.tracking.logged_models import find_logged_model, link_metrics
from regraft.tracking.tracker import Tracker
from regraft.training.checkpoints import read_history


def log_result(run: Run, result: Result, tracker: Tracker) -> None:
    tracker.log_steps(read_history(run.folder.history))
    figures = dict(_figures(EvalFolder(root=run.folder.eval), result))
    if model := find_logged_model(run.config.name, tracker.run_id, folders.content_digest(run.folder.merged)):
        own = {name: value for name, value in figures.items() if name.startswith("candidate/")}
        link_metrics(model, own, run.plan.steps, scored_rows(run))
    tracker.log_metrics(figures, step=run.plan.steps)
    if gate := result.gate:
        description = render_description(result, gate)
        tracker.log_decision("held" if gate.held else gate.outcome, gate.version, gate.reason, description)
    tracker.log_folder(run.folder.adapter)
    for path in run.objective.findings(run).files if run.config.evaluate.log_text else ():
        tracker.log_file(path)
    with tempfile.TemporaryDirectory(prefix="regraft-") as scratch:
        shared = _for_sharing(run, result, Path(scratch))
        tracker.log_folder(shared.eval)
        tracker.log_tables(tables_of(EvalFolder(root=shared.eval)))
        tracker.log_file(shared.report)
        tracker.log_file(shared.result)


def _for_sharing(run: Run, result: Result, scratch: Path) -> RunFolder:
    copy, with_text = RunFolder(root=scratch), run.config.evaluate.log_text
    with folders.publish(copy.eval) as out:
        EvalFolder(root=run.folder.eval).copy_for_sharing(
            out, with_text, lambda set_name: keeping(used_columns(run.config, run.objective, set_name))
        )
    if not with_text:
        found = Review(changes=result.data.changes, untrained_labels=result.data.untrained_labels)
        data = DataResult.of(run.data.summary.counts, found.without_text())
        result = result.model_copy(update=dict(Evaluation.read(EvalFolder(root=copy.eval), ROLES), data=data))
    result.save(copy.result)
    copy.report.write_bytes(run.folder.report.read_bytes() if with_text else render_report(run, result, False).encode())
    return copy


def _figures(folder: EvalFolder, result: Result) -> Iterator[tuple[str, float]]:
    yield from _scores("", folder.scores())
    for name, scores in folder.set_scores().items():
        yield from _scores(f"sets/{name}/", scores)
    for name, by_role in folder.suite_scores().items():
        for role, own in by_role.items():
            yield from ((f"suites/{name}/{role}/{_as_a_key(key)}", value) for key, value in own.metrics.items())
    yield from ((f"merge/{name}", value) for name, value in result.merge.items() if isinstance(value, float))
    findings = (result.findings or {}).items()
    yield from ((f"findings/{name}", value) for name, value in findings if isinstance(value, int | float))
    changes = result.data.changes.counts() if result.data.changes else {}
    yield from ((f"changes/{name}", count) for name, count in changes.items())
    gains = result.gate.model_dump(include={"gain", "gain_low", "gain_high", "rows"}) if result.gate else {}
    yield from ((f"gate/{name}", value) for name, value in gains.items() if value is not None)


def _as_a_key(metric: str) -> str:
    """The harness's names, such as `exact_match,maj@8`, have characters that MLflow refuses."""
    return re.sub(r"[^\w: -]", "_", metric.replace(",", ":"))


def _scores(prefix: str, scores: Scores) -> Iterator[tuple[str, float]]:
    yield from ((f"{prefix}bm25/{name}", value) for name, value in (scores.bm25 or {}).items())
    for role, values in scores.metrics.items():
        details = scores.details[role]
        yield from ((f"{prefix}{role}/{name}", value) for name, value in values.items())
        if details.labels:
            yield f"{prefix}{role}/no_label", details.labels.no_label
        if answered := details.labels and details.labels.answered:
            figures = answered.model_dump(exclude_none=True).items()
            yield from ((f"{prefix}{role}/answered_{name}", value) for name, value in figures)
        for template, by_metric in details.templates.items():
            yield from ((f"templates/{template}/{role}/{name}", value) for name, value in by_metric.items())
