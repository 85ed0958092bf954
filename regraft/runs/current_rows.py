"""The rows that a config stands for today: its files' rows, with its server's feedback, and without the erased ones."""

from __future__ import annotations

import json
import logging
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import regraft
from regraft.config.schema import Config
from regraft.config.schema.types import TracesSource
from regraft.data.erased import ErasedRows
from regraft.data.feedback import Taught
from regraft.data.formats import Chat
from regraft.data.image_rows import longest_sides, with_marks
from regraft.data.readers import JOINED, DataFile, joined_line, rows_of, unchanged
from regraft.data.rows import Fields, Row, RowError, as_text, look_up, normalised_hash, short_hash
from regraft.data.sources import DataFiles, listed
from regraft.data.split import Reading
from regraft.errors import InputError, TransientError
from regraft.images.marks import IMAGES, images_of
from regraft.objectives.registry import default_objective, resolve_objective, stated_objective
from regraft.records import digest, file_digest
from regraft.system import folders
from regraft.tracking import is_blank

if TYPE_CHECKING:
    from regraft.tracking.traces import Judged

log = logging.getLogger(__name__)

_ROWS = "rows"


class CurrentFiles(DataFiles):
    def __init__(self, config: Config, needs_mlflow: bool = True) -> None:
        super().__init__(config.data, config.evaluate.sets)
        self._config, self._needs_mlflow = config, needs_mlflow
        objective = stated_objective(config) or default_objective()
        if not objective.takes_images and (config.data.images or config.data.image_size):
            key = "data.images" if config.data.images else "data.image_size"
            raise InputError(f"{key}: {objective.head.makes} takes no images. Remove it, or train a model that writes.")
        self._as_found = objective.find_files(config)

    @cached_property
    def train(self) -> list[DataFile]:
        own = self.without_erased(self._as_found.train, "data.train")
        sources = {n: one for n, one in enumerate(listed(self._config.data.train)) if isinstance(one, TracesSource)}
        files = _Feedback(self._config, own, self._tested, self._erased).added_from(sources) if sources else own
        if sources and not files:
            raise InputError(
                "data.train has no rows: no answer has been approved or corrected yet. Add a file of rows."
            )
        return files

    @cached_property
    def held_out(self) -> list[DataFile]:
        return self.without_erased(self._as_found.held_out, "data.eval")

    @cached_property
    def corpus(self) -> list[DataFile]:
        return self.without_erased(self._as_found.corpus, "data.corpus")

    @cached_property
    def sets(self) -> dict[str, list[DataFile]]:
        return {key: self.without_erased(files, key) for key, files in self._as_found.sets.items()}

    @property
    def as_exported(self) -> DataFiles:
        return self._as_found

    @cached_property
    def _erased(self) -> ErasedRows:
        if is_blank():
            return ErasedRows()
        from regraft.tracking.erasures import read_erased  # MLflow takes seconds to import.

        try:
            return read_erased(self._config.name)
        except TransientError as error:
            if self._needs_mlflow:
                raise
            log.warning("%s. So any rows that were erased are read too.", error.cause)
            return ErasedRows()

    def _tested(self) -> list[DataFile]:
        return [*self.held_out, *(file for files in self.sets.values() for file in files)]

    def without_erased(self, files: list[DataFile], key: str) -> list[DataFile]:
        if not (files and (erased := self._erased)):
            return files
        corpora = {one: _without(one, erased.digest, erased.has) for one in {file.corpus for file in files} if one}
        left = (
            _without(replace(one, corpus=corpora[one.corpus]) if one.corpus else one, erased.digest, erased.has)
            for one in files
        )
        if not (kept := list(filter(None, left))):
            raise InputError(f"{key}: all of its rows have been erased. Name other rows.")
        return kept


class _Lesson(NamedTuple):
    fields: Fields
    trace: str
    entry: int
    is_a_correction: bool
    prompt_key: int


