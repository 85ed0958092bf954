"""Reads and tokenises a row of which only the prompt is needed. An answer, if it has one, is the rewards' reference."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from regraft.data.formats import Sample
from regraft.data.messages import has_content
from regraft.data.preferences import Text, read_asked
from regraft.data.rows import Cells, Fields, Template
from regraft.data.tokenize import EMPTY, Encoded, ReadRow
from regraft.models.metadata import PromptFormat, SamplingFormat
from regraft.objectives.sft.own_answers import OpenEncoder, OpenLayout

TASK = "rl"
_STAND_IN = "a"


def sampled(asked: PromptFormat, temperature: float, max_new_tokens: int) -> PromptFormat:
    """The format of prompts, for a model that is `asked` in this one."""
    own = SamplingFormat(asked_as=asked.task, temperature=temperature, max_new_tokens=max_new_tokens)
    return asked.model_copy(update={"task": TASK, "sampling": own})


class PromptLayout(OpenLayout):
    """A row without an answer gets a stand-in, so that its prompt is the very one that training on answers gives."""

    def __init__(self, of_rows: PromptFormat, section: str = "data") -> None:
        super().__init__(of_rows, section)
        source = of_rows.completion
        self._reference = Template(source, f"{section}.completion", keeps_json_valid=True) if source else None

    def reference(self, fields: Fields) -> Text | None:
        if self._format.prompt:
            return text if self._reference and (text := self._reference.render(fields)).strip() else None
        good = read_asked(fields).good or ""
        return good if (good.strip() if isinstance(good, str) else has_content(good[-1])) else None

    def read_escaped(self, fields: Fields, escape: Callable[[Any], Any]) -> Sample:
        return self._supervised.read_escaped(self.answered(fields, self.reference(fields) or _STAND_IN), escape)

    def cells(self, fields: Fields) -> Cells:
        reference = self.reference(fields)
        inputs, _ = self._supervised.cells(self.answered(fields, reference or _STAND_IN))
        return Cells(inputs, reference[-1]["content"] if isinstance(reference, list) else reference)

    def unread_columns(self, fields: Fields) -> list[str]:
        return []  # A reward may read any.


class PromptEncoder(OpenEncoder[PromptLayout]):
    """A row's one example is its prompt, with no label."""

    layout_type = PromptLayout

    def encode_read(self, read: ReadRow) -> Encoded:
        encoded = super().encode_read(read)
        if not (question := encoded.question):
            return Encoded(dropped_because="the prompt is empty")
        if len(encoded.prompt_hashes) > 1:
            return Encoded(dropped_because="its answer has several turns")
        if len(question.prompt_ids) >= self.limit_for(question.prompt_ids, self.limit):
            return Encoded(dropped_because=f"the prompt alone fills data.max_length ({self.limit} tokens)")
        question = question if self.layout.reference(read.row.fields) else replace(question, answer="")
        return replace(encoded, examples=[EMPTY.followed_by(question.prompt_ids, [])], question=question, label_bytes=0)
