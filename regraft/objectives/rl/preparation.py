"""Prepares rows of prompts: settles how the model is asked, and writes the tokens and the rows to be scored."""

from __future__ import annotations

import json
from array import array
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from regraft.config import Config
from regraft.config.schema.evaluation import SetConfig
from regraft.config.schema.rl import WITH_A_REFERENCE
from regraft.data.feedback import Taught, as_a_chat, by_templates
from regraft.data.preferences import read_asked
from regraft.data.readers import DataFile, rows_of
from regraft.data.rows import Fields, Row
from regraft.data.sources import DataFiles
from regraft.data.stats import DataSummary
from regraft.data.store import RowSet, StoreWriter, TokenStore
from regraft.data.tokenize import Encoded, Encoder
from regraft.evaluation.metrics.text import split_thinking
from regraft.inference.eval_model import EvalModel
from regraft.lora.parents import Parents
from regraft.models.metadata import PromptFormat
from regraft.models.tokenizer import has_chat_template
from regraft.objectives.preference.preparation import PairBuilder, asked_format
from regraft.objectives.rl.evaluation import require_reference
from regraft.objectives.rl.layout import TASK, PromptEncoder, PromptLayout, sampled
from regraft.objectives.rl.store import ENDS, ROWS, PromptStore, StoredRow
from regraft.objectives.sft import preparation as supervised

if TYPE_CHECKING:
    from regraft.models.tokenizer import Tokenizer


def choose_format(config: Config, first_row: Row, prefers_chat: bool) -> PromptFormat:
    asked = asked_format(config, first_row, prefers_chat, read_asked)
    return sampled(asked, config.rl.temperature, config.rl.max_new_tokens)


class PromptDataBuilder(PairBuilder):
    def _choose_format(self, config: Config, first_row: Row, tokenizer: Tokenizer, parents: Parents) -> PromptFormat:
        return choose_format(config, first_row, supervised.prefers_chat(tokenizer, parents))

    def _make_encoder(self, tokenizer: Tokenizer, new_tokens: list[str]) -> Encoder:
        return PromptEncoder(tokenizer, self._format, self._max_length, new_tokens)

    def write(self, out: Path) -> None:
        self._ends = array("q", [0])
        with (out / ROWS).open("wb") as self._lines:
            super().write(out)
        np.save(out / ENDS, np.asarray(self._ends))

    def _train_on(self, row: Row, encoded: Encoded, weight: float, writer: StoreWriter) -> None:
        assert encoded.question
        super()._train_on(row, encoded, weight, writer)
        stored = StoredRow(row.fields, row.origin, split_thinking(encoded.question.answer)[1])
        self._ends.append(self._ends[-1] + self._lines.write(json.dumps(stored).encode() + b"\n"))

    def _summarise(self, store: TokenStore, out: Path) -> DataSummary:
        summary = super()._summarise(store, out)
        return summary.model_copy(
            update={"prompt_format": summary.prompt_format.as_asked, "scored_as": summary.prompt_format}
        )


def require_references(rewards: list[str], store: PromptStore) -> None:
    if needy := [name for name in rewards if name in WITH_A_REFERENCE]:
        for stored in map(store.row, range(len(store))):
            require_reference(needy, stored.row, stored.reference)


def prepare_held_out(config: Config, files: DataFiles, model: EvalModel) -> RowSet:
    first_row = next(rows_of((files.held_out if config.data.eval else files.train)[0]))
    of_rows = choose_format(config, first_row, has_chat_template(model.tokenizer_folder))
    return supervised.held_out_rows(config, files, model, of_rows, PromptLayout(of_rows))


def prepare_set(section: str, settings: SetConfig, files: list[DataFile], held_out: RowSet) -> RowSet:
    """A set of rows with answers is scored greedily, and shows what the model forgets."""
    if not (settings.task == TASK or (settings.prompt and not settings.completion)):
        as_supervised = held_out.model_copy(update={"prompt_format": held_out.prompt_format.as_asked})
        return supervised.prepare_set(section, settings, files, as_supervised)
    of_rows = supervised.with_templates_of(settings, held_out.prompt_format)
    of_rows = of_rows.model_copy(update={"completion": settings.completion}) if settings.prompt else of_rows
    return supervised.rows_of_set(section, settings, files, of_rows, PromptLayout(of_rows, section))


def feedback_row(config: Config, like: Row | None, taught: Taught) -> Fields:
    """A prompt that was really asked, with the approved or corrected answer as its reference."""
    data = config.data
    if data.prompt:
        return by_templates(taught, data.prompts, data.completion or "")
    of_texts = isinstance(read_asked(like.fields).prompt, str) if like else "prompt" in taught.request
    if of_texts and len(taught.messages) == 1:
        return by_templates(taught, ["{prompt}"], "{completion}")
    return as_a_chat(taught, data.system)