class _Feedback:
    def __init__(
        self, config: Config, own: list[DataFile], tested: Callable[[], list[DataFile]], erased: ErasedRows
    ) -> None:
        self._config, self._own, self._tested, self._erased = config, own, tested, erased
        like = self._like = next(rows_of(own[0])) if own else None
        self._objective = (
            resolve_objective(config, lambda: like.fields) if like else stated_objective(config) or default_objective()
        )
        self._layout: Reading | None = self._objective.row_layout(config, like) if like else None

    def added_from(self, sources: dict[int, TracesSource]) -> list[DataFile]:
        """The user's files come first, since the first row tells what kind they all are."""
        if not (lessons := self._lessons(sources)):
            return self._own
        known = {key: row.fields for file in self._own for row in rows_of(file) if (key := self._key(row)) in lessons}
        tested = {one.prompt_key for one in lessons.values()}.intersection(self._tested_prompts())
        # An approval adds nothing to a row that the user has, and would take it out of the gate.
        lessons = {
            key: one
            for key, one in lessons.items()
            if one.is_a_correction or not (key in known or one.prompt_key in tested)
        }
        replaced = lessons.keys() & known.keys()
        corrections = sum(one.is_a_correction for one in lessons.values())
        message = "Feedback: %d corrected answers, of which %d replace a row, and %d %s."
        others = "with a thumb" if self._objective.learns_from_bad_answers else "approved ones"
        log.info(message, corrections, len(replaced), len(lessons) - corrections, others)
        why = digest(sorted(replaced), self._config.data.settings(), self._config.task)
        own = (
            _without(one, why, lambda fields: self._key(Row(fields, "")) in replaced) if replaced else one
            for one in self._own
        )
        files = (self._file(entry, source, lessons, known) for entry, source in sources.items())
        return list(filter(None, [*own, *files]))

    def _lessons(self, sources: dict[int, TracesSource]) -> dict[int, _Lesson]:
        """By their prompt. Its latest correction wins, or else its latest approval.

        Where bad answers teach too, each answer to a prompt has its own lesson.
        """
        from regraft.tracking.traces import Traces

        takes_bad = self._objective.learns_from_bad_answers
        judged = [(one, entry) for entry, source in sources.items() for one in Traces(source.traces).judged(takes_bad)]
        lessons, unfit = dict[int, _Lesson](), defaultdict(list)
        for one, entry in sorted(judged, key=lambda pair: pair[0].time):
            try:
                key, lesson = self._lesson(one, entry)
            except RowError as error:
                unfit[str(error).partition(". ")[0]].append(one.exchange.id)
                continue
            is_outranked = key in lessons and lessons[key].is_a_correction and not lesson.is_a_correction
            if not (is_outranked or self._erased.has(lesson.fields)):
                lessons[key] = lesson
        for reason, ids in unfit.items():
            log.warning("Feedback on %d traces is left out, because %s (first: %s).", len(ids), reason, ids[0])
        return lessons

    def _lesson(self, judged: Judged, entry: int) -> tuple[int, _Lesson]:
        exchange, correction = judged.exchange, judged.correction
        is_whole = exchange.finish_reason != "length"  # Otherwise it would be trained with an end that it never had.
        if not is_whole and (judged.is_approved or correction is None):
            raise RowError(f"the {'approved' if judged.is_approved else 'rejected'} answer was cut short")
        request = with_marks(exchange.request)
        if correction is None:
            taught = Taught(request, exchange.answer, is_good=judged.is_approved)
        else:
            taught = Taught(request, correction, instead_of=exchange.answer if is_whole else None)
        if not (taught.answer_message["content"].strip() or "tool_calls" in taught.answer_message):
            raise RowError("the answer is empty")
        fields = self._objective.feedback_row(self._config, self._like, taught)
        row = Row(fields if request == exchange.request else {IMAGES: ""} | fields, exchange.id)
        self._layout = self._layout or self._objective.row_layout(self._config, row)
        prompt = _prompt_key(self._layout, row.fields)
        key = short_hash([prompt, exchange.answer]) if self._objective.learns_from_bad_answers else prompt
        return key, _Lesson(row.fields, exchange.id, entry, correction is not None, prompt)

    def _key(self, row: Row) -> int:
        assert self._layout
        try:
            return _prompt_key(self._layout, row.fields)
        except RowError as error:
            raise row.error(error) from None

    def _tested_prompts(self) -> Iterator[int]:
        assert self._layout
        for file in self._tested():
            with suppress(RowError):  # An evaluation set may have rows of another kind.
                yield from (_prompt_key(self._layout, row.fields) for row in rows_of(file))

    def _file(
        self, entry: int, source: TracesSource, lessons: dict[int, _Lesson], known: dict[int, Fields]
    ) -> DataFile | None:
        lines = [
            json.dumps([one.trace, dict(self._bookkeeping(key, known.get(key))) | one.fields])
            for key, one in sorted(lessons.items())
            if one.entry == entry
        ]
        if not lines:
            return None
        path = folders.cached("feedback", digest(lines), lambda out: _write_lines(out / _ROWS, lines)) / _ROWS
        label, address = f"the traces of {source.traces}", digest("traces", source.traces, entry)
        file = DataFile(label, address, True, path, JOINED, source.weight, file_digest(path), entry, is_feedback=True)
        return replace(file, image_sides=longest_sides({key for row in rows_of(file) for key in images_of(row.fields)}))

    def _bookkeeping(self, key: int, replaced: Fields | None) -> Iterator[tuple[str, object]]:
        """A correction keeps its row's id and group, so that it counts as that row with another answer."""
        for column in filter(None, [self._config.data.id, self._config.data.group_by]):
            yield column, look_up(replaced, column, "data") if replaced else f"feedback-{key:016x}"


def _prompt_key(layout: Reading, fields: Fields) -> int:
    """A conversation's prompt is all before its last answer. Its opening alone may be everyone's "Hi"."""
    sample = layout.read(fields)
    is_a_conversation = isinstance(sample, Chat) and sum(one["role"] == "assistant" for one in sample.messages) > 1
    return normalised_hash(" ".join(sample.own_texts[:-1] if is_a_conversation else map(as_text, sample.inputs)))


def _without(file: DataFile, why: str, is_left_out: Callable[[Fields], bool]) -> DataFile | None:
    """The very file if it has no such row, and None if it has no other. `why` is a digest of the test."""

    @unchanged([file])
    def build(out: Path) -> None:
        if any(is_left_out(row.fields) for row in rows_of(file)):
            _write_lines(out / _ROWS, (joined_line(file, row) for row in rows_of(file) if not is_left_out(row.fields)))

    path = folders.cached("filtered", digest(regraft.__version__, file.content, why), build) / _ROWS
    if not path.exists():
        return file
    return replace(file, path=path, suffix=JOINED, digest=file_digest(path)) if path.stat().st_size else None


def _write_lines(path: Path, lines: Iterable[str]) -> None:
    with path.open("w", encoding="utf-8") as file:
        file.writelines(f"{line}\n" for line in lines)
