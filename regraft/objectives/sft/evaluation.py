"""Which format a language model is asked in, and which metrics and references fit its rows."""

from collections.abc import Iterator
from pathlib import Path

from regraft.config.judging import DATA_TEMPLATE, OWN_TEMPLATE, metric_name
from regraft.data.encoding import Encoder
from regraft.data.eval_rows import RowSet, read_eval_rows
from regraft.data.examples import Question
from regraft.data.layouts import Layout
from regraft.data.rows import Row, RowError
from regraft.data.templates import Template
from regraft.errors import InputError
from regraft.evaluation.answers import find_final_number
from regraft.evaluation.contestant import Contestant
from regraft.evaluation.embedding.metrics import OF_EMBEDDERS
from regraft.evaluation.exams import Exam
from regraft.evaluation.labels import LABEL_METRICS, closed_set
from regraft.evaluation.metrics import find_metric
from regraft.evaluation.tool_calls import read_calls
from regraft.models.base import LM_HEAD
from regraft.models.card import PromptFormat
from regraft.models.tokenizer import has_chat_template, load_tokenizer

_WELL_KNOWN_ANSWERS = (["completion"], ["output"])
_CHECKED = {"final_number", "tool_call", *LABEL_METRICS}


def formats_for(model: Contestant, exam: Exam) -> dict[str, PromptFormat]:
    model.require_head(LM_HEAD, model.only_objective)
    trained, asked = model.card.prompt_format if model.card else None, exam.rows.prompt_format
    # A format says nothing about rows of another kind.
    if trained and "text" not in (trained.task, asked.task):
        name, usual = OWN_TEMPLATE, _trained_format(trained, exam.rows, model.title)
    else:
        keeps_own = model.is_in_service and has_chat_template(model.tokenizer_folder)
        name, usual = DATA_TEMPLATE, asked.model_copy(update={"chat_template": None}) if keeps_own else asked
    return {name: usual} | {name: with_prompt(usual, prompt) for name, prompt in exam.templates.items()}


def _trained_format(own: PromptFormat, rows: RowSet, title: str) -> PromptFormat:
    asked = rows.prompt_format
    if rows.imposes_format:
        kept = {"chat_template", "chat_template_args"} | (set() if rows.imposes_system else {"system"})
        return asked.model_copy(update=own.model_dump(include=kept))
    if asked.prompt and not own.prompt:
        has_same_truth = _columns(asked.completion) in _WELL_KNOWN_ANSWERS
        if has_same_truth and _first_unreadable(own, rows) is None:
            return own
        return own.model_copy(update=asked.model_dump(include={"prompt", "completion"}))
    if own.prompt and asked.completion and _columns(own.completion) != _columns(asked.completion):
        # Other wording is the model's own affair. Another column is another truth, and holds for every model.
        own = own.model_copy(update={"completion": asked.completion})
    if unreadable := _first_unreadable(own, rows):
        origin, problem = unreadable
        raise InputError(
            f"{origin}: {title} cannot be asked in the format that it was trained on: {problem}. Keep its "
            "columns in the evaluation rows. To replace a champion without a comparison, use 'regraft promote'."
        )
    return own


def _first_unreadable(prompt_format: PromptFormat, rows: RowSet) -> tuple[str, str] | None:
    """Where it is, and what is wrong."""
    layout = Layout(prompt_format, section="its data")
    for held in read_eval_rows(rows.path):
        try:
            layout.read(held.fields)
        except RowError as error:
            return held.origin, str(error).partition(". ")[0]
    return None


def _columns(template: str | None) -> list[str]:
    return Template(template or "", "data.completion").columns


def with_prompt(prompt_format: PromptFormat, prompt: str) -> PromptFormat:
    return prompt_format.model_copy(update={"prompt": prompt, "completion": prompt_format.completion or "{completion}"})


def check_metrics(exam: Exam) -> None:
    for name in exam.metrics:
        if name in OF_EMBEDDERS:
            raise InputError(f"{exam.section}: {name} is for embedders. Set task: embedding, or use another metric.")
        if find_metric(name).needs != "loss" and exam.rows.prompt_format.task == "text":
            raise InputError(
                f"{exam.section}: {metric_name(name)} needs prompts with answers, but the task is 'text'. "
                "Use loss or perplexity, in the metrics and in the gate."
            )


def check_prompts(exam: Exam) -> None:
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
