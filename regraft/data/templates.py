"""Templates over columns, such as "{question}\\n". Unlike `str.format`, they leave JSON's braces alone."""

import json
import re
from typing import Any

from regraft.data.rows import Fields, RowError, plain_name, with_plain_names
from regraft.errors import InputError, suggest

_COLUMN = r"\{(?P<column>[^\s{}\"':,][^{}\"':,\n]*)\}"
_PLAIN = re.compile(_COLUMN)
# JSON often holds "}}" but never "{{", so a template with "{{" is one whose author doubled the literal braces.
_WITH_ESCAPES = re.compile(r"\{\{|\}\}|" + _COLUMN)
_OTHER_SYNTAX = re.compile(r"\{\s*[A-Za-z_].*\}|\$[A-Za-z_]")


class Template:
    def __init__(self, source: str, key: str) -> None:
        self._source, self._key = source, key
        self._pattern = _WITH_ESCAPES if "{{" in source else _PLAIN
        self.columns = sorted({match["column"] for match in self._pattern.finditer(source) if match["column"]})
        if not self.columns and _OTHER_SYNTAX.search(source):
            raise InputError(f"{key} names no column, so every row would get the same text. Write one as {{column}}.")

    def values(self, fields: Fields) -> list[Any]:
        return [look_up(fields, column, self._key) for column in self.columns]

    def render(self, fields: Fields) -> str:
        """Empty when all its columns are, whatever fixed text stands around them."""
        if self.columns and not any(as_text(value).strip() for value in self.values(fields)):
            return ""

        def fill(match: re.Match[str]) -> str:
            return as_text(look_up(fields, match["column"], self._key)) if match["column"] else match[0][0]

        return self._pattern.sub(fill, self._source)


def look_up(fields: Fields, column: str, key: str) -> Any:
    """A column's value. Dots reach into objects and lists, as in `answers.text.0`."""
    if column in fields:
        return fields[column]
    if plain_name(column) in (renamed := with_plain_names(fields)):
        return renamed[plain_name(column)]
    value: Any = fields
    for part in column.split("."):
        if isinstance(value, dict) and part in value:
            value = value[part]
        elif isinstance(value, list) and part.isdecimal() and int(part) < len(value):
            value = value[int(part)]
        else:
            raise RowError(f"{key} needs the column '{column}', which this row lacks. {suggest(column, fields)}")
    return value


def as_text(value: Any) -> str:
    if value is None:
        return ""
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
