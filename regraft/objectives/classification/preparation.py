"""Prepares a classifier's data: the tokens, the labels, the calibration rows, and the rows to be scored."""

from __future__ import annotations

import json
import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from functools import cached_property
from itertools import chain, islice
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple, TextIO

from regraft.config import Config
from regraft.config.schema.evaluation import SetConfig
from regraft.data.readers import DataFile, rows_of
from regraft.data.rows import Row, RowError, normalised_hash, short_hash
from regraft.data.sources import DataFiles
from regraft.data.split import Grouper, sided_rows
from regraft.data.stats import NOTHING_HELD_OUT, OVERLAP, SUMMARY, DataCounts, DataSummary, LabelSpellings, RowWarnings
from regraft.data.store import EVAL_ROWS, EvalRow, RowSet, StoreWriter, digest_of, read_eval_rows, stored_rows
from regraft.data.tokenize import EMPTY
from regraft.errors import InputError
from regraft.lora.parents import Parents
from regraft.models.base import Base
from regraft.models.metadata import PromptFormat, TrainedRows, Vocabulary, save_trained_rows
from regraft.models.sentence_transformers import EmbeddingFormat
from regraft.models.tokenizer import load_tokenizer
from regraft.objectives.classification.layout import TASK, LabelEncoder, LabelLayout, Labelled, choose_format
from regraft.objectives.classification.store import TEXTS, LabelSet, LabelStore, save_labels
from regraft.objectives.embedding.embedding_tokenizer import Tokens, own_format, refuse_keys_of_language_models
from regraft.records import digest

if TYPE_CHECKING:
    from regraft.models.tokenizer import Tokenizer

MOST_LABELS = 5000
_ROWS_AT_ONCE = 1000
_FEWEST_CALIBRATING, _MOST_CALIBRATING = 50, 1000
_ROWS_TO_SPARE_ONE = 4


def data_format(config: Config, first_row: Row) -> PromptFormat:
    refuse_keys_of_language_models(config.data, TASK)
    return choose_format(config.data, config.classification.separator, first_row)


def vector_format(base: Base, tokenizer: Tokenizer, max_length: int) -> EmbeddingFormat:
    """An embedder keeps its pooling. For any other base the mean over the tokens tells most before training."""
    own = own_format(base.folder, base.shape, tokenizer)
    return EmbeddingFormat(
        pooling="mean" if own.appends_stop else own.pooling,
        max_length=min(own.max_length, max_length),
        lowercase=own.lowercase,
        appends_stop=own.appends_stop,
    )


def input_hash(read: Labelled) -> int:
    """Of the row's own words, so that it is recognised under any template, letter case or punctuation."""
    return normalised_hash(" ".join(read.inputs))


class _Kept(NamedTuple):
    """Of a training row."""

    labels: list[str]
    is_a_list: bool
    origin: str
    id: int
    inputs: int
    group: int


def _gradient_hashes(rows: Iterable[_Kept]) -> list[int]:
    """Recorded only for rows that the adapter learns from, so that no descendant calibrates on those."""
    return [short_hash(["gradient", one]) for row in rows for one in (row.id, row.inputs)]


