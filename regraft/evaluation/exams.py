"""What is asked of every model: the held-out rows and the named sets, each with its metrics."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from regraft.config import Config
from regraft.config.judging import SetConfig, metric_name
from regraft.config.types import Auto
from regraft.data.embedding.held_out import holds_scored_pairs, read_scored_pairs
from regraft.data.encoding import Encoder
from regraft.data.eval_rows import RowSet, read_eval_rows
from regraft.data.examples import Question
from regraft.data.layouts import Layout
from regraft.data.rows import Row, RowError
from regraft.data.templates import Template
from regraft.errors import InputError
from regraft.evaluation.answers import find_final_number
from regraft.evaluation.custom import source_digest
from regraft.evaluation.embedding.metrics import OF_EMBEDDERS, OF_RANKINGS
from regraft.evaluation.labels import LABEL_METRICS, closed_set
from regraft.evaluation.metrics import BUILT_IN, find_metric
from regraft.evaluation.tool_calls import read_calls
from regraft.models.card import PromptFormat
from regraft.models.tokenizer import load_tokenizer
from regraft.records import Record, digest

_CHECKED = {"final_number", "tool_call", *LABEL_METRICS}


class Exam(Record):
    name: str | None
    """None for the held-out rows."""
    rows: RowSet
    metrics: list[str]
    labels: list[str]
    limit: int | None
    max_length: int
    max_new_tokens: int | Auto
    templates: dict[str, str] = {}
    template: str | None = None

    @property
    def section(self) -> str:
        return f"evaluate.sets.{self.name}" if self.name else "evaluate"

    def needs(self, what: str) -> bool:
        return any(find_metric(name).needs == what for name in self.metrics)

    def identity(self) -> str:
        functions = [source_digest(name) for name in self.metrics if name not in BUILT_IN]
        return digest(self.model_dump(exclude={"rows": {"path"}}), functions)


def plan_exams(config: Config, held_out: RowSet, sets: Mapping[str, RowSet]) -> list[Exam]:
    """The held-out rows come first. Whatever the gate looks at is scored, whether it is listed or not."""
    config = with_gate_for(config, held_out)
    settings = config.evaluate
    main = Exam(
        name=None,
        rows=held_out,
        metrics=_metrics(config, None, settings.metrics, held_out),
        max_length=config.data.max_length,
        **settings.model_dump(include={"labels", "limit", "max_new_tokens", "templates", "template"}),
    )
    exams = [main, *(_named_exam(config, name, settings.sets[name], rows) for name, rows in sets.items())]
    for exam in exams:
        (_check_embedding_metrics if held_out.prompt_format.embedding else _check_metrics)(exam)
    _check_templates(main)
    return exams


def with_gate_for(config: Config, held_out: RowSet) -> Config:
    """An embedder's loss falls when its scores merely spread out, so by default its gate looks at the order."""
    return config.gating_on(_usual_metrics(held_out)[0]) if held_out.prompt_format.embedding else config


def _usual_metrics(rows: RowSet) -> list[str]:
    if rows.prompt_format.embedding:
        return ["spearman"] if holds_scored_pairs(rows.path) else list(OF_RANKINGS)
    return ["perplexity" if rows.prompt_format.task == "text" else "exact_match"]


def with_prompt(prompt_format: PromptFormat, prompt: str) -> PromptFormat:
    return prompt_format.model_copy(update={"prompt": prompt, "completion": prompt_format.completion or "{completion}"})


def _named_exam(config: Config, name: str, own: SetConfig, rows: RowSet) -> Exam:
    """Rows of another kind than the training data share only the limit with the held-out rows."""
    shared = (
        {"limit"}
        if rows.imposes_format or rows.prompt_format.embedding
        else {"limit", "metrics", "labels", "max_new_tokens"}
    )
    settings: dict[str, Any] = {"labels": [], "max_new_tokens": "auto"} | config.evaluate.model_dump(include=shared)
    settings |= own.model_dump(include={"limit", "metrics", "labels", "max_new_tokens"}, exclude_none=True)
    metrics = _metrics(config, name, settings.pop("metrics", None), rows)
    return Exam(name=name, rows=rows, metrics=metrics, max_length=config.data.max_length, **settings)


