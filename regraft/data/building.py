"""One pass over the files, which writes the training tokens, the held-out rows and their summary."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import TextIO

import numpy as np

from regraft.config import Config
from regraft.config.schema import Task
from regraft.data.chat_template import read_chat_template
from regraft.data.encoding import Encoder
from regraft.data.layouts import Chat, check_settings, infer_task
from regraft.data.readers import read_rows
from regraft.data.rows import Row, RowError, short_hash
from regraft.data.sources import DataFile
from regraft.data.split import EvalRow, holdout_bound, read_eval_rows
from regraft.data.store import StoreWriter, TokenStore
from regraft.data.summary import EVAL_ROWS, SUMMARY, DataCounts, DataSummary
from regraft.data.tally import Tally
from regraft.data.templates import as_text, look_up
from regraft.errors import InputError
from regraft.models.base import Base
from regraft.models.card import PromptFormat, Vocabulary
from regraft.models.tokenizer import declared_stop_ids, load_tokenizer
from regraft.records import digest


class DataBuilder:
    def __init__(self, config: Config, base: Base, train: list[DataFile], held_out: list[DataFile]) -> None:
        self._data, self._base, self._train, self._held_out = config.data, base, train, held_out
        self._new_tokens = list(dict.fromkeys(config.model.new_tokens))
        self._format = _prompt_format(config, train[0])
        self._max_length = min(config.data.max_length, base.shape.max_positions or config.data.max_length)
        self._tokenizer = load_tokenizer(base.folder, base.trust_remote_code, self._new_tokens)
        self._encoder = Encoder(self._tokenizer, self._format, self._max_length, self._new_tokens)
        self._tally = Tally()
        self._train_rows = 0
        self._uses_tools = False

    def write(self, out: Path) -> None:
        unmarked = out / "unmarked.jsonl"
        with StoreWriter(out) as writer, unmarked.open("w", encoding="utf-8") as eval_lines:
            for row, weight, is_held_out in self._sided_rows():
                self._add(row, weight, eval_lines if is_held_out else writer)
        if not self._train_rows:
            raise self._nothing_left("train")
        store = TokenStore(out)
        eval_ids = self._mark_overlap(unmarked, out / EVAL_ROWS, store)
        if self._held_out and not eval_ids:
            raise self._nothing_left("eval")
        self._summarise(store, eval_ids).save(out / SUMMARY)

    def _sided_rows(self) -> Iterator[tuple[Row, float, bool]]:
        fraction = 0 if self._held_out else self._data.eval_fraction
        bound = holdout_bound((self._group(row) for file in self._train for row in _rows(file)), fraction)
        for file in self._train:
            yield from ((row, file.weight, bound > 0 and self._group(row) < bound) for row in _rows(file))
        for file in self._held_out:
            yield from ((row, 1.0, True) for row in _rows(file))

    def _group(self, row: Row) -> int:
        try:
            if self._data.group_by:
                return short_hash(as_text(look_up(row.fields, self._data.group_by, "data.group_by")))
            return short_hash(self._encoder.layout.read(row.fields).inputs)
        except RowError as error:
            raise row.error(error) from None

    def _add(self, row: Row, weight: float, destination: StoreWriter | TextIO) -> None:
        encoded = self._encoder.encode(row)
        self._tally.count(row, encoded)
        if not encoded.examples:
            return
        if self._encoder.shielded(row.fields) != row.fields:
            self._tally.note(row.origin, "with special-token text, kept as text; see data.allow_special_tokens")
        sample = self._encoder.layout.read(row.fields)
        if isinstance(destination, StoreWriter):
            destination.add(encoded.examples, row.id, short_hash(sample.inputs), weight)
            self._train_rows += 1
            self._uses_tools |= isinstance(sample, Chat) and sample.uses_tools
        else:
            destination.write(EvalRow(row.fields, row.origin, short_hash(sample.inputs)).to_line())

    def _mark_overlap(self, unmarked: Path, marked: Path, store: TokenStore) -> list[tuple[int, bool]]:
        """Returns each evaluation row's id, and whether its prompt is in the training data."""
        inputs = np.fromiter((held.inputs for held in read_eval_rows(unmarked)), np.uint64)
        ids = []
        with marked.open("w", encoding="utf-8") as lines:
            for held, seen in zip(
                read_eval_rows(unmarked), np.isin(inputs, store.index["inputs"]).tolist(), strict=True
            ):
                lines.write(replace(held, in_training=seen).to_line())
                ids.append((held.row.id, seen))
                if seen:
                    self._tally.note(held.origin, "of the evaluation data with a prompt that is also trained on")
        unmarked.unlink()
        return ids

    def _summarise(self, store: TokenStore, eval_ids: list[tuple[int, bool]]) -> DataSummary:
        counts = DataCounts(
            train_rows=self._train_rows,
            eval_rows=len(eval_ids),
            dropped_rows=self._tally.dropped,
            truncated_rows=self._tally.truncated,
            overlapping_rows=sum(seen for _, seen in eval_ids),
            train_sequences=len(store),
            train_tokens=int(store.index["length"].sum()),
            label_tokens=int(store.index["labels"].sum()),
            digest=store.rows_digest(),
        )
        return DataSummary(
            counts=counts,
            prompt_format=self._format.model_copy(update={"chat_template": self._exported_template()}),
            vocabulary=self._vocabulary(),
            max_length=self._max_length,
            tokens_digest=store.tokens_digest(),
            eval_digest=digest(sorted(eval_ids)),
            warnings=[*self._template_warnings(), *self._tally.sentences(), *self._size_warnings(counts)],
        )

    def _exported_template(self) -> str | None:
        template = self._encoder.chat_template
        if template is None:
            return None
        source = template.source_with_tools if self._uses_tools else template.source
        is_own = self._tokenizer.chat_template and source == self._tokenizer.get_chat_template()
        return None if is_own else source

    def _vocabulary(self) -> Vocabulary:
        ids, template = self._tokenizer.get_vocab(), self._encoder.chat_template
        trained = {ids[token] for token in self._new_tokens}
        declared = [self._tokenizer.eos_token_id, *declared_stop_ids(self._base.folder)]
        terminator = template.terminator_id if template else None
        # A base model has seldom or never seen this token end an answer, and LoRA alone cannot change its row.
        if terminator is not None and (terminator not in declared or not self._tokenizer.chat_template):
            trained.add(terminator)
        stop_ids = self._encoder.stop_ids(declared)
        return Vocabulary(new_tokens=self._new_tokens, trained_ids=sorted(trained), stop_ids=stop_ids)

    def _template_warnings(self) -> Iterator[str]:
        template = self._encoder.chat_template
        if template and template.is_default:
            yield "The base has no chat template, so regraft's default one is used and saved with the model."
        elif template and self._uses_tools and template.source_with_tools != template.source:
            yield "The chat template would drop tools, so it is extended to write them as text, and saved that way."
        if template and not template.terminator:
            yield "The chat template ends answers with no stop token, so generation will not stop. Add {{ eos_token }}."

    def _size_warnings(self, counts: DataCounts) -> Iterator[str]:
        if self._max_length < self._data.max_length:
            yield f"data.max_length is lowered to {self._max_length}, the most that the base takes."
        if not counts.eval_rows:
            yield "No rows are held out, so the model will not be evaluated. Add rows, or set data.eval."

    def _nothing_left(self, side: str) -> InputError:
        reasons = " ".join(self._tally.sentences())
        return InputError(f"data.{side}: no rows are left. {reasons} Raise data.max_length, or correct the rows.")


def _rows(file: DataFile) -> Iterator[Row]:
    rows = read_rows(file.path, file.suffix, file.label)
    first = next(rows, None)
    if first is None:
        raise InputError(f"{file.label} has no rows. Export it again, or leave it out.")
    yield first
    yield from rows


def _prompt_format(config: Config, first_file: DataFile) -> PromptFormat:
    task = config.task or _inferred_task(config, first_file)
    check_settings(task, config.data)
    settings = config.data.model_dump(include=set(PromptFormat.model_fields))
    return PromptFormat(task=task, **settings | {"chat_template": read_chat_template(config.data.chat_template)})


def _inferred_task(config: Config, file: DataFile) -> Task:
    row = next(_rows(file))
    try:
        return infer_task(row.fields, config.data)
    except RowError as error:
        raise row.error(error) from None
