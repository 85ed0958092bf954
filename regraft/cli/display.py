"""Results as a person reads them. Users' text goes through `Text`, so that it is never taken for markup."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from rich.console import Console, ConsoleOptions, RenderableType, RenderResult
from rich.segment import Segment
from rich.text import Text

from regraft.cli import scores
from regraft.markdown import harmless
from regraft.objectives.interface import Preview

_STYLES = {"promoted": "bold green", "challenger": "bold yellow", "rejected": "bold red", "unchanged": "bold"}


@dataclass(frozen=True)
class Verbatim:
    """A model's answer. In a pipe it is exactly as written; on a terminal it cannot move the cursor."""

    text: str

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        yield Segment((harmless(self.text) if console.is_terminal else self.text) + "\n")


def result(document: dict[str, Any]) -> list[RenderableType]:
    train, gate = document["train"], document["gate"]
    verdict = Text.assemble((f"{gate['headline']}. ", _STYLES[gate["outcome"]]), gate["reason"])
    if document["skipped"]:
        return [verdict]
    titles = {"base": "base", "champion": f"version {gate['compared_with']}", "candidate": "candidate"}
    return [
        Text(f"Trained {train['steps']:,} steps at {train['tokens_per_second']:,.0f} tokens/s."),
        *([Text(f"Reused: {', '.join(document['cached'])}.")] if document["cached"] else []),
        *merge(document),
        Text(f"Report: {document['run_dir']}/report.html"),
        Text(f"MLflow run {document['mlflow_run_id']}; see it with 'regraft ui'."),
        *scores.tables(document, titles),
        verdict,
        *([Text(document["notice"], style="bold yellow")] if document.get("notice") else []),
    ]


def merge(document: dict[str, Any]) -> list[RenderableType]:
    report = document["merge"]
    compared = report.get("compared", "logits")
    tokens = f", and {report['top1_agreement']:.1%} of the top tokens agree" if compared == "logits" else ""
    difference = f"its {report['dtype']} {compared} differ by at most {report['max_logit_diff']:.2g}"
    return [Text(f"Merged model: {document['merged_dir']}"), Text(f"Against base + adapter, {difference}{tokens}.")]


def check(document: dict[str, Any], preview: Preview) -> list[RenderableType]:
    data, plan = document["data"], document["plan"]
    return [
        *preview.lines,
        Text(
            f"Task {document['config']['task']}: {data['train_rows']:,} rows to train on, {data['eval_rows']:,} to "
            f"evaluate on, {data['dropped_rows']:,} dropped, {data['truncated_rows']:,} truncated."
        ),
        Text(f"{data['train_tokens']:,} training tokens, {preview.about_tokens}."),
        Text(f"The run {plan['run']} takes {plan['steps']:,} steps at a peak learning rate of {plan['lr']:g}."),
    ]