def _metrics(config: Config, set_name: str | None, listed: list[str] | None, rows: RowSet) -> list[str]:
    default = _usual_metrics(rows)
    always = [] if default == ["spearman"] else ["loss"]
    gated = [] if set_name else [config.gate.metric]
    guarded = [guard.metric for guard in config.gate.guards if guard.set == set_name]
    by_name: dict[str, str] = {}
    for metric in [*always, *(default if listed is None else listed), *gated, *guarded]:
        if by_name.setdefault(metric_name(metric), metric) != metric:
            raise InputError(f"The metrics {metric} and {by_name[metric_name(metric)]} have one name. Rename one.")
    return list(by_name.values())


def _check_metrics(exam: Exam) -> None:
    for name in exam.metrics:
        if name in OF_EMBEDDERS:
            raise InputError(f"{exam.section}: {name} is for embedders. Set task: embedding, or use another metric.")
        if find_metric(name).needs != "loss" and exam.rows.prompt_format.task == "text":
            raise InputError(
                f"{exam.section}: {metric_name(name)} needs prompts with answers, but the task is 'text'. "
                "Use loss or perplexity, in the metrics and in the gate."
            )


def _check_embedding_metrics(exam: Exam) -> None:
    usual = _usual_metrics(exam.rows)
    kind, fitting = ("scored pairs", usual) if usual == ["spearman"] else ("an embedder's queries", [*usual, "loss"])
    if misfit := next((name for name in exam.metrics if name not in fitting), None):
        raise InputError(
            f"{exam.section}: {metric_name(misfit)} cannot be measured on {kind}. "
            f"In the metrics and in the gate, choose from: {', '.join(fitting)}."
        )
    if len({pair.score for _, pair in read_scored_pairs(exam.rows.path, exam.limit)}) == 1:
        raise InputError(f"{exam.section}: all pairs have the same score. To search with them, remove that column.")
    if exam.templates or exam.labels:
        raise InputError("evaluate.templates and evaluate.labels have no effect on an embedder. Remove them.")


def _check_templates(exam: Exam) -> None:
    usual = exam.rows.prompt_format
    if exam.templates and usual.task == "text":
        raise InputError("evaluate.templates are prompts, but the task is 'text'. Remove them.")
    for name, prompt in exam.templates.items():
        template, layout = Template(prompt, f"evaluate.templates.{name}"), Layout(with_prompt(usual, prompt))
        for held in read_eval_rows(exam.rows.path):
            try:
                template.values(held.fields)
                layout.read(held.fields)
            except RowError as error:
                raise held.row.error(error) from None


def check_references(exam: Exam, tokenizer_folder: Path, trust_remote_code: bool) -> None:
    """Finds, before any training, the references that a metric could never be right about."""
    if not _CHECKED.intersection(exam.metrics):
        return
    encoder = Encoder(load_tokenizer(tokenizer_folder, trust_remote_code), exam.rows.prompt_format, exam.max_length)
    questions = list(_questions(exam, encoder))
    if LABEL_METRICS.intersection(exam.metrics):
        closed_set(question.answer for _, question in questions)
    for row, question in questions:
        if "final_number" in exam.metrics and find_final_number(question.answer) is None:
            raise row.error("final_number finds no number in this row's answer. Correct the row, or use another metric")
        if "tool_call" in exam.metrics:
            calls = read_calls(question.answer)
            if calls is None or len(calls) < question.tool_calls:
                raise row.error(
                    f"tool_call cannot read the calls in {question.answer[:80]!r}. "
                    "Set data.chat_template: default, or score them with a function of your own"
                )


def _questions(exam: Exam, encoder: Encoder) -> Iterator[tuple[Row, Question]]:
    rows = (held.row for held in read_eval_rows(exam.rows.path))
    return ((row, question) for row in rows if (question := encoder.encode(row).question))
