"""Prepares preference rows: settles how the model is asked, and writes the tokens and the rows to be scored."""

from __future__ import annotations

from collections.abc import Callable, Iterator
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
from regraft.models.metadata import PromptFormat
from regraft.models.tokenizer import has_chat_template
from regraft.objectives.preference.layout import TASK, PreferenceEncoder, PreferenceLayout, judging
from regraft.objectives.preference.store import PreferenceStore
from regraft.objectives.sft import preparation as supervised

if TYPE_CHECKING:
    from regraft.models.tokenizer import Tokenizer


def rejected_template(config: Config) -> str | None:
    return config.preference.rejected or config.reward_model.rejected


def choose_format(config: Config, first_row: Row, prefers_chat: bool) -> PromptFormat:
    task = config.stated_task or TASK
    if rejected_template(config) and not config.data.prompt:
        raise InputError(f"{task}.rejected goes with data.prompt and data.completion. Set those, or remove it.")
    return judging(asked_format(config, first_row, prefers_chat, read_judged), rejected_template(config), task)


def asked_format(config: Config, first_row: Row, prefers_chat: bool, read: Callable[[Fields], Judged]) -> PromptFormat:
    """`prefers_chat` decides where neither the config nor the row does."""
    if (data := config.data).text:
        raise InputError(f"data.text has no effect on the task '{config.stated_task or TASK}'. Remove it.")
    is_chat = data.asks_for_a_chat
    if judged := None if data.prompt else read_row(first_row, read):
        needs_chat = isinstance(judged.prompt, list) or any(map(judged.others.get, ("system", "tools")))
        is_chat = is_chat or needs_chat or (prefers_chat and not judged.is_plain_text)
    return supervised.format_for("chat" if is_chat or (prefers_chat and not judged) else "completion", data)


def read_row(row: Row, read: Callable[[Fields], Judged] = read_judged) -> Judged:
    try:
        return read(row.fields)
    except RowError as error:
        raise row.error(error) from None


class PairBuilder(supervised.DataBuilder):
    def _choose_format(self, config: Config, first_row: Row, tokenizer: Tokenizer, parents: Parents) -> PromptFormat:
        return choose_format(config, first_row, supervised.prefers_chat(tokenizer, parents))

    def _warnings(self, counts: DataCounts, store: TokenStore) -> Iterator[str]:
        """Answers that differ only in their spelling are no fault here."""
        clashes = self._spellings.sentences()
        return (warning for warning in super()._warnings(counts, store) if warning not in clashes)


class PreferenceBuilder(PairBuilder):
    def __init__(self, config: Config, base: Base, files: DataFiles, parents: Parents) -> None:
        self._loss = config.preference.loss
        super().__init__(config, base, files, parents)

    def _make_encoder(self, tokenizer: Tokenizer, new_tokens: list[str]) -> Encoder:
        return PreferenceEncoder(tokenizer, self._format, self._max_length, new_tokens)

    def _summarise(self, store: TokenStore, out: Path) -> DataSummary:
        summary, thumbs = super()._summarise(store, out), int((~PreferenceStore(out).is_a_pair).sum())
        note = f"{thumbs:,} rows have one answer and a thumb, so they are trained by KTO and not by {self._loss}."
        formats = {"prompt_format": summary.prompt_format.as_asked, "scored_as": summary.prompt_format}
        warnings = summary.warnings + [note] * (thumbs > 0 and self._loss != "kto")
        return summary.model_copy(update=formats | {"warnings": warnings})


def prepare_held_out(config: Config, files: DataFiles, model: EvalModel) -> RowSet:
    first_row = next(rows_of((files.held_out if config.data.eval else files.train)[0]))
    of_rows = choose_format(config, first_row, has_chat_template(model.tokenizer_folder))
    return supervised.held_out_rows(config, files, model, of_rows, PreferenceLayout(of_rows))


def prepare_set(section: str, settings: SetConfig, files: list[DataFile], held_out: RowSet) -> RowSet:
    """A set of supervised rows shows what the model forgets."""
    usual, first = held_out.prompt_format, next(rows_of(files[0]))
    is_inferred = not (settings.task or settings.all_templates) and is_a_preference_row(first.fields)
    if not (settings.task == TASK or is_inferred):
        as_supervised = held_out.model_copy(update={"prompt_format": usual.as_asked})
        return supervised.prepare_set(section, settings, files, as_supervised)
    return set_of_pairs(section, settings, files, held_out)


def set_of_pairs(section: str, settings: SetConfig, files: list[DataFile], held_out: RowSet) -> RowSet:
    of_rows = supervised.with_templates_of(settings, held_out.prompt_format)
    return supervised.rows_of_set(section, settings, files, of_rows, PreferenceLayout(of_rows, section=section))


def feedback_row(config: Config, like: Row | None, taught: Taught) -> Fields:
    """A correction makes a pair with the answer that it corrects."""
    data, worse = config.data, taught.instead_of and Taught(taught.request, taught.instead_of)
    if data.prompt and data.completion:
        row, template = by_templates(taught, data.prompts, data.completion), rejected_template(config) or "{rejected}"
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