class LabelDataBuilder:
    def __init__(self, config: Config, base: Base, files: DataFiles, parents: Parents) -> None:
        self._config, self._files = config, files
        self._ancestors = [TrainedRows(folder) for folder in (base.folder, *(one.folder for one in parents.all))]
        new_tokens = list(dict.fromkeys([*parents.tokens, *config.model.new_tokens]))
        tokenizer = load_tokenizer(parents.tokenizer or base.folder, base.trust_remote_code, new_tokens)
        trained_ids = sorted(map(tokenizer.get_vocab().__getitem__, config.model.new_tokens))
        self._vocabulary = Vocabulary(new_tokens=new_tokens, trained_ids=trained_ids, stop_ids=[])
        self._embedding = vector_format(base, tokenizer, config.data.max_length)
        self._format = data_format(config, files.first_row()).model_copy(update={"embedding": self._embedding})
        self._layout, self._encoder = LabelLayout(self._format), LabelEncoder(tokenizer, self._embedding)
        self._grouper = Grouper(self._layout, config.data.group_by)
        self._warnings, self._spellings = RowWarnings(), LabelSpellings()
        self._kept, self._held_out, self._counts = list[_Kept](), list[int](), Counter[str]()

    def write(self, out: Path) -> None:
        with (
            StoreWriter(out) as writer,
            (out / TEXTS).open("w", encoding="utf-8") as texts,
            (out / EVAL_ROWS).open("w", encoding="utf-8") as eval_lines,
        ):
            for row, weight, is_held_out, read, tokens in self._usable_rows():
                if is_held_out:
                    eval_lines.write(self._grouper.for_evaluation(row).to_line())
                    self._held_out.append(input_hash(read))
                else:
                    writer.add([EMPTY.followed_by(tokens.input_ids, [])], row.id, weight)
                    self._keep(row, read, texts)
        self._require_enough()
        calibrates = self._calibration_rows()
        labels = LabelSet(names=sorted(self._counts), is_multi_label=self._has_lists)
        save_labels(out, labels, [row.labels for row in self._kept], [row.group for row in self._kept], calibrates)
        store, learnt = LabelStore(out), (row for row, aside in zip(self._kept, calibrates, strict=True) if not aside)
        save_trained_rows(out, store.row_ids(), [row.inputs for row in self._kept], _gradient_hashes(learnt))
        self._summarise(store, out).save(out / SUMMARY)

    def _usable_rows(self) -> Iterator[tuple[Row, float, bool, Labelled, Tokens]]:
        rows = sided_rows(self._config.data, self._grouper, self._files.train, self._files.held_out)
        while some := list(islice(rows, _ROWS_AT_ONCE)):
            usable = [(*one, read) for one in some if (read := self._read(one[0]))]
            for one, tokens in zip(usable, self._encoder.encode([read.texts for *_, read in usable]), strict=True):
                if tokens.truncated:
                    self._warnings.truncated += 1
                    self._warnings.note(one[0].origin, f"cut to {self._embedding.max_length:,} tokens")
                yield *one, tokens

    def _read(self, row: Row) -> Labelled | None:
        read = self._layout.read_row(row)
        if read.dropped_because:
            self._warnings.dropped += 1
            self._warnings.note(row.origin, f"dropped because {read.dropped_because}")
            return None
        for label in read.labels:
            self._spellings.add(label, row.origin)
        return read

    def _keep(self, row: Row, read: Labelled, texts: TextIO) -> None:
        print(json.dumps([row.origin, *read.texts]), file=texts)
        hashes = row.id, input_hash(read), self._grouper.group(row)
        self._kept.append(_Kept(read.labels, read.is_a_list, row.origin, *hashes))
        self._counts.update(read.labels)
        if len(self._counts) > MOST_LABELS:
            raise row.error(
                f"data.completion gives over {MOST_LABELS:,} different labels, which is the most that a classifier "
                "takes. Name the column with the labels or, for answers in free text, set task: completion"
            )

    def _require_enough(self) -> None:
        reasons = "".join(f" {sentence}" for sentence in self._warnings.sentences())
        for side, is_empty in {"train": not self._kept, "eval": self._files.held_out and not self._held_out}.items():
            if is_empty:
                raise InputError(f"data.{side}: no rows are left.{reasons} Correct the rows.")
        if len({tuple(row.labels) for row in self._kept}) < 2:
            raise InputError(
                f"data.train: all rows have the same label, so there is nothing to tell apart.{reasons} "
                "Add rows of another label, or name another column in data.completion."
            )

    @cached_property
    def _has_lists(self) -> bool:
        """Clients of such a model get lists, so a stray cell must not decide it."""
        lists = [row for row in self._kept if row.is_a_list]
        if 2 * len(lists) >= len(self._kept):
            return True
        if stray := next((row for row in lists if len(row.labels) != 1), None):
            raise InputError(
                f"{stray.origin}: it has a list of {len(stray.labels)} labels, but most rows have a plain label. "
                "Correct it or, if rows may have several labels, set classification.separator."
            )
        return False

    def _calibration_rows(self) -> list[bool]:
        """The same share of each label, in whole groups. Hashes choose them, so that few change from night to night."""
        rows, wanted = len(self._kept), self._config.classification.calibration_fraction
        share = min(max(wanted, min(2 * wanted, _FEWEST_CALIBRATING / rows)), _MOST_CALIBRATING / rows, 0.5)
        counts = Counter(map(self._stratum, self._kept))
        room = Counter({one: _rounded(share * n, one) for one, n in counts.items() if n >= _ROWS_TO_SPARE_ONE})
        groups: dict[int, list[_Kept]] = defaultdict(list)
        for row in self._kept:
            groups[row.group].append(row)
        chosen: set[int] = set()
        # A correction is there to be learnt, and an approved answer would make the model look surer than it is.
        feedback = {self._grouper.group(row) for file in self._files.train if file.is_feedback for row in rows_of(file)}
        for group in sorted(groups.keys() - feedback, key=lambda group: short_hash(["calibration", group])):
            needed = Counter(map(self._stratum, groups[group]))
            # A large group may overshoot, as long as most rows of each label stay.
            if all(room[one] > 0 and n - room[one] <= counts[one] / 4 for one, n in needed.items()):
                hashes = _gradient_hashes(groups[group])
                if not any(ancestor.has_any(hashes) for ancestor in self._ancestors):
                    chosen.add(group)
                    room.subtract(needed)
        return [row.group in chosen for row in self._kept]

    def _stratum(self, row: _Kept) -> str:
        """Its rarest label."""
        return min(row.labels, key=self._counts.__getitem__, default="")

    def _summarise(self, store: LabelStore, out: Path) -> DataSummary:
        trained, overlapping = TrainedRows(out), 0
        for held, inputs in zip(read_eval_rows(out / EVAL_ROWS), self._held_out, strict=True):
            if trained.has_any([inputs]):
                overlapping += 1
                self._warnings.note(held.origin, OVERLAP)
        tokens, order = int(store.index["length"].sum()), store.canonical_order()
        counts = DataCounts(
            train_rows=len(store),
            eval_rows=len(self._held_out),
            dropped_rows=self._warnings.dropped,
            truncated_rows=self._warnings.truncated,
            overlapping_rows=overlapping,
            train_sequences=len(store),
            train_tokens=tokens,
            label_tokens=tokens,
            digest=store.rows_digest(),
        )
        return DataSummary(
            counts=counts,
            prompt_format=self._format,
            vocabulary=self._vocabulary,
            max_length=self._embedding.max_length,
            tokens_digest=digest(store.tokens_digest(), store.calibrates[order].tolist()),
            eval_digest=digest_of(read_eval_rows(out / EVAL_ROWS)),
            warnings=[*self._warnings.sentences(), *self._spellings.sentences(), *self._about_labels()],
        )

    def _about_labels(self) -> Iterator[str]:
        """Without the labels themselves, which may be private."""
        if lonely := [row.origin for row in self._kept for label in row.labels if self._counts[label] == 1]:
            yield (
                f"{len(lonely):,} of {len(self._counts):,} labels {'has' if len(lonely) == 1 else 'have'} only one "
                f"training row (first: {lonely[0]}). Add rows, or correct the label if it is a slip."
            )
        if not self._has_lists and (mark := _joining_mark(self._counts)):
            yield f"Some labels look like several joined by '{mark}'. If so, set classification.separator: '{mark}'."
        if not self._held_out:
            yield NOTHING_HELD_OUT


