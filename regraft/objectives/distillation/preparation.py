"""Prepares a student's data: its own tokens, and the same answers after the prompts that the teacher is shown."""

from __future__ import annotations

from array import array
from collections.abc import Callable, Iterator
from itertools import groupby
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from regraft.config import Config
from regraft.data.readers import rows_of
from regraft.data.rows import MODEL_LABELLED, Row, RowError, columns_in, plain_name
from regraft.data.sources import DataFiles
from regraft.data.stats import DataCounts, DataSummary
from regraft.data.store import StoreWriter, TokenStore
from regraft.data.tokenize import EMPTY, UNTRAINED, Encoded, Encoder, Example
from regraft.errors import InputError
from regraft.inference.eval_model import EvalModel
from regraft.lora.parents import Parents
from regraft.models.base import Base, read_text_config
from regraft.models.metadata import PromptFormat
from regraft.models.tokenizer import load_tokenizer
from regraft.objectives.distillation.store import BOUNDS, SEQUENCES, TEACHING, StudentStore, Teaching
from regraft.objectives.distillation.teachers import Teacher
from regraft.objectives.distillation.views import CUT_SHORT, AnswerSlot, View, read_context
from regraft.objectives.sft import preparation as supervised
from regraft.records import digest

if TYPE_CHECKING:
    from regraft.models.tokenizer import Tokenizer


def answer_slot(config: Config) -> AnswerSlot:
    return AnswerSlot(config.data.first_prompt and (config.data.completion or "{completion}"))


def students_format(config: Config, first_row: Row, prefers_chat: bool) -> PromptFormat:
    """A model that can chat is taught in a chat, as its teacher is asked in one, unless `task` says otherwise."""
    try:
        is_a_text = config.task == "text" or config.data.text
        row = first_row if is_a_text else Row(answer_slot(config).readable(first_row.fields), first_row.origin)
    except RowError as error:
        raise first_row.error(error) from None
    chosen = supervised.choose_format(config.task, config.data, row)
    if chosen.task == "text" and config.distill.context:
        raise InputError("distill.context goes before a prompt, but the task is 'text'. Remove it, or set data.prompt.")
    is_open = chosen.task == "completion" and not config.task
    return chosen.model_copy(update={"task": "chat"}) if is_open and prefers_chat else chosen


def _answers(example: Example) -> Iterator[tuple[list[int], list[int]]]:
    """Each stretch of labels, with all the tokens before it."""
    start = 0
    for is_trained, labels in groupby(example.labels, key=lambda label: label != UNTRAINED):
        end = start + len(list(labels))
        if is_trained:
            yield example.input_ids[:start], example.input_ids[start:end]
        start = end


def _count_logits(config: Any, tokenizer: Tokenizer, new_tokens: list[str]) -> int:
    return max(int(config.vocab_size), len(tokenizer) if new_tokens else 0)


class _TeachersSequences:
    """The answers keep the student's tokens, so that both models predict the very same ones."""

    def __init__(self, model: EvalModel, tokenizer: Tokenizer, view: View) -> None:
        self._view, config = view, read_text_config(model.folder, model.trust_remote_code)
        self.width = _count_logits(config, tokenizer, model.new_tokens)
        self._longest = getattr(config, "max_position_embeddings", None) or 2**62
        self.encoder = Encoder(tokenizer, view.prompt_format, 2**62, model.new_tokens, model.tokenization)
        self.encoder.put_first([Row(fields, "A solved example") for fields in view.shots])

    def of(self, row: Row, examples: list[Example]) -> list[list[Example]] | None:
        """For each of the student's examples. None if the teacher cannot read them all."""
        if self._view.prompt_format.task == "text":
            found = [[example] for example in examples]
        else:
            own = self.encoder.encode(Row(self._view.with_an_answer(row.fields), row.origin)).examples
            prompts = iter([prompt for example in own for prompt, _ in _answers(example)])
            found = [[EMPTY.followed_by(next(prompts, []), answer) for _, answer in _answers(one)] for one in examples]
        fits = all(one.label_count < len(one) <= self._longest for own in found for one in own)
        return found if fits else None


