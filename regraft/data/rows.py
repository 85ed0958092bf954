"""A raw row, the hash that identifies it, and templates over its columns, such as "{question}\\n".

Unlike `str.format`, a template leaves JSON's braces alone.
"""

import hashlib
import json
import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from itertools import accumulate
from json.encoder import encode_basestring
from typing import Any, NamedTuple, Self

from regraft.errors import InputError, suggest
from regraft.redaction import may_quote

Fields = dict[str, Any]
PASSAGE = "regraft:passage"
"""The field that links a passage of a plain text file to its neighbours."""
MODEL_LABELLED = "regraft:model_labelled"
"""The field with the answer that a teacher gave to a row. Under templates, it stands for the whole completion."""
ESCAPE_MARK = "\ufdd0"
"""A Unicode noncharacter, set inside a special token's spelling so that the tokenizer no longer finds it."""
_COLUMN = r"\{(?P<column>[^\s{}\"':,][^{}\"':,\n]*)\}"
_PLAIN = re.compile(_COLUMN)
# JSON often holds "}}" but never "{{", so a template with "{{" is one whose author doubled the literal braces.
_WITH_ESCAPES = re.compile(r"\{\{|\}\}|" + _COLUMN)
_ITEM = re.compile(r"(?P<index>-?\d{1,9})(?P<is_optional>\?)?")
_JSON_SPAN = re.compile(r'(?<![\w()\]])[{\[].*".*[}\]]', re.S)
_OTHER_SYNTAX = re.compile(r"\{\s*[A-Za-z_].*\}|\$[A-Za-z_]")
_BOOKKEEPING = {
    "id",
    "ids",
    "uuid",
    "guid",
    "hash",
    "index",
    "idx",
    "url",
    "date",
    "time",
    "timestamp",
    "at",
    "version",
}
_MARKS = r"\s.,;:!?'\"`‘’“”„«»¿¡。、()\[\]–—/_"  # noqa: RUF001
# Marks between digits, and a minus sign, change a number.
_PUNCTUATION = re.compile(rf"((?<=\d)[-{_MARKS}]+(?=\d)|(?<!\w)-(?=\d))|[{_MARKS}]+|-")
_NUMBER_WITH_MARKS = re.compile(rf"[-\d][-{_MARKS}]*\d(?<!\d\d)")
_ASCII_MARKS = bytes(code for code in range(128) if _PUNCTUATION.fullmatch(chr(code)))


class RowError(Exception):
    """A problem with a row, raised by code that does not know which file the row came from."""


@dataclass(slots=True)
class Row:
    fields: Fields
    origin: str
    """The file and the line."""
    id: int = field(init=False)
    """Depends on the raw fields alone, so it survives reordering, other templates and another file format."""

    def __post_init__(self) -> None:
        cells = self.fields
        try:
            self.id = short_hash(
                {n: cell for n, cell in cells.items() if cell is not None} if None in cells.values() else cells
            )
        except UnicodeEncodeError:
            raise self.error("it holds half of a surrogate pair, as a cut emoji leaves. Remove that escape") from None

    def error(self, problem: object) -> InputError:
        return InputError(f"{self.origin}: {problem}{'' if str(problem).endswith(('.', '?')) else '.'}")


class Cells(NamedTuple):
    """What a row says, without the words of any template."""

    inputs: dict[str, str]
    """By column."""
    answer: str | None
    """None for a document."""


def normalised(text: str) -> str:
    """Without letter case, white space and punctuation, in which two exports of one row may differ."""
    if text.isascii() and not _NUMBER_WITH_MARKS.search(text):  # The same, ten times as fast.
        return text.encode().lower().translate(None, _ASCII_MARKS).decode() or text.strip()
    return _PUNCTUATION.sub(r"\1", unicodedata.normalize("NFKC", text).casefold()) or text.strip()


def normalised_hash(*texts: str) -> int:
    return text_hash("\n".join(map(normalised, texts)))


def text_hash(text: str) -> int:
    return int.from_bytes(hashlib.sha256(text.encode()).digest()[:8])


