"""Turns a text, or a row without an answer, into the prompt that training gave rows like it."""

import json
from collections.abc import Callable

from regraft.data.encoding import Encoder
from regraft.data.messages import is_trained, read_messages
from regraft.data.rows import Fields, Row, RowError
from regraft.data.templates import Template
from regraft.errors import InputError
from regraft.models.card import PromptFormat

# The row gets a stand-in answer and then takes training's own path, so that the two cannot drift apart.
_ANSWER = "a"


class Asker:
    def __init__(self, prompt_format: PromptFormat, encoder_for: Callable[[PromptFormat], Encoder]) -> None:
        self._format = prompt_format
        source = (prompt_format.text or "{text}") if prompt_format.task == "text" else prompt_format.prompt
        self._template = Template(source or "{prompt}", "the model's prompt template")
        self.encoder = encoder_for(prompt_format.model_copy(update={"completion": _ANSWER}))

    def prompt_ids(self, given: str | Fields, origin: str) -> list[int]:
        row = Row(self._fields_of(given, origin) if isinstance(given, str) else given, origin)
        try:
            if self._format.task == "text":
                return self._opening(row)
            if self._format.prompt:
                self._template.values(row.fields)  # so that the error names the model's template, not a config key
            encoded = self.encoder.encode(Row(row.fields if self._format.prompt else _answered(row.fields), origin))
        except RowError as error:
            raise row.error(error) from None
        # A chat that was truncated would be answered at an earlier turn.
        if encoded.question is None or (encoded.truncated and self._format.task == "chat"):
            raise row.error("the prompt is empty, or longer than the model takes. Change it")
        return encoded.question.prompt_ids

    def _fields_of(self, text: str, origin: str) -> Fields:
        columns = self._template.columns
        if len(columns) <= 1:
            return dict.fromkeys(columns, text)
        try:
            fields = json.loads(text)
        except ValueError:
            fields = None
        if not isinstance(fields, dict):
            example = json.dumps(dict.fromkeys(columns, "..."))
            raise InputError(f"{origin}: this model's prompt has several columns. Give them as JSON: {example}.")
        return fields

    def _opening(self, row: Row) -> list[int]:
        """A document's beginning, for the model to go on with."""
        codec = self.encoder.codec
        text = self._template.render(row.fields if self._format.allow_special_tokens else codec.shield(row.fields))
        ids = codec.start_ids + codec.encode(text)
        if not text.strip() or len(ids) >= self.encoder.max_length:
            raise RowError("the text is empty, or longer than the model takes. Change it")
        return ids


def _answered(fields: Fields) -> Fields:
    """A row of a well-known layout, with the stand-in as its last answer."""
    answer = {"role": "assistant", "content": _ANSWER}
    for name in ("messages", "conversations"):
        if fields.get(name) is not None:
            messages = read_messages(fields[name])
            asked = messages[:-1] if messages and is_trained(messages[-1]) else messages
            return fields | {name: [*asked, answer]}
    if "instruction" in fields:
        return fields | {"output": _ANSWER}
    if "prompt" not in fields:
        raise RowError("this row has none of the columns 'prompt', 'messages' and 'instruction'. Add one")
    return fields | {"completion": [answer] if isinstance(fields["prompt"], list) else _ANSWER}
