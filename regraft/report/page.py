"""Renders report.html. It has no script and loads nothing, and everything from a user is escaped."""

import jinja2

from regraft.config.judging import metric_name
from regraft.evaluation.metrics import find_metric
from regraft.evaluation.scores import EvalFolder
from regraft.report import charts
from regraft.report.changes import find_changes
from regraft.runs.result import Result
from regraft.runs.run import Run
from regraft.training.history import read_history

_LONGEST_TEXT = 500


def render_report(run: Run, result: Result, with_text: bool = True) -> str:
    decision, folder = result.gate, EvalFolder(root=run.folder.eval)
    assert decision
    scores = {exam.name: folder.scores(exam.name) for exam in run.exams}
    losses = {role: values["loss"] for role, values in scores[None].metrics.items() if "loss" in values}
    losses = losses if run.objective.has_token_loss else {}
    rival = "champion" if decision.compared_with else "base"
    metrics = [metric for exam in run.exams for metric in [*exam.metrics, "loss_per_byte"]]
    return load_template("report.jinja").render(
        run=run,
        result=result,
        gate=decision,
        titles=decision.column_titles,
        rival=rival,
        scores=scores if with_text else {name: one.without_text() for name, one in scores.items()},
        signs={metric_name(name): 1 if find_metric(name).higher_is_better else -1 for name in metrics},
        gain_chart=charts.gain_chart(decision),
        loss_chart=charts.loss_chart(read_history(run.folder.history), losses, decision.column_titles),
        changes=find_changes(folder, rival, [run.config.gate.metric, *run.exams[0].metrics]),
        with_text=with_text,
        wording=run.objective.wording,
    )


def load_template(name: str) -> jinja2.Template:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("regraft.report"),
        autoescape=True,
        trim_blocks=True,
        lstrip_blocks=True,
        undefined=jinja2.StrictUndefined,
    )
    environment.filters |= {"figure": _figure, "thousands": "{:,.0f}".format, "shortened": _shortened}
    return environment.get_template(name)


def _figure(value: float | None, sign: str = "") -> str:
    if value is None:
        return ""
    return (
        f"{value:{sign},.{3 if abs(value) < 10 else 1}f}"
        if value == 0 or 0.01 <= abs(value) < 1e7
        else f"{value:{sign}.2g}"
    )


def _shortened(text: str) -> str:
    """Without its middle, since a prompt's question is often at its end."""
    text = text.strip()
    return text if len(text) <= _LONGEST_TEXT else f"{text[: _LONGEST_TEXT // 3]} […] {text[-2 * _LONGEST_TEXT // 3 :]}"
