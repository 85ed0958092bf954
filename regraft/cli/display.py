"""Results as a person reads them. Users' text goes through `Text`, so that it is never taken for markup."""

from __future__ import annotations

from dataclasses import dataclass
from itertools import groupby
from typing import TYPE_CHECKING, Any

from rich.console import Console, ConsoleOptions, RenderableType, RenderResult
from rich.segment import Segment
from rich.text import Text

from regraft.cli import scores
from regraft.data.examples import UNTRAINED, Example

if TYPE_CHECKING:
    from regraft.models.tokenizer import Tokenizer

# Brackets as well as colour, so that the marks survive a pipe.
_OPEN, _CLOSE = "⟦", "⟧"
_VISIBLE = {code: repr(chr(code))[1:-1] for code in [*range(32), *range(127, 160)]} | {ord("\n"): "↵\n"}
_HARMLESS = {code: shown for code, shown in _VISIBLE.items() if chr(code) not in "\n\t"}
_STYLES = {"promoted": "bold green", "challenger": "bold yellow", "rejected": "bold red", "unchanged": "bold"}


@dataclass(frozen=True)
class Verbatim:
    """A model's answer. In a pipe it is exactly as written; on a terminal it cannot move the cursor."""

    text: str

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        yield Segment((self.text.translate(_HARMLESS) if console.is_terminal else self.text) + "\n")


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


def check(document: dict[str, Any], tokenizer: Tokenizer) -> list[RenderableType]:
    data, plan, embeds = document["data"], document["plan"], document["config"]["task"] == "embedding"
    show = _query_with_passages if embeds else _trained_example
    shown = [line for number, one in enumerate(document["examples"], 1) for line in show(number, one, tokenizer)]
    trained = "in queries and their first positives" if embeds else f"of which {data['label_tokens']:,} are trained"
    return [
        *shown,
        Text(
            f"Task {document['config']['task']}: {data['train_rows']:,} rows to train on, {data['eval_rows']:,} to "
            f"evaluate on, {data['dropped_rows']:,} dropped, {data['truncated_rows']:,} truncated."
        ),
        Text(f"{data['train_tokens']:,} training tokens, {trained}."),
        Text(f"The run {plan['run']} takes {plan['steps']:,} steps at a peak learning rate of {plan['lr']:g}."),
    ]


def _trained_example(number: int, fields: dict[str, Any], tokenizer: Tokenizer) -> list[Text]:
    example = Example(**fields)
    heading = f"Example {number}: {len(example)} tokens, {example.label_count} {_OPEN}trained{_CLOSE}"
    return [Text(heading, style="bold"), _marked(example, tokenizer), Text()]


def _query_with_passages(number: int, fields: dict[str, Any], tokenizer: Tokenizer) -> list[Text]:
    texts = zip(("query", "positive", "negative"), [fields["input_ids"], *fields["passages"]], strict=False)
    lines = (
        Text.assemble((f"{kind}: ", "bold"), str(tokenizer.decode(ids)).translate(_VISIBLE)) for kind, ids in texts
    )
    return [
        Text(f"Example {number}, with {len(fields['passages']) - 1} negatives of its own", style="bold"),
        *lines,
        Text(),
    ]


def _marked(example: Example, tokenizer: Tokenizer) -> Text:
    marked, end, shown = Text(), 0, ""
    for is_trained, labels in groupby(example.labels, key=lambda label: label != UNTRAINED):
        end += len(list(labels))
        # Decoding from the start keeps the spaces that a tokenizer drops at the start of a text.
        so_far = str(tokenizer.decode(example.input_ids[:end], clean_up_tokenization_spaces=False))
        span, shown = so_far[len(shown) :].translate(_VISIBLE), so_far
        marked.append(f"{_OPEN}{span}{_CLOSE}" if is_trained else span, style="bold green" if is_trained else "dim")
    return marked
