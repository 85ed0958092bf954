"""Streams the values of JSON Lines or of a JSON array, each with its line."""

import io
import json
import re
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any, TextIO

import json_stream

from regraft import limits
from regraft.data.text_files import too_large
from regraft.errors import InputError, first_line

_PIECE_CHARACTERS = 1 << 16


def json_values(stream: TextIO, label: str) -> Iterator[tuple[int, Any]]:
    """Python's own parser is ten times as fast, and takes the file for as long as each line is one object."""
    for number, line in enumerate(iter(partial(stream.readline, limits.ROW_CHARACTERS), ""), 1):
        if line.isspace():
            continue
        try:
            value = json.loads(line) if line.lstrip().startswith("{") else None
        except (ValueError, RecursionError):
            value = None
        if value is None:
            yield from _streamed(_Lines(io.StringIO(line), stream, number), label)
            return
        yield number, value


def _streamed(lines: "_Lines", label: str) -> Iterator[tuple[int, Any]]:
    is_in_a_row = False
    try:
        for top in json_stream.load_many(lines, buffering=_PIECE_CHARACTERS):
            for value in top if isinstance(top, Sequence) and not isinstance(top, str) else [top]:
                start, is_in_a_row = lines.number, True
                row = json_stream.to_standard_types(value)
                lines.characters, is_in_a_row = 0, False
                yield start, row
    except (ValueError, OSError, RecursionError) as error:
        if lines.failure:
            raise lines.failure from None
        origin = f"{label} line {start if is_in_a_row else lines.number}"
        if lines.characters > limits.ROW_CHARACTERS:
            raise too_large(origin) from None
        if is_in_a_row or not lines.ended_with_a_spare_comma():
            problem = "the row is nested too deeply" if isinstance(error, RecursionError) else first_line(error)
            raise InputError(f"{origin}: not valid JSON: {problem}. Correct or remove the row.") from None


class _Lines(io.TextIOBase):
    """Hands the parser at most a line at a time, since it does not say which one it has reached."""

    def __init__(self, first_line: TextIO, rest: TextIO, number: int) -> None:
        self._streams, self._is_at_line_end, self._tail = (first_line, rest), False, ""
        self.number, self.characters = number, 0
        self.failure: Exception | None = None
        """Of reading the file. The parser hides its type."""

    def read(self, size: int | None = -1) -> str:
        if size == 0:
            return ""
        if self.characters > limits.ROW_CHARACTERS + _PIECE_CHARACTERS:
            raise ValueError("the row is too large")
        try:
            piece = next(filter(None, (one.readline(size or -1) for one in self._streams)), "")
        except Exception as error:
            self.failure = error
            raise
        self.number += self._is_at_line_end and bool(piece)
        self._is_at_line_end, self.characters = piece.endswith("\n"), self.characters + len(piece)
        self._tail = self._tail[-64:] + piece.strip()[-64:]
        return piece

    def ended_with_a_spare_comma(self) -> bool:
        """As a script leaves that writes one after each row."""
        is_at_end = not any(one.read(_PIECE_CHARACTERS).strip() for one in self._streams)
        return is_at_end and re.search(r"\}\s*,\s*\]$", self._tail) is not None
