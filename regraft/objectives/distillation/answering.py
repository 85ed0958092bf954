"""Gives the rows that have no answer the teacher's."""

from collections.abc import Callable, Container, Iterable, Iterator
from dataclasses import replace
from pathlib import Path

from regraft.config import Config
from regraft.data.readers import JOINED, DataFile, joined_line, rows_of, unchanged
from regraft.data.row_ids import keeping
from regraft.data.rows import Fields, Row, RowError, columns_in
from regraft.data.sources import DataFiles
from regraft.data.stats import RowWarnings
from regraft.errors import InputError
from regraft.inference.chat_server import Reply
from regraft.objectives.distillation.asking import Asked, Asker, Request, Shown
from regraft.objectives.distillation.teachers import Teacher
from regraft.objectives.distillation.views import CUT_SHORT, AnswerSlot
from regraft.objectives.interface import Completed, Objective
from regraft.records import digest, file_digest
from regraft.runs.columns import column_patterns, used_columns
from regraft.system import folders

_ROWS, _MOST_UNUSABLE = "rows", 0.5


def file_of(like: DataFile, rows: Iterable[Row]) -> DataFile | None:
    """These rows in the place of a file's own. None if there are none."""
    if not (lines := [f"{joined_line(like, row)}\n" for row in rows]):
        return None

    def build(out: Path) -> None:
        with (out / _ROWS).open("w", encoding="utf-8") as file:
            file.writelines(lines)

    path = folders.cached("answered", digest(lines), build) / _ROWS
    return replace(like, path=path, suffix=JOINED, digest=file_digest(path), header_line=0)


class Answering:
    """A subclass says what a reply is worth."""

    def __init__(self, config: Config, objective: Objective, slot: AnswerSlot, teacher: Teacher) -> None:
        self._config, self._slot, self._teacher = config, slot, teacher
        self._objective, self._warnings = objective, RowWarnings()

    def complete(self, files: DataFiles, request: Callable[[], Request], is_a_dry_run: bool) -> Completed:
        with unchanged(all_files := files.train + files.held_out):
            if not (open_rows := {row.id: row for file in all_files for row in self._open_rows(file)}):
                return Completed(files)
            replies, calls = self._ask(request(), open_rows.values(), is_a_dry_run)
            if is_a_dry_run:
                replies = [reply or Reply(self._stand_in(number)) for number, reply in enumerate(replies)]
            answers = dict(zip(open_rows, map(self._answered, open_rows.values(), replies), strict=True))
            self._require_enough(answers)
            sides = ([self._with(answers, file) for file in side] for side in (files.train, files.held_out))
            train, held_out = (list(filter(None, side)) for side in sides)
        warnings = [*self._warn_of_no_own_answer(all_files, open_rows), *self._warnings.sentences()]
        return Completed(files.with_split(train, held_out), [calls], warnings)

    def _ask(self, request: Request, rows: Iterable[Row], is_a_dry_run: bool) -> Asked:
        teachers = [column for source in request.view.prompt_format.prompts for column in columns_in(source)]
        kept = keeping("|".join([used_columns(self._config, self._objective), *column_patterns(teachers)]))
        asked = [Row(kept(row.fields), row.origin) for row in rows]
        return Asker(self._config, self._teacher, is_a_dry_run).ask(request, asked, self._shown(request))

    def _shown(self, request: Request) -> Shown:
        return request.view.messages

    def _warn_of_no_own_answer(self, files: list[DataFile], open_rows: Container[int]) -> Iterator[str]:
        if self._config.data.completion and all(row.id in open_rows for file in files for row in rows_of(file)):
            yield "No row has what data.completion names, so the teacher answers all. If that is wrong, correct it."

    def _stand_in(self, number: int) -> str:
        """Few enough to pass for labels, and with a number for a metric that looks for one."""
        return f"(answer {number % 500 + 1} of the teacher)"

    def _answer_in(self, reply: Reply) -> str:
        """A RowError says why the reply gives none."""
        if not reply.text.strip():
            raise RowError("the teacher's answer is empty, or the prompt is too long for it")
        return reply.text

    def _open_rows(self, file: DataFile) -> Iterator[Row]:
        for row in rows_of(file):
            try:
                yield from [row] * self._slot.is_empty(row.fields)
            except RowError as error:
                raise row.error(error) from None

    def _answered(self, row: Row, reply: Reply | None) -> Fields | None:
        try:
            if not reply:
                raise RowError("the teacher's server refused the request")
            fields = self._slot.filled(row.fields, self._answer_in(reply))
        except RowError as error:
            self._warnings.note(row.origin, f"dropped because {error}")
            return None
        if reply.cut_short:
            self._warnings.note(row.origin, "whose answer was cut at distill.max_new_tokens, and is given no end")
        return fields | {CUT_SHORT: True} if reply.cut_short else fields

    def _require_enough(self, answers: dict[int, Fields | None]) -> None:
        if (lost := list(answers.values()).count(None)) > max(1, _MOST_UNUSABLE * len(answers)):
            reasons = " ".join(self._warnings.sentences())
            raise InputError(
                f"Of {len(answers):,} replies of the teacher, {lost:,} cannot be used. {reasons} "
                "Check distill.teacher, distill.context and distill.max_new_tokens."
            )

    def _with(self, answers: dict[int, Fields | None], file: DataFile) -> DataFile | None:
        if not any(row.id in answers for row in rows_of(file)):
            return file
        return file_of(
            file, (Row(own, row.origin) for row in rows_of(file) if (own := answers.get(row.id, row.fields)))
        )
