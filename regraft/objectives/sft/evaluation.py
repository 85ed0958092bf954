"""Which format a language model is asked in, and which metrics and references fit its rows."""

from collections.abc import Iterator
from pathlib import Path

from regraft.config.schema.evaluation import DATA_TEMPLATE, OWN_TEMPLATE, metric_name
from regraft.data.formats import Layout
from regraft.data.image_places import without_images
from regraft.data.rows import Row, RowError, Template
from regraft.data.split import Reading
from regraft.data.store import RowSet, read_eval_rows
from regraft.data.tokenize import Encoder, Question
from regraft.errors import InputError
from regraft.evaluation.eval_sets import EvalSet
from regraft.evaluation.metrics import find_metric
from regraft.evaluation.metrics.extraction import read_fields
from regraft.evaluation.metrics.labels import LABEL_METRICS, closed_set
from regraft.evaluation.metrics.preferences import AGAINST_THE_BASE
from regraft.evaluation.metrics.ranking import OF_EMBEDDERS
from regraft.evaluation.metrics.text import find_final_number, read_calls, split_thinking
from regraft.images.processors import find_processor
from regraft.inference.eval_model import EvalModel
from regraft.models.base import LM_HEAD
from regraft.models.metadata import PromptFormat
from regraft.models.tokenizer import has_chat_template, load_tokenizer
from regraft.redaction import quoted

_ITS_DATA = "its data"
"""In a message, the section that a model's own templates come from."""
_WELL_KNOWN_ANSWERS = (["completion"], ["output"])
CHECKED_ON_REFERENCES = {"final_number", "json_fields", "tool_call", *LABEL_METRICS}


def formats_for(model: EvalModel, eval_set: EvalSet) -> dict[str, PromptFormat]:
    if model.metadata and model.objective.head != LM_HEAD and model.objective.gives_answers:
        return model.objective.formats_for(model, eval_set)
    model.require_head(LM_HEAD, model.only_objective)
    if eval_set.rows.prompt_format.vision and not find_processor(model.folder, None, model.trust_remote_code):
        raise InputError(
            f"The rows have images, which {model.title} cannot be given. Give a model of images a name of its own."
        )
    trained, asked = model.metadata.prompt_format if model.metadata else None, eval_set.rows.prompt_format
    # A format says nothing about rows of another kind.
    if trained and "text" not in (trained.task, asked.task):
        name, usual = OWN_TEMPLATE, _trained_format(trained, eval_set.rows, model.title)
    else:
        keeps_own = model.is_in_service and has_chat_template(model.tokenizer_folder)
        name, usual = DATA_TEMPLATE, asked.model_copy(update={"chat_template": None}) if keeps_own else asked
    return {name: usual} | {name: with_prompt(usual, prompt) for name, prompt in eval_set.templates.items()}


def _trained_format(own: PromptFormat, rows: RowSet, title: str) -> PromptFormat:
    asked = rows.prompt_format
    if rows.imposes_format:
        kept = {"chat_template", "chat_template_args"} | (set() if rows.imposes_system else {"system"})
        return asked.model_copy(update=own.model_dump(include=kept))
    if asked.prompt and not own.prompt:
        has_same_truth = _columns(asked.completion) in _WELL_KNOWN_ANSWERS
        if has_same_truth and first_unreadable(Layout(own, section=_ITS_DATA), rows) is None:
            return own
        return own.model_copy(update=asked.model_dump(include={"prompt", "completion"}))
    if own.prompt and asked.completion and _columns(own.completion) != _columns(asked.completion):
        # Other wording is the model's own affair. Another column is another truth, and holds for every model.
        own = own.model_copy(update={"completion": asked.completion})
    if unreadable := first_unreadable(Layout(own, section=_ITS_DATA), rows):
        origin, problem = unreadable
        raise InputError(
            f"{origin}: {title} cannot be asked in the format that it was trained on: {problem}. Keep its "
            "columns in the evaluation rows. To replace a champion without a comparison, train with "
            "retrain.force: true, and then use 'regraft promote' on that run."
        )
    return own


def first_unreadable(layout: Reading, rows: RowSet) -> tuple[str, str] | None:
    """Where it is, and what is wrong."""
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


def check_metrics(eval_set: EvalSet) -> None:
    for name in eval_set.metrics:
        if name in OF_EMBEDDERS:
            raise InputError(
                f"{eval_set.section}: {name} is for embedders. Set task: embedding, or use another metric."
            )
        if name in AGAINST_THE_BASE:
            raise InputError(f"{eval_set.section}: {name} needs preference rows. Use another metric.")
        if find_metric(name).needs != "loss" and eval_set.rows.prompt_format.task == "text":
            raise InputError(
                f"{eval_set.section}: {metric_name(name)} needs prompts with answers, but the task is 'text'. "
                "Use loss or perplexity, in the metrics and in the gate."
            )


def check_prompts(eval_set: EvalSet) -> None:
    usual = eval_set.rows.prompt_format
    if eval_set.templates and usual.task == "text":
        raise InputError("evaluate.templates are prompts, but the task is 'text'. Remove them.")
    for name, prompt in eval_set.templates.items():
        template, layout = Template(prompt, f"evaluate.templates.{name}"), Layout(with_prompt(usual, prompt))
        for held in read_eval_rows(eval_set.rows.path):
            try:
                template.values(held.fields)
                layout.read(held.fields)
            except RowError as error:
                raise held.row.error(error) from None


def check_references(eval_set: EvalSet, tokenizer_folder: Path, trust_remote_code: bool) -> None:
    """Finds, before any training, the references that a metric could never be right about."""
    if not CHECKED_ON_REFERENCES.intersection(eval_set.metrics):
        return
    encoder = Encoder(
        load_tokenizer(tokenizer_folder, trust_remote_code), eval_set.rows.prompt_format, eval_set.max_length
    )
    questions = list(_questions(eval_set, encoder))
    if LABEL_METRICS.intersection(eval_set.metrics):
        closed_set(question.answer for _, question in questions)
    for row, question in questions:
        if "final_number" in eval_set.metrics and find_final_number(question.answer) is None:
            raise row.error("final_number finds no number in this row's answer. Correct the row, or use another metric")
        if "json_fields" in eval_set.metrics and read_fields(split_thinking(question.answer)[1]) is None:
            raise row.error("json_fields needs a JSON object as this row's answer. Correct it, or use another metric")
        if "tool_call" in eval_set.metrics:
            calls = read_calls(question.answer)
            if calls is None or len(calls) < question.tool_calls:
                raise row.error(
                    f"tool_call cannot read the calls in {quoted(question.answer)}. "
                    "Set data.chat_template: default, or score them with a function of your own"
                )


def _questions(eval_set: EvalSet, encoder: Encoder) -> Iterator[tuple[Row, Question]]:
    rows = (Row(without_images(held.fields), held.origin) for held in read_eval_rows(eval_set.rows.path))
    return ((row, question) for row in rows if (question := encoder.encode(row).question))
