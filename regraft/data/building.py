"""One pass over the files, which writes the training tokens, the held-out rows and their summary."""

from array import array
from collections.abc import Iterator
from pathlib import Path

from regraft.config import Config
from regraft.data import formatting
from regraft.data.encoding import Encoder
from regraft.data.eval_rows import EVAL_ROWS, digest_of, read_eval_rows
from regraft.data.examples import Encoded
from regraft.data.rows import Row
from regraft.data.sources import DataFiles
from regraft.data.split import Grouper, sided_rows
from regraft.data.store import StoreWriter, TokenStore
from regraft.data.summary import SUMMARY, DataCounts, DataSummary
from regraft.data.tally import NOTHING_HELD_OUT, OVERLAP, Tally
from regraft.errors import InputError
from regraft.models.base import Base
from regraft.models.parents import Parents
from regraft.models.tokenizer import load_tokenizer
from regraft.models.trained_rows import TrainedRows, save_trained_rows


class DataBuilder:
    def __init__(self, config: Config, base: Base, files: DataFiles, parents: Parents) -> None:
        self._data, self._train, self._held_out = config.data, files.train, files.held_out
        self._format = formatting.choose_format(config.task, config.data, files.first_row())
        self._max_length = min(config.data.max_length, base.shape.max_positions or config.data.max_length)
        new_tokens = list(dict.fromkeys([*parents.tokens, *config.model.new_tokens]))
        tokenizer = load_tokenizer(parents.tokenizer or base.folder, base.trust_remote_code, new_tokens)
        self._encoder = Encoder(tokenizer, self._format, self._max_length, new_tokens)
        self._vocabulary = formatting.plan_vocabulary(
            self._encoder, tokenizer, base, new_tokens, config.model.new_tokens
        )
        self._tally = Tally()
        self._trained_prompts, self._held_out_prompts = array("Q"), array("Q")
        self._uses_tools = False

    def write(self, out: Path) -> None:
        grouper = Grouper(self._encoder.layout, self._data.group_by)
        with StoreWriter(out) as writer, (out / EVAL_ROWS).open("w", encoding="utf-8") as eval_lines:
            for row, weight, is_held_out in sided_rows(self._data, grouper, self._train, self._held_out):
                encoded = self._encoder.encode(row)
                self._tally.count(row, encoded)
                if encoded.examples and is_held_out:
                    eval_lines.write(grouper.for_evaluation(row).to_line())
                    self._held_out_prompts.append(encoded.prompt_hashes[-1])
                elif encoded.examples:
                    self._train_on(row, encoded, weight, writer)
        if not self._trained_prompts:
            raise self._nothing_left("train")
        if self._held_out and not self._held_out_prompts:
            raise self._nothing_left("eval")
        store = TokenStore(out)
        save_trained_rows(out, store.row_ids(), self._trained_prompts)
        self._summarise(store, out).save(out / SUMMARY)

    def _train_on(self, row: Row, encoded: Encoded, weight: float, writer: StoreWriter) -> None:
        writer.add(encoded.examples, row.id, weight)
        self._trained_prompts.extend(encoded.prompt_hashes)
        self._uses_tools |= encoded.uses_tools

    def _count_overlap(self, out: Path) -> int:
        trained, count = TrainedRows(out), 0
        for held, prompt in zip(read_eval_rows(out / EVAL_ROWS), self._held_out_prompts, strict=True):
            if trained.has_any([prompt]):
                count += 1
                self._tally.note(held.origin, OVERLAP)
        return count

    def _summarise(self, store: TokenStore, out: Path) -> DataSummary:
        counts = DataCounts(
            train_rows=len(store.row_ids()),
            eval_rows=len(self._held_out_prompts),
            dropped_rows=self._tally.dropped,
            truncated_rows=self._tally.truncated,
            overlapping_rows=self._count_overlap(out),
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
            eval_digest=digest_of(read_eval_rows(out / EVAL_ROWS)),
            warnings=list(self._warnings(counts)),
        )

    def _warnings(self, counts: DataCounts) -> Iterator[str]:
        yield from formatting.format_warnings(self._format, self._encoder.chat_template, self._uses_tools)
        yield from self._tally.sentences()
        if self._max_length < self._data.max_length:
            yield f"data.max_length is lowered to {self._max_length}, the most that the base takes."
        if not counts.eval_rows:
            yield NOTHING_HELD_OUT

    def _nothing_left(self, side: str) -> InputError:
        reasons = " ".join(self._tally.sentences())
        return InputError(f"data.{side}: no rows are left. {reasons} Raise data.max_length, or correct the rows.")