def _rounded(rows: float, label: str) -> int:
    """Of the labels that are due under half a row, some give one. If all did, they would outweigh the common ones."""
    return math.ceil(rows - 0.5) or int(short_hash(["calibration", label]) < rows * 2**64)


def _joining_mark(labels: Iterable[str]) -> str | None:
    known = set(labels)

    def joins(mark: str) -> bool:
        return any(mark in label and {part.strip() for part in label.split(mark)} <= known for label in known)

    return next(filter(joins, "|;,"), None)


def prepare_held_out(config: Config, files: DataFiles, models_own: PromptFormat | None) -> RowSet:
    """The rows that a run of this config would hold out."""
    data, train = config.data, [] if config.data.eval else files.train
    first_row = next(rows_of([*train, *files.held_out][0]))
    is_its_own = models_own and not data.prompts and can_read(models_own, first_row)
    prompt_format = models_own if models_own and is_its_own else data_format(config, first_row)
    grouper = Grouper(LabelLayout(prompt_format), data.group_by)

    def rows() -> Iterable[EvalRow]:
        sided = sided_rows(data, grouper, train, files.held_out)
        return (grouper.for_evaluation(row) for row, _, is_held_out in sided if is_held_out)

    return stored_rows(rows, train + files.held_out, prompt_format, (data.settings(), bool(files.held_out)))


def prepare_set(section: str, settings: SetConfig, files: list[DataFile], held_out: RowSet) -> RowSet:
    if settings.task not in (None, TASK) or settings.text or settings.system is not None:
        raise InputError(f"{section} is a language model's set, but the model is a classifier. Remove the set.")
    usual, first_row = held_out.prompt_format, next(rows_of(files[0]))
    assert usual.classification
    is_usual = not settings.prompts and can_read(usual, first_row)
    own = usual if is_usual else choose_format(settings, usual.classification.separator, first_row, section)
    grouper = Grouper(LabelLayout(own, section), settings.group_by, section)

    def rows() -> Iterable[EvalRow]:
        return map(grouper.for_evaluation, chain(*map(rows_of, files)))

    return stored_rows(rows, files, own, settings.group_by).model_copy(update={"imposes_format": not is_usual})


def can_read(prompt_format: PromptFormat, row: Row) -> bool:
    try:
        LabelLayout(prompt_format).read(row.fields)
    except RowError:
        return False
    return True
