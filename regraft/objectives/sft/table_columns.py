"""Looks at a table as a person would before choosing its columns: what each holds, and what its name says."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from statistics import fmean
from typing import Any

from regraft.data.column_names import ANSWERS, FACTS, GIVEAWAYS, INPUTS, OPTIONS
from regraft.data.rows import Fields, as_text, holds_text, is_bookkeeping, opened, plain_name, words_of
from regraft.data.stats import ROWS_FOR_EACH_LABEL

_LONGEST_LABEL, _MOST_ITEMS, _MOST_LEVELS = 60, 8, 8
_MOSTLY = 0.9
_WHOLE_ANSWERS = ("answer", "completion", "output", "target")
_MONTH = r"(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*\.?"
_DAY = rf"\d{{4}}-\d\d(-\d\d)?|\d+[-/.]\d+[-/.]\d+|\d+[ -]{_MONTH}[ -,]*\d+|{_MONTH} \d+(st|nd|rd|th)?,?"
_DATE = re.compile(rf"([a-z]{{3,9}},? )?({_DAY})([ T,]+([-+\d:.Z ]|[AP]M|UTC|GMT)*)?|\d+:\d\d(:\d\d)?", re.I)
_ADDRESS = re.compile(r"\w+://\S+|\S+@\S+\.\w+|\S+\.(jpe?g|png|gif|webp|pdf|wav|mp[34]|txt|html)", re.I)
_CODE = re.compile(r"[-\w#:/.]*\d[-\w#:/.]*", re.A)


@dataclass(frozen=True)
class Column:
    path: str
    cells: list[str]
    is_whole: bool = False
    """Whether its cells are lists or objects. Such JSON may be an answer, but is no text."""

    @cached_property
    def words(self) -> list[str]:
        """In the singular, also those of the objects that it lies in."""
        return [
            re.sub(r"ies$", "y", word) if word.endswith("ies") else re.sub(r"(?<![su])s$", "", word)
            for word in words_of(self.path)
        ]

    @cached_property
    def are_labels(self) -> bool:
        return are_labels(self.cells)

    @cached_property
    def length(self) -> float:
        return fmean(map(len, self.cells))

    @cached_property
    def is_text(self) -> bool:
        return not self.is_whole and self._share(holds_text) > 0.5

    @cached_property
    def is_prose(self) -> bool:
        """Scripts without spaces count by their length."""
        has_words = self._share(lambda cell: " " in cell.strip() or (len(cell) > 4 and not cell.isascii())) > 0.5
        return self.is_text and has_words and not self.are_labels

    @property
    def is_an_aside(self) -> bool:
        """ "user_message" is none, but "user_timezone" and "sentiment_confidence" are."""
        last = self.words[-1] if self.words else ""
        asides = {*GIVEAWAYS, *(() if self.is_prose and last == "source" else FACTS)}
        return last in asides or (last not in (*ANSWERS, *INPUTS) and bool(asides.intersection(self.words)))

    @property
    def is_an_option(self) -> bool:
        """Of a question with several choices."""
        is_named = bool(set(OPTIONS).intersection(self.words)) or self.words in (["a"], ["b"], ["c"], ["d"], ["e"])
        return is_named and self.is_text and self.words[-1] != "label" and not (self.are_labels and self.is_filled)

    @cached_property
    def holds_content(self) -> bool:
        """It is no id, date or address. Nor is it constant: such an answer would be learnt perfectly, and promoted."""
        if not self._filled or len(set(self.cells)) < min(2, len(self.cells)):
            return False
        if self._share(lambda cell: _DATE.fullmatch(cell.strip()) or _ADDRESS.fullmatch(cell.strip())) > _MOSTLY:
            return plain_name(self.path) in _WHOLE_ANSWERS
        if is_bookkeeping(self.path):
            is_a_class = self.words[-1] in ("id", "index", "idx") and self.rank_in(ANSWERS) is not None
            return self.are_labels if is_a_class else self.is_prose and self.words[-1] != "id"
        is_numbering = self._share(lambda cell: _CODE.fullmatch(cell.strip())) > _MOSTLY and not self.are_labels
        return not is_numbering or (self.rank_in(ANSWERS) is not None and self.words[-1] not in ("reference", "ref"))

    @property
    def is_filled(self) -> bool:
        return len(self._filled) > len(self.cells) / 2

    def rank_in(self, usual: tuple[str, ...]) -> tuple[bool, int] | None:
        """Lower is better: a name that ends in one of these words, then an earlier word."""
        ranks = [(word != self.words[-1], usual.index(word)) for word in self.words if word in usual]
        return min(ranks, default=None)

    @cached_property
    def _filled(self) -> list[str]:
        return [cell for cell in self.cells if cell.strip()]

    def _share(self, test: Any) -> float:
        return fmean(bool(test(cell[:200])) for cell in self._filled) if self._filled else 0


def are_labels(cells: list[str]) -> bool:
    return 1 < len(set(cells)) <= len(cells) / ROWS_FOR_EACH_LABEL and max(map(len, cells)) <= _LONGEST_LABEL


def columns_of(rows: list[Fields]) -> list[Column]:
    """A nested value gives one for each path that every row has."""
    leaves = list(_leaves("", rows, 0))
    for name in _shared_keys(rows):
        fields = [leaf for leaf in leaves if leaf.path.startswith(f"{name}.")]
        if _is_a_structured_answer(name, fields):
            leaves = [leaf for leaf in leaves if leaf not in fields] + [
                Column(name, [as_text(row[name]) for row in rows], is_whole=True)
            ]
    return leaves


def _is_a_structured_answer(name: str, fields: list[Column]) -> bool:
    """Such as the fields to extract from a text. An object that only wraps one text has a usual name for it."""
    inner = [Column(field.path.removeprefix(f"{name}."), []) for field in fields]
    wraps_a_text = any(one.rank_in(("text", "content", "value")) or not one.words for one in inner)
    return plain_name(name) in _WHOLE_ANSWERS and len(fields) > 1 and not wraps_a_text


def _leaves(path: str, values: list[Any], level: int) -> Iterator[Column]:
    inner = list(map(opened, values))
    if level > _MOST_LEVELS:
        return
    # An empty list, as of a task that nobody has labelled, is an empty cell for every path into it.
    if not any(isinstance(value, dict | list) and value != [] for value in inner):
        yield Column(path, [as_text(value) if value != [] else "" for value in values])
        return
    if _are_options(path, inner):
        yield from _options(path, inner)
        return
    if _is_one_value(path, inner):
        yield Column(path, list(map(as_text, values)), is_whole=True)
        return
    for key in _shared_keys([value for value in inner if value != []]):
        yield from _leaves(f"{path}.{key}" if path else str(key), [value and value[key] for value in inner], level + 1)


def _are_options(path: str, values: list[Any]) -> bool:
    is_named = bool(set(OPTIONS).intersection(Column(path, []).words))
    return is_named and _are_plain_lists(values) and all(1 < len(value) <= _MOST_ITEMS for value in values)


def _options(path: str, values: list[Any]) -> Iterator[Column]:
    fewest, most = min(map(len, values)), max(map(len, values))
    for n in range(most):
        yield Column(f"{path}.{n}{'?' * (n >= fewest)}", [as_text(one[n]) if n < len(one) else "" for one in values])


def _is_one_value(path: str, values: list[Any]) -> bool:
    """A list of labels or tokens is. A question's accepted answers stand in for each other."""
    are_answers = {"answer", "reference"}.intersection(Column(path, []).words)
    return _are_plain_lists(values) and max(map(len, values)) > 1 and not are_answers


def _are_plain_lists(values: list[Any]) -> bool:
    return all(isinstance(value, list) and not any(isinstance(item, dict) for item in value) for value in values)


def _shared_keys(values: list[Any]) -> list[Any]:
    """Of lists that differ in length, such as a question's answers, only the first item is alike in all rows."""
    if all(isinstance(value, dict) for value in values):
        return [key for key in values[0] if all(key in value for value in values)]
    if all(isinstance(value, list) for value in values):
        lengths = set(map(len, values))
        return list(range(min(lengths))) if len(lengths) == 1 and min(lengths) <= _MOST_ITEMS else [0]
    return []