class StudentBuilder(supervised.DataBuilder):
    def __init__(
        self,
        config: Config,
        base: Base,
        files: DataFiles,
        parents: Parents,
        teacher: Teacher,
        view_for: Callable[[PromptFormat], View],
    ) -> None:
        """`view_for` takes the student's format."""
        super().__init__(config, base, files, parents)
        self._key_columns |= set(map(plain_name, columns_in(read_context(config) or "")))
        self._teaching = Teaching(teacher=digest(teacher.identity), text_only_because=None)
        self._sequences = self._meet(teacher, view_for(self._format))
        self._by_people = {row.id for file in files.train if file.is_feedback for row in rows_of(file)}
        self._bounds, self._model_labelled = array("q", [0]), 0
        if config.distill.answer_weight == 1:
            self._sequences = None

    def _meet(self, teacher: Teacher, view: View) -> _TeachersSequences | None:
        """None for a teacher that supplies text alone."""
        model = teacher.model
        tokenizer = model and load_tokenizer(model.tokenizer_folder, model.trust_remote_code)
        if not (model and tokenizer and tokenizer.get_vocab() == self._tokenizer.get_vocab()):
            because = "has another tokenizer than the student" if model else "is behind a server"
            self._teaching = self._teaching.model_copy(update={"text_only_because": because})
            return None
        sequences = _TeachersSequences(model, tokenizer, view)
        own = read_text_config(self._base.folder, self._base.trust_remote_code)
        width = min(sequences.width, _count_logits(own, tokenizer, self._new_tokens))
        ends = tuple(encoder.stop_ids([], with_tools=False)[0] for encoder in (sequences.encoder, self._encoder))
        self._teaching = self._teaching.model_copy(update={"width": width, "end_tokens": ends})
        return sequences

    def _choose_format(self, config: Config, first_row: Row, tokenizer: Tokenizer, parents: Parents) -> PromptFormat:
        return students_format(config, first_row, supervised.prefers_chat(tokenizer, parents))

    def write(self, out: Path) -> None:
        (out / SEQUENCES).mkdir()
        with StoreWriter(out / SEQUENCES) as self._writer:
            super().write(out)

    def _train_on(self, row: Row, encoded: Encoded, weight: float, writer: StoreWriter) -> None:
        if row.fields.get(CUT_SHORT) and not encoded.truncated:
            *earlier, last = encoded.examples
            encoded.examples = [*earlier, Example(last.input_ids[:-1], last.labels[:-1])]
        found: list[list[Example]] | None = [[] for _ in encoded.examples]
        if self._sequences and self._is_distilled(row):
            found = self._sequences.of(row, encoded.examples)
        if found is None:
            return self._row_warnings.count(row, Encoded(dropped_because="the teacher cannot read all of it"))
        self._writer.add([one for own in found for one in own], row.id, weight)
        for own in found:
            self._bounds.append(self._bounds[-1] + len(own))
        self._model_labelled += MODEL_LABELLED in row.fields
        return super()._train_on(row, encoded, weight, writer)

    def _is_distilled(self, row: Row) -> bool:
        """A person's correction is not for the teacher to overrule."""
        return row.id not in self._by_people

    def _summarise(self, store: TokenStore, out: Path) -> DataSummary:
        self._writer.close()
        np.save(out / BOUNDS, np.asarray(self._bounds))
        self._teaching.model_copy(update={"model_labelled_rows": self._model_labelled}).save(out / TEACHING)
        return super()._summarise(StudentStore(out), out)

    def _warnings(self, counts: DataCounts, store: TokenStore) -> Iterator[str]:
        yield from super()._warnings(counts, store)
        if because := self._teaching.text_only_because:
            used = "The student learns the answers' own tokens."
            unused = "It teaches nothing here: every row has its own answer. Leave out those that it should write."
            yield f"The teacher {because}, and so supplies text alone. {used if self._model_labelled else unused}"
