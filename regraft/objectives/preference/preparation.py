"""Prepares preference rows: settles how the model is asked, and writes the tokens and the rows to be scored."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from regraft.config import Config
from regraft.config.schema.evaluation import SetConfig
from regraft.data.feedback import Taught, as_a_chat, by_templates
from regraft.data.preferences import Judged, is_a_preference_row, read_judged
from regraft.data.readers import DataFile, rows_of
from regraft.data.rows import Fields, Row, RowError, columns_in, plain_name
from regraft.data.sources import DataFiles
from regraft.data.stats import DataCounts, DataSummary
from regraft.data.store import RowSet, TokenStore
from regraft.data.tokenize import Encoder
from regraft.errors import InputError
from regraft.inference.eval_model import EvalModel
from regraft.lora.parents import Parents
from regraft.models.base import Base
from regraft.models.metadata import PromptFormat, read_metadata
from regraft.models.tokenizer import has_chat_template
from regraft.objectives.preference.layout import TASK, PreferenceEncoder, PreferenceLayout, judging, models_format
from regraft.objectives.preference.store import PreferenceStore
from regraft.objectives.sft import preparation as supervised

if TYPE_CHECKING:
    from regraft.models.tokenizer import Tokenizer

_CHAT_SETTINGS = ("system", "chat_template", "chat_template_args")


def choose_format(config: Config, first_row: Row, prefers_chat: bool) -> PromptFormat:
    """`prefers_chat` decides where neither the config nor the row does."""
    data = config.data
    if config.preference.rejected and not data.prompt:
        raise InputError("preference.rejected goes with data.prompt and data.completion. Set those, or remove it.")
    if data.text:
        raise InputError("data.text has no effect on the task 'preference'. Remove it.")
    is_chat = any(getattr(data, key) for key in _CHAT_SETTINGS)
    if judged := None if data.prompt else read_row(first_row):
        needs_chat = isinstance(judged.prompt, list) or any(map(judged.others.get, ("system", "tools")))
        is_chat = is_chat or needs_chat or (prefers_chat and not judged.is_plain_text)
    asked = supervised.format_for("chat" if is_chat or (prefers_chat and not judged) else "completion", data)
    return judging(asked, config.preference.rejected)


def read_row(row: Row) -> Judged:
    try:
        return read_judged(row.fields)
    except RowError as error:
        raise row.error(error) from None


def task_of_parents(parents: Parents) -> str | None:
    """How the latest of them is asked."""
    known = filter(None, (read_metadata(parent.folder) for parent in reversed(parents.all)))
    return next((metadata.prompt_format.task for metadata in known), None)


class PreferenceBuilder(supervised.DataBuilder):
    def __init__(self, config: Config, base: Base, files: DataFiles, parents: Parents) -> None:
        self._loss = config.preference.loss
        super().__init__(config, base, files, parents)

    def _choose_format(self, config: Config, first_row: Row, tokenizer: Tokenizer, parents: Parents) -> PromptFormat:
        inherited = task_of_parents(parents)
        return choose_format(config, first_row, inherited == "chat" if inherited else bool(tokenizer.chat_template))

    def _make_encoder(self, tokenizer: Tokenizer, new_tokens: list[str]) -> Encoder:
        return PreferenceEncoder(tokenizer, self._format, self._max_length, new_tokens)

    def _summarise(self, store: TokenStore, out: Path) -> DataSummary:
        summary, thumbs = super()._summarise(store, out), int((~PreferenceStore(out).is_a_pair).sum())
        note = f"{thumbs:,} rows have one answer and a thumb, so they are trained by KTO and not by {self._loss}."
        formats = {"prompt_format": models_format(summary.prompt_format), "scored_as": summary.prompt_format}
        warnings = summary.warnings + [note] * (thumbs > 0 and self._loss != "kto")
        return summary.model_copy(update=formats | {"warnings": warnings})

    def _warnings(self, counts: DataCounts, store: TokenStore) -> Iterator[str]:
        """Answers that differ only in their spelling are no fault here."""
        clashes = self._spellings.sentences()
        return (warning for warning in super()._warnings(counts, store) if warning not in clashes)


def prepare_held_out(config: Config, files: DataFiles, model: EvalModel) -> RowSet:
    first_row = next(rows_of((files.held_out if config.data.eval else files.train)[0]))
    of_rows = choose_format(config, first_row, has_chat_template(model.tokenizer_folder))
    return supervised.held_out_rows(config, files, of_rows, PreferenceLayout(of_rows))


def prepare_set(section: str, settings: SetConfig, files: list[DataFile], held_out: RowSet) -> RowSet:
    """A set of supervised rows shows what the model forgets."""
    usual, first = held_out.prompt_format, next(rows_of(files[0]))
    is_inferred = not (settings.task or settings.all_templates) and is_a_preference_row(first.fields)
    if not (settings.task == TASK or is_inferred):
        as_supervised = held_out.model_copy(update={"prompt_format": models_format(usual)})
        return supervised.prepare_set(section, settings, files, as_supervised)
    of_rows = usual.model_copy(
        update=settings.model_dump(include={"prompt", "completion", "system"}, exclude_none=True)
    )
    return supervised.rows_of_set(section, settings, files, of_rows, PreferenceLayout(of_rows, section=section))


def feedback_row(config: Config, like: Row | None, taught: Taught) -> Fields:
    """A correction makes a pair with the answer that it corrects."""
    data, worse = config.data, taught.instead_of and Taught(taught.request, taught.instead_of)
    if data.prompt and data.completion:
        row, template = by_templates(taught, data.prompts, data.completion), config.preference.rejected or "{rejected}"
        if not worse:
            return row | {"kto_tag" if "label" in map(plain_name, row) else "label": taught.is_good}
        cells = by_templates(worse, data.prompts, template)
        return row | {column: cells[column] for column in columns_in(template)}
    of_texts = isinstance(read_judged(like.fields).prompt, str) if like else "prompt" in taught.request
    if of_texts and not (like and "messages" in taught.request and len(taught.messages) > 1):
        row = by_templates(taught, ["{prompt}"], "{chosen}")
        return row | ({"rejected": worse.answer_text} if worse else {"label": taught.is_good})
    row = as_a_chat(taught, data.system)
    return row | ({"rejected": [worse.answer_message]} if worse else {"label": taught.is_good})
