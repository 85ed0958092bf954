"""The decision in a few lines of Markdown, for Prefect's UI. It quotes none of the rows."""

from collections.abc import Iterator

from regraft.gate.verdict import Decision
from regraft.markdown import plain
from regraft.runs.result import Result


def render_summary(name: str, result: Result, decision: Decision, link: str | None) -> str:
    run = f"`{result.mlflow_run_id}`"
    where = f"[MLflow run]({link}), with the full report" if link else f"MLflow run {run}; see it with `regraft ui`"
    scores = [] if result.skipped else ["\n".join(_score_table(result, decision))]
    notice = [f"**{plain(result.notice)}**"] if result.notice else []
    return "\n\n".join([f"# {plain(name)}: {decision.headline}", plain(decision.reason), *notice, *scores, f"{where}."])


def _score_table(result: Result, decision: Decision) -> Iterator[str]:
    titles = {"bm25": "BM25", **decision.column_titles}
    columns = {title: result.metrics[role] for role, title in titles.items() if result.metrics.get(role)}
    if columns:
        yield f"| Metric | {' | '.join(columns)} |"
        yield "|---|" + "--:|" * len(columns)
    for metric in result.metrics["candidate"] or ():
        cells = (f"{scores[metric]:.4f}" if metric in scores else "" for scores in columns.values())
        yield f"| {plain(metric)} | {' | '.join(cells)} |"
