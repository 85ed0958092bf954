"""Settles the prompt format from the config and the data, and what that format asks of the model."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING

from regraft.config.schema import DataConfig
from regraft.config.types import Task
from regraft.data.chat_template import ChatTemplate, read_chat_template
from regraft.data.encoding import Encoder
from regraft.data.layouts import infer_task
from regraft.data.rows import Row, RowError
from regraft.errors import InputError
from regraft.models.base import Base
from regraft.models.card import PromptFormat, Vocabulary
from regraft.models.tokenizer import declared_stop_ids

if TYPE_CHECKING:
    from regraft.models.tokenizer import Tokenizer

ROW_FORMATS = ("text", "completion", "chat")
"""The tasks that say how a language model's rows are laid out. Under any other, that is inferred."""
_TASKS_BY_KEY = {
    "prompt": ["completion", "chat"],
    "text": ["text"],
    "system": ["chat"],
    "chat_template": ["chat"],
    "chat_template_args": ["chat"],
}


def choose_format(task: str | None, data: DataConfig, first_row: Row) -> PromptFormat:
    try:
        return _format_for(task if task in ROW_FORMATS else infer_task(first_row.fields, data), data)
    except RowError as error:
        raise first_row.error(error) from None


def stated_format(task: str | None, data: DataConfig) -> PromptFormat | None:
    """The format that the config gives without a look at the data, if it gives one."""
    if task in ROW_FORMATS or data.prompt or data.text:
        return _format_for(task if task in ROW_FORMATS else infer_task({}, data), data)
    return _format_for("chat", data) if data.system or data.chat_template or data.chat_template_args else None


def _format_for(task: Task, data: DataConfig) -> PromptFormat:
    _refuse_idle_settings(task, data)
    settings = data.model_dump(include=set(PromptFormat.model_fields))
    return PromptFormat(task=task, **settings | {"chat_template": read_chat_template(data.chat_template)})


def exported_format(chosen: PromptFormat, template: ChatTemplate | None, uses_tools: bool) -> PromptFormat:
    """The format with the chat template that the data turned out to need, where that is not the model's own."""
    if template is None:
        return chosen
    source = template.source_with_tools if uses_tools else template.source
    return chosen.model_copy(update={"chat_template": None if source == template.models_own else source})


def plan_vocabulary(
    encoder: Encoder, tokenizer: Tokenizer, base: Base, new_tokens: list[str], to_train: list[str]
) -> Vocabulary:
    """Which of a parent's tokens go on training is settled when the adapter is created."""
    ids, template = tokenizer.get_vocab(), encoder.chat_template
    trained = {ids[token] for token in to_train}
    declared = [tokenizer.eos_token_id, *declared_stop_ids(base.folder)]
    terminator = template.terminator_id if template else None
    # A base model has seldom or never seen this token end an answer, and LoRA alone cannot change its row.
    if terminator is not None and (terminator not in declared or not tokenizer.chat_template):
        trained.add(terminator)
    return Vocabulary(new_tokens=new_tokens, trained_ids=sorted(trained), stop_ids=encoder.stop_ids(declared))


def format_warnings(chosen: PromptFormat, template: ChatTemplate | None, uses_tools: bool) -> Iterator[str]:
    if "\\n" in (chosen.prompt or ""):
        yield "data.prompt holds a backslash and an n. For a line break, use \"...\" in YAML or $'...' in a shell."
    if template is None:
        return
    if not (chosen.chat_template or template.models_own):
        yield "The base has no chat template, so regraft's default one is used and saved with the model."
    elif uses_tools and template.source_with_tools != template.source:
        yield "The chat template would drop tools, so it is extended to write them as text, and saved that way."
    if not template.terminator:
        yield "The chat template ends answers with no stop token, so generation will not stop. Add {{ eos_token }}."


def _refuse_idle_settings(task: Task, data: DataConfig) -> None:
    for key, tasks in _TASKS_BY_KEY.items():
        if getattr(data, key) and task not in tasks:
            raise InputError(f"data.{key} has no effect on the task '{task}'. Remove it, or set task: {tasks[0]}.")
