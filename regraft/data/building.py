"""One pass over the files, which writes the training tokens, the held-out rows and their summary."""

from array import array
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np

from regraft.config import Config
from regraft.data import formatting
from regraft.data.encoding import Encoder
from regraft.data.examples import Encoded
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
from regraft.models.tokenizer import load_tokenizer
from regraft.records import digest


class DataBuilder:
    def __init__(self, config: Config, base: Base, train: list[DataFile], held_out: list[DataFile]) -> None:
        self._data, self._train, self._held_out = config.data, train, held_out
        self._format = formatting.choose_format(config, next(_rows(train[0])))
        self._max_length = min(config.data.max_length, base.shape.max_positions or config.data.max_length)
        new_tokens = list(dict.fromkeys(config.model.new_tokens))
        tokenizer = load_tokenizer(base.folder, base.trust_remote_code, new_tokens)
        self._encoder = Encoder(tokenizer, self._format, self._max_length, new_tokens)
        self._vocabulary = formatting.plan_vocabulary(self._encoder, tokenizer, base, new_tokens)
        self._tally = Tally()
        self._trained_prompts = array("Q")
        self._uses_tools = False

    def write(self, out: Path) -> None:
        unmarked = out / "unmarked.jsonl"
        with StoreWriter(out) as writer, unmarked.open("w", encoding="utf-8") as eval_lines:
            for row, weight, is_held_out in self._sided_rows():
                encoded = self._encoder.encode(row)
                self._tally.count(row, encoded)
                if encoded.examples and is_held_out:
                    eval_lines.write(EvalRow(row.fields, row.origin, encoded.prompt_hashes[-1]).to_line())
                elif encoded.examples:
                    self._train_on(row, encoded, weight, writer)
        if not self._trained_prompts:
            raise self._nothing_left("train")
        eval_ids = self._mark_overlap(unmarked, out / EVAL_ROWS)
        if self._held_out and not eval_ids:
            raise self._nothing_left("eval")
        self._summarise(TokenStore(out), eval_ids).save(out / SUMMARY)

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

    def _train_on(self, row: Row, encoded: Encoded, weight: float, writer: StoreWriter) -> None:
        writer.add(encoded.examples, row.id, weight)
        self._trained_prompts.extend(encoded.prompt_hashes)
        self._uses_tools |= encoded.uses_tools

    def _mark_overlap(self, unmarked: Path, marked: Path) -> list[tuple[int, bool]]:
        """Returns each evaluation row's id, and whether its prompt is in the training data."""
        prompts = np.fromiter((held.prompt_hash for held in read_eval_rows(unmarked)), np.uint64)
        overlap = np.isin(prompts, np.frombuffer(self._trained_prompts, np.uint64)).tolist()
        ids = []
        with marked.open("w", encoding="utf-8") as lines:
            for held, seen in zip(read_eval_rows(unmarked), overlap, strict=True):
                lines.write(replace(held, in_training=seen).to_line())
                ids.append((held.row.id, seen))
                if seen:
                    self._tally.note(held.origin, "of the evaluation data with a prompt that is also trained on")
        unmarked.unlink()
        return ids

    def _summarise(self, store: TokenStore, eval_ids: list[tuple[int, bool]]) -> DataSummary:
        counts = DataCounts(
            train_rows=len(store.row_ids()),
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
            prompt_format=formatting.exported_format(self._format, self._encoder.chat_template, self._uses_tools),
            vocabulary=self._vocabulary,
            max_length=self._max_length,
            tokens_digest=store.tokens_digest(),
            eval_digest=digest(sorted(eval_ids)),
            warnings=list(self._warnings(counts)),
        )

    def _warnings(self, counts: DataCounts) -> Iterator[str]:
        yield from formatting.format_warnings(self._format, self._encoder.chat_template, self._uses_tools)
        yield from self._tally.sentences()
        if self._max_length < self._data.max_length:
            yield f"data.max_length is lowered to {self._max_length}, the most that the base takes."
        if not counts.eval_rows:
            yield "No rows are held out, so the model will not be evaluated. Set data.eval or data.group_by."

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