def plain_name(column: str) -> str:
    return "_".join(column.casefold().split())


def words_of(name: str) -> list[str]:
    """Of a column's name, such as "createdAt" or "Ticket ID", in lower case."""
    return [word.lower() for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", name)]


def is_bookkeeping(name: str) -> bool:
    """Whether a column's name says that it holds an id, an address or a time."""
    return bool(_BOOKKEEPING.intersection(words_of(name)[-1:]))


def holds_text(value: Any) -> bool:
    if isinstance(value, dict | list):
        return any(map(holds_text, value.values() if isinstance(value, dict) else value))
    return isinstance(value, str) and any(map(str.isalpha, value))


def with_plain_names(fields: Fields) -> Fields:
    """A header such as " Prompt " counts as "prompt", unless another column does too."""
    names = list(map(plain_name, fields))
    if names == list(fields):
        return fields
    uses = Counter(names)
    return {plain if uses[plain] == 1 else name: fields[name] for name, plain in zip(fields, names, strict=True)}


def short_hash(value: Any) -> int:
    return text_hash(_flat_json(value) or json.dumps(value, sort_keys=True, ensure_ascii=False))


def _flat_json(value: Any) -> str | None:
    """What `json.dumps` gives for a list or mapping of texts, in a third of the time. None for any other value."""
    try:
        if type(value) is list:
            return f"[{', '.join(map(encode_basestring, value))}]"
        items = [f"{encode_basestring(key)}: {encode_basestring(item)}" for key, item in sorted(value.items())]
    except (TypeError, AttributeError):
        return None
    return f"{{{', '.join(items)}}}"


def columns_in(template: str) -> list[str]:
    return sorted({match["column"] for match in _pattern_of(template).finditer(template) if match["column"]})


def _pattern_of(template: str) -> re.Pattern[str]:
    return _WITH_ESCAPES if "{{" in template else _PLAIN


class Template:
    def __init__(self, source: str, key: str, keeps_json_valid: bool = False, may_be_fixed: bool = False) -> None:
        self._source, self._key = source, key
        self._pattern, self.columns = _pattern_of(source), columns_in(source)
        writers = self._json_writers() if keeps_json_valid else {}
        self._fixed = [""]
        """The text before each slot, and after the last."""
        self._slots: list[tuple[int, Callable[[Any], str]]] = []
        """The number of a column, and how its value is written."""
        for match, start, end in _spans(self._pattern, source):
            self._fixed[-1] += source[start:end] + ("" if not match or match["column"] else match[0][0])
            if match and match["column"]:
                self._slots.append((self.columns.index(match["column"]), writers.get(match.start(), as_text)))
                self._fixed.append("")
        if not (self.columns or may_be_fixed) and _OTHER_SYNTAX.search(source):
            raise InputError(f"{key} names no column, so every row would get the same text. Write one as {{column}}.")

    @classmethod
    def of_column(cls, column: str) -> Self:
        """Also of one that no template could name."""
        whole = cls("{column}", column)
        whole.columns = [column]
        return whole

    def values(self, fields: Fields) -> list[Any]:
        return [look_up(fields, column, self._key) for column in self.columns]

    def texts(self, fields: Fields) -> dict[str, str]:
        return dict(zip(self.columns, map(as_text, self.values(fields)), strict=True))

    def render(self, fields: Fields) -> str:
        """Empty when all its columns are, whatever fixed text stands around them."""
        return self.filled(self.values(fields))

    def filled(self, values: list[Any]) -> str:
        """As `render`, from what `values` gave."""
        text, is_blank = self._fixed[0], bool(values)
        for place, (column, write) in enumerate(self._slots, 1):
            text += write(values[column]) + self._fixed[place]
            is_blank = is_blank and not as_text(values[column]).strip()
        return "" if is_blank else text

    def parse(self, text: str) -> Fields | None:
        """The cells from which `render` gives this text, but for white space at its ends."""
        names, fixed = [self.columns[column] for column, _ in self._slots], list(self._fixed)
        fixed[0], fixed[-1] = fixed[0].lstrip(), fixed[-1].rstrip()
        cells = dict(zip(names, _between(text.strip(), fixed), strict=False))
        unescaped = {name: json.loads(f'"{one}"') if is_json(f'"{one}"') else one for name, one in cells.items()}
        attempts = (unescaped, cells) if len(cells) == len(self.columns) else ()
        return next((one for one in attempts if self.render(one).strip() == text.strip()), None)

    def _json_writers(self) -> dict[int, Callable[[Any], str]]:
        """For each column that stands in a JSON object or array, by its place in the source."""
        places = [match.start() for match in self._pattern.finditer(self._source) if match["column"]]
        outline = self._pattern.sub(lambda match: "\0" if match["column"] else match[0][0], self._source)
        found = _JSON_SPAN.search(outline)
        if not found or not is_json(found[0].replace("\0", "0")):
            return {}
        inside = places[outline.count("\0", 0, found.start()) :]
        pieces = found[0].split("\0")
        quotes = accumulate(re.sub(r"\\.", "", piece).count('"') for piece in pieces)
        return {
            place: _in_string if count % 2 else _as_items if before.rstrip().endswith("[") else _as_value
            for place, count, before in zip(inside, quotes, pieces[:-1], strict=False)
        }


def _spans(pattern: re.Pattern[str], source: str) -> Iterator[tuple[re.Match[str] | None, int, int]]:
    """Each match with the stretch before it, and then the rest."""
    start = 0
    for match in pattern.finditer(source):
        yield match, start, match.start()
        start = match.end()
    yield None, start, len(source)


def _between(text: str, fixed: list[str]) -> Iterator[str]:
    rest = text.removeprefix(fixed[0]).removesuffix(fixed[-1])
    for mark in fixed[1:-1]:
        cell, _, rest = rest.partition(mark) if mark else ("", "", rest)
        yield cell
    yield rest


def is_json(text: str) -> bool:
    try:
        json.loads(text, parse_constant=int)  # which refuses NaN and Infinity
    except (ValueError, RecursionError):
        return False
    return True


def opened(cell: Any) -> Any:
    """A table holds a list or an object as JSON text. Any other cell stays as it is."""
    is_nested = isinstance(cell, str) and cell.lstrip().startswith(("{", "[")) and is_json(cell)
    return json.loads(cell) if is_nested else cell


def _in_string(value: Any) -> str:
    text = as_text(value)
    is_escaped_already = '\\"' in text and is_json(f'"{text}"')
    return text if is_escaped_already else json.dumps(text, ensure_ascii=False)[1:-1]


def _as_items(value: Any) -> str:
    return as_text(value) if is_json(f"[{as_text(value)}]") else _as_value(value)


def _as_value(value: Any) -> str:
    """A table's cell is always text, and may spell a number or a list."""
    return value if isinstance(value, str) and is_json(value) else json.dumps(value, ensure_ascii=False)


def look_up(fields: Fields, column: str, key: str) -> Any:
    """A column's value. Dots reach into objects and lists, as in `answers.text.0`.

    In a list, `-1` is the last item, and `4?` is one that some rows lack.
    """
    if column in fields:
        return fields[column]
    if plain_name(column) in (renamed := with_plain_names(fields)):
        return renamed[plain_name(column)]
    value: Any = fields
    for part in column.split("."):
        value = opened(value)
        if isinstance(value, list) and (item := _ITEM.fullmatch(part)):
            if -len(value) <= int(item["index"]) < len(value):
                value = value[int(item["index"])]
                continue
            if item["is_optional"] or not value:  # such as the answers of a question that has none
                return ""
        if isinstance(value, dict) and part in value:
            value = value[part]
        else:
            # In a file that has lost its header, the columns' names are a row's text.
            own = [name for name in fields if not name.startswith("regraft:")]
            remedy = suggest(column, own) if may_quote() else "'regraft check' lists those that it has."
            raise RowError(f"{key} needs the column '{column}', which this row lacks. {remedy}")
    return value


def as_text(value: Any) -> str:
    if value is None:
        return ""
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
