"""Streams the values of a JSON array or of JSON Lines, each with its line, which no streaming parser reports."""

import json
import re
from collections.abc import Iterator
from typing import Any, TextIO

from regraft import limits
from regraft.data.text_files import too_large
from regraft.errors import InputError

_CHUNK_CHARACTERS = 1 << 16
_LONGEST_WORD = len(r"\ud83d\ude00")
_WHITESPACE = re.compile(r"\s*")


def json_values(stream: TextIO, label: str) -> Iterator[tuple[int, Any]]:
    cursor = _Cursor(stream, label)
    if cursor.take("["):
        yield from _array_items(cursor)
        if cursor.peek():
            raise cursor.error("there is more after the array's closing ']'")
    while cursor.peek():
        yield cursor.line, cursor.value()


def _array_items(cursor: "_Cursor") -> Iterator[tuple[int, Any]]:
    while not cursor.take("]"):
        yield cursor.line, cursor.value()
        if not cursor.take(",") and cursor.peek() != "]":
            raise cursor.error("a ',' or the closing ']' is missing")


class _Cursor:
    def __init__(self, stream: TextIO, label: str) -> None:
        self._stream, self._label = stream, label
        self._buffer, self._position = "", 0
        self._decoder = json.JSONDecoder()
        self.line = 1

    def peek(self) -> str:
        """Skips white space and returns the next character, or "" at the end."""
        while True:
            self._advance(_WHITESPACE.match(self._buffer, self._position).end())  # type: ignore[union-attr]
            if self._position < len(self._buffer) or not self._read_more():
                return self._buffer[self._position : self._position + 1]

    def take(self, character: str) -> bool:
        found = self.peek() == character
        self._position += found
        return found

    def value(self) -> Any:
        while True:
            try:
                value, end = self._decoder.raw_decode(self._buffer, self._position)
            except json.JSONDecodeError as error:
                if not (self._may_be_cut(error) and self._read_more()):
                    raise self._invalid(error) from None
            except (RecursionError, ValueError):
                raise self.error("the row is nested too deeply or holds a huge number") from None
            else:
                self._advance(end)
                return value

    def _may_be_cut(self, error: json.JSONDecodeError) -> bool:
        """A value that merely needs more text fails near the buffer's end, or at the start of its last string."""
        return error.pos >= len(self._buffer) - _LONGEST_WORD or error.msg.startswith("Unterminated string")

    def error(self, problem: str) -> InputError:
        return InputError(f"{self._label} line {self.line}: not valid JSON: {problem}. Correct or remove the row.")

    def _invalid(self, error: json.JSONDecodeError) -> InputError:
        line = self.line + self._buffer.count("\n", self._position, error.pos)
        return self.error(error.msg.removesuffix(" at") + (f" by line {line}" if line != self.line else ""))

    def _advance(self, position: int) -> None:
        self.line += self._buffer.count("\n", self._position, position)
        self._position = position

    def _read_more(self) -> bool:
        rest = self._buffer[self._position :]
        if len(rest) > limits.ROW_CHARACTERS:
            raise too_large(f"{self._label} line {self.line}")
        # Doubling keeps the repeated attempts at one large value linear.
        more = self._stream.read(min(max(_CHUNK_CHARACTERS, len(rest)), limits.ROW_CHARACTERS + 1 - len(rest)))
        if more:
            self._buffer, self._position = rest + more, 0
        return bool(more)
