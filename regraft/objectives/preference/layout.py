"""Reads and tokenises a preference row as two supervised ones: with its good answer, and with its bad one."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from typing import Any

from regraft.data.detection import WORSE
from regraft.data.formats import Sample
from regraft.data.preferences import Judged, Text, column_of, read_judged, read_thumb, thumb_column
from regraft.data.rows import Cells, Fields, RowError, Template, as_text, columns_in, plain_name, with_plain_names
from regraft.data.tokenize import EMPTY, Encoded, Example, ReadRow
from regraft.models.metadata import PreferenceFormat, PromptFormat
from regraft.objectives.sft.own_answers import OpenEncoder, OpenLayout

TASK = "preference"
GOOD, BAD = 0, 1


def judging(asked: PromptFormat, rejected: str | None, task: str = TASK) -> PromptFormat:
    """The format of preference rows, for a model that is `asked` in this one."""
    own = PreferenceFormat(asked_as=asked.task, rejected=rejected)
    return asked.model_copy(update={"task": task, "preference": own})


class PreferenceLayout(OpenLayout):
    """It reads a row with the answer on one side, or with the other if the row has no such."""

    def __init__(self, of_rows: PromptFormat, side: int = GOOD, section: str = "data") -> None:
        assert of_rows.preference
        super().__init__(of_rows, section)
        self._side = side
        good, bad = of_rows.completion, of_rows.preference.rejected
        self._good = Template(good, f"{section}.completion", keeps_json_valid=True) if good else None
        self._bad = Template(bad, f"{of_rows.task}.rejected", keeps_json_valid=True) if bad else None
        self._in_templates = set(map(plain_name, columns_in(f"{of_rows.prompt} {good}")))

    def answers(self, fields: Fields) -> tuple[Text | None, Text | None]:
        if not self._good:
            return (judged := read_judged(fields)).good, judged.bad
        # An answer that is itself "yes" or "no" must not be taken for a thumb.
        others = {name: cell for name, cell in with_plain_names(fields).items() if name not in self._in_templates}
        first, worse = self._good.render(fields), self._worse_answer(fields, others)
        if worse is not None:
            return first, worse
        return (first, None) if read_thumb(others) else (None, first)

    def _worse_answer(self, fields: Fields, others: Fields) -> str | None:
        if not self._bad:
            return as_text(others[name]) if (name := column_of(others, WORSE)) else None
        if not thumb_column(others):
            return self._bad.render(fields)
        with suppress(RowError):
            return self._bad.render(fields) or None
        return None

    def _judged(self, fields: Fields) -> Judged:
        return read_judged(fields)

    def read_escaped(self, fields: Fields, escape: Callable[[Any], Any]) -> Sample:
        return self._supervised.read_escaped(self._own_side(fields), escape)

    def cells(self, fields: Fields) -> Cells:
        inputs, answer = self._supervised.cells(own := self._own_side(fields))
        last = own.get("messages", [])[-1:] if not self._good else []
        return Cells(inputs, last[0]["content"] if last else answer)

    def unread_columns(self, fields: Fields) -> list[str]:
        return self._supervised.unread_columns(self._own_side(fields))

    def _own_side(self, fields: Fields) -> Fields:
        answers = self.answers(fields)
        answer = answers[1 - self._side] if answers[self._side] is None else answers[self._side]
        assert answer is not None
        return self.answered(fields, answer)


class PreferenceEncoder(OpenEncoder[PreferenceLayout]):
    """A row's examples are always two, the good one first. The side that it lacks is empty."""

    layout_type = PreferenceLayout

    @cached_property
    def _bad(self) -> PreferenceLayout:
        return PreferenceLayout(self._of_rows, BAD)

    def encode_read(self, read: ReadRow) -> Encoded:
        good, bad = (answer is not None for answer in self.layout.answers(read.row.fields))
        sides = [super().encode_read(read)]
        if good and bad:
            sides.append(super().encode_read(self._read_by(self._bad, read.row)))
        if reason := next(filter(None, map(self._reason_to_drop, sides)), None):
            return Encoded(dropped_because=reason)
        whole = [side.examples[0] for side in sides]
        # An answer that is too long can still be judged by its beginning.
        limit = self.limit_for(whole[0].input_ids, self.limit)
        cut = [Example(one.input_ids[:limit], one.labels[:limit]) for one in whole]
        if good and bad and cut[GOOD] == cut[BAD]:
            how = "" if whole[GOOD] == whole[BAD] else f" within data.max_length ({self.limit} tokens)"
            return Encoded(dropped_because=f"the two answers are equal{how}")
        first, question = sides[0], sides[0].question
        return replace(
            first,
            examples=[cut[0] if good else EMPTY, cut[-1] if bad else EMPTY],
            question=question and replace(question, answer=question.answer if good else ""),
            label_bytes=first.label_bytes if good else 0,
            truncated=cut != whole,
            has_special_text=any(side.has_special_text for side in sides),
            lost=list(dict.fromkeys(what for side in sides for what in side.lost)),
        )

    def _reason_to_drop(self, side: Encoded) -> str | None:
        if side.dropped_because or not side.question:
            return side.dropped_because
        if len(side.examples) > 1:
            return "an answer has several turns, which the chat template cannot write as one sequence"
        if len(side.question.prompt_ids) >= self.limit_for(side.question.prompt_ids, self.limit):
            return f"the prompt alone fills data.max_length ({self.limit} tokens)"
        return None
