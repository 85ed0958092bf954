"""Renders report.html, and its summaries for Prefect's and MLflow's UIs.

The page has no script and loads nothing, and everything from a user is escaped.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache

import jinja2

from regraft.config.schema.evaluation import metric_name
from regraft.evaluation.metrics import find_metric
from regraft.evaluation.results import EvalFolder, Outcome
from regraft.gate.comparison import read_pairs
from regraft.gate.policy import Decision
from regraft.redaction import padded, plain
from regraft.report import charts
from regraft.report.thumbnails import naming_images, thumbnails
from regraft.runs.result import ROLES, Result
from regraft.runs.run import Run
from regraft.training.checkpoints import read_history

_ROWS_SHOWN = 15
_LONGEST_TEXT = 500
_ANSWER_FIELDS = {"choices": "choice", **dict.fromkeys(["answers", "rankings", "preferences"], "prediction")}


@dataclass(frozen=True)
class Change:
    gain: float
    candidate: Outcome
    rival: Outcome


@dataclass(frozen=True)
class Changes:
    metric: str
    is_right_or_wrong: bool
    answer_field: str | None
    better: list[Change]
    worse: list[Change]
    better_count: int
    worse_count: int


def find_changes(folder: EvalFolder, rival: str, metrics: list[str]) -> Changes:
    """By the first of `metrics` that looks at answers, on the rows that the gate may use."""
    asked = next((name for name in metrics if find_metric(name).needs != "loss"), metrics[0])
    pairs = read_pairs(folder, rival, asked)
    scores = [
        pairs.metric.row_scores(rows) if pairs.per_byte else _stored(rows, asked)
        for rows in (pairs.candidate, pairs.rival)
    ]
    sign = 1 if pairs.metric.higher_is_better else -1
    changes = [
        Change(sign * (ours - theirs), *rows)
        for ours, theirs, *rows in zip(*scores, pairs.candidate, pairs.rival, strict=True)
    ]
    better, worse = [change for change in changes if change.gain > 0], [change for change in changes if change.gain < 0]
    return Changes(
        metric=pairs.metric_name,
        is_right_or_wrong={*scores[0], *scores[1]} <= {0, 1} and pairs.metric.needs != "rankings",
        answer_field=_ANSWER_FIELDS.get(pairs.metric.needs),
        better=_largest(better),
        worse=_largest(worse),
        better_count=len(better),
        worse_count=len(worse),
    )


def _stored(rows: list[Outcome], metric: str) -> list[float]:
    return [row.scores[metric_name(metric)] for row in rows]


def _largest(changes: list[Change]) -> list[Change]:
    """One for each prompt."""
    largest: dict[str, Change] = {}
    for change in sorted(changes, key=lambda change: -abs(change.gain)):
        largest.setdefault(change.candidate.prompt or change.candidate.row_id, change)
    return list(largest.values())[:_ROWS_SHOWN]


def render_report(run: Run, result: Result, with_text: bool = True) -> str:
    decision, folder = result.gate, EvalFolder(root=run.folder.eval)
    assert decision
    scores = {eval_set.name: folder.scores(eval_set.name) for eval_set in run.eval_sets}
    losses = {role: values["loss"] for role, values in scores[None].metrics.items() if "loss" in values}
    losses = {role: losses[role] for role in ROLES if role in losses and run.objective.has_token_loss}
    rival, steps = "champion" if decision.compared_with else "base", read_history(run.folder.history)
    metrics = [metric for eval_set in run.eval_sets for metric in [*eval_set.metrics, "loss_per_byte"]]
    return load_template("report.jinja").render(
        run=run,
        result=result,
        gate=decision,
        titles=decision.column_titles,
        rival=rival,
        scores=scores if with_text else {name: one.without_text() for name, one in scores.items()},
        suites=folder.suite_scores(),
        signs={metric_name(name): 1 if find_metric(name).higher_is_better else -1 for name in metrics},
        gain_chart=charts.gain_chart(decision),
        loss_chart=charts.loss_chart(steps, losses, decision.column_titles),
        metrics_chart=charts.metrics_chart(steps),
        changes=find_changes(folder, rival, [run.config.gate.metric, *run.eval_sets[0].metrics]),
        with_text=with_text,
        wording=run.objective.wording,
        findings=run.objective.findings(run),
    )


@cache
def load_template(name: str) -> jinja2.Template:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("regraft.report"),
        autoescape=True,
        trim_blocks=True,
        lstrip_blocks=True,
        undefined=jinja2.StrictUndefined,
    )
    environment.filters |= {
        "figure": _figure,
        "by_score": lambda slices, metric, sign: sorted(slices, key=lambda item: sign * item[1].metrics[metric]),
        "thousands": "{:,.0f}".format,
        "shortened": _shortened,
        "thumbnails": thumbnails,
        "naming_images": naming_images,
    }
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


def render_summary(name: str, result: Result, decision: Decision, link: str | None) -> str:
    run = f"`{result.mlflow_run_id}`"
    where = f"[MLflow run]({link}), with the full report" if link else f"MLflow run {run}; see it with `regraft ui`"
    return "\n\n".join([f"# {plain(name)}: {decision.headline}", *_paragraphs(result, decision), f"{where}."])


def render_description(result: Result, decision: Decision) -> str:
    """Of its MLflow run."""
    return padded(f"**{decision.headline}.** " + "\n\n".join(_paragraphs(result, decision)))


def _paragraphs(result: Result, decision: Decision) -> list[str]:
    scores = [] if result.skipped else ["\n".join(_score_table(result, decision))]
    changes = [] if result.skipped or not result.data.changes else [plain(result.data.changes.in_words())]
    kind = [plain(reason)] if not result.skipped and (reason := result.train.get("kind_reason")) else []
    notice = [f"**{plain(result.notice)}**"] if result.notice else []
    return [plain(decision.reason), *notice, *kind, *changes, *scores]


def _score_table(result: Result, decision: Decision) -> Iterator[str]:
    titles = {"bm25": "BM25", **decision.column_titles}
    columns = {title: result.metrics[role] for role, title in titles.items() if result.metrics.get(role)}
    if columns:
        yield f"| Metric | {' | '.join(columns)} |"
        yield "|---|" + "--:|" * len(columns)
    for metric in result.metrics["candidate"] or ():
        cells = (f"{scores[metric]:.4f}" if metric in scores else "" for scores in columns.values())
        yield f"| {plain(metric)} | {' | '.join(cells)} |"
