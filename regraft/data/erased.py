"""Recognises erased rows by a hash of their whole input, whatever their answer and other columns are."""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Any

from regraft.data.detection import conversation_column
from regraft.data.messages import Message, read_messages
from regraft.data.preferences import is_a_preference_row, read_judged
from regraft.data.rows import Fields, RowError, as_text, look_up, normalised_hash, opened, with_plain_names
from regraft.images.marks import IMAGES
from regraft.records import digest

Columns = tuple[str, ...]
"""Those that hold a row's input."""
CHAT: Columns = ()
"""A conversation's input is all that its user and its tools have said."""


def leaves(value: Any) -> Iterator[str]:
    """Each text in a value, however deep."""
    if isinstance(value := opened(value), dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from leaves(item)
    elif (text := as_text(value)).strip():
        yield text


def input_of(fields: Fields, columns: Columns) -> list[str] | None:
    """None for a row of another layout."""
    images = [marks] if (marks := fields.get(IMAGES)) and IMAGES not in columns else []
    with suppress(RowError):
        if columns != CHAT:
            return images + [as_text(look_up(fields, column, "")) for column in columns]
        if messages := _conversation_in(with_plain_names(fields)):
            return images + [one["content"] for one in messages if one["role"] in ("user", "tool")]
    return None


def _conversation_in(fields: Fields) -> list[Message] | None:
    if name := conversation_column(fields):
        return read_messages(fields[name])
    prompt = read_judged(fields).prompt if is_a_preference_row(fields) else None
    return prompt if isinstance(prompt, list) else None


class ErasedRows:
    def __init__(self, entries: Iterable[tuple[Columns, int]] = ()) -> None:
        self.entries = set(entries)
        self._columns = {columns for columns, _ in self.entries}
        self._hashes = {one for _, one in self.entries}

    def __bool__(self) -> bool:
        return bool(self.entries)

    @property
    def digest(self) -> str:
        return digest(sorted(self.entries))

    def has(self, fields: Fields) -> bool:
        inputs = (input_of(fields, columns) for columns in self._columns)
        return any(normalised_hash(*one) in self._hashes for one in inputs if one)
