"""Recognises what a row holds for an embedder: a query with its passages, or two texts with a score."""

import ast
import json
import math
import re
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

from regraft.data.beir import GRADES, passage_of
from regraft.data.readers import DataFile
from regraft.data.rows import (
    Cells,
    Fields,
    Row,
    RowError,
    Template,
    as_text,
    normalised_hash,
    short_hash,
    with_plain_names,
)
from regraft.redaction import quoted

_NO_SHARED_NEGATIVES = re.compile(r"no_in_batch_neg(/[^/]*|(\.\w+)+)$")
_QUERIES = ("query", "anchor", "question", "sentence1", "text1")
_POSITIVES = ("pos", "positive", "positives", "answer", "passage", "document", "sentence2", "text2")
_NEGATIVE = re.compile(r"neg|(hard_)?negatives?(_?\d+)?")
_LIST_COLUMN = re.compile(r"pos|neg|.*s")
_QUOTED = re.compile(r"'(?:[^'\\]|\\.)*'|\"(?:[^\"\\]|\\.)*\"")
_SCORES = ("score", "label", "similarity")
_SYMMETRIC_TYPES = ("symmetric_sts", "symmetric_clustering")


class Text(NamedTuple):
    words: str
    is_query: bool = False
    """Whether it is worded as one. A passage of a symmetric task is too."""
    instruction: str | None = None

    @property
    def id(self) -> int:
        return short_hash(self)


@dataclass(frozen=True)
class QueryRow:
    """A query, with passages that answer it and others that do not."""

    query: Text
    positives: list[Text]
    negatives: list[Text]
    grades: list[int]
    """How well each positive answers it."""
    teacher_scores: list[float] | None
    """Of the positives, and then the negatives."""
    kind: str | None
    category: str | None

    @property
    def inputs(self) -> list[str]:
        return [self.query.words]

    @property
    def hashes(self) -> list[int]:
        """By which it is recognised in another row: one with the same query, or with the same two texts."""
        query = self.query.words
        return [words_hash(query), normalised_hash(query), *(_pair_hash(query, one.words) for one in self.positives)]

    @property
    def query_as_passage(self) -> Text:
        return self.positives[0]._replace(words=self.query.words)

    def for_evaluation(self) -> Fields:
        """In a layout that needs no templates."""
        texts = {"query": self.query.words, "pos": [positive.words for positive in self.positives]}
        return texts | {GRADES: self.grades, "prompt": self.query.instruction, "type": self.kind}


@dataclass(frozen=True)
class ScoredPair:
    first: str
    second: str
    score: float

    @property
    def inputs(self) -> list[str]:
        return sorted([self.first, self.second])

    @property
    def hashes(self) -> list[int]:
        return [_pair_hash(self.first, self.second), normalised_hash(*self.inputs)]

    def for_evaluation(self) -> Fields:
        return {"sentence1": self.first, "sentence2": self.second, "score": self.score}


class PairLayout:
    """Templates, if there are any, give the query and its positive."""

    def __init__(self, query: str | None = None, positive: str | None = None, section: str = "data") -> None:
        self._section = section
        self._templates = (
            (Template(query, f"{section}.prompt"), Template(positive, f"{section}.completion"))
            if query and positive
            else None
        )
        # Beside templates, "label" is more likely a class than a score.
        used = {column for template in self._templates or () for column in template.columns}
        self._score_columns = tuple({"score"} - used) if self._templates else _SCORES

    def of(self, row: Row) -> QueryRow | ScoredPair:
        try:
            return self.read(row.fields)
        except RowError as error:
            raise row.error(error) from None

    def read(self, fields: Fields) -> QueryRow | ScoredPair:
        fields = fields if self._templates else with_plain_names(fields)
        query, positives = self._main_texts(fields)
        if not query.strip():
            raise RowError("the query is empty. Give the row one, or remove it")
        if not any(positive.strip() for positive in positives):
            raise RowError("this row has no positive passage. Give it one, or remove it")
        is_a_search = is_flag_embedding(fields) or any(map(_NEGATIVE.fullmatch, fields))
        if not is_a_search and (score := _first(fields, self._score_columns)):
            return ScoredPair(query, positives[0], _numbers([fields[score]], score)[0])
        return _query_row(query, positives, fields, has_extras=not self._templates)

    def cells(self, fields: Fields) -> Cells:
        sample = self.read(fields)
        if isinstance(sample, ScoredPair):
            return Cells({"pair": "\n".join(sample.inputs)}, str(sample.score))
        # A query may have many passages, so one with another passage is another row.
        if self._templates:
            query, positive = (template.texts(fields) for template in self._templates)
            return Cells(query | positive, " ".join(positive.values()))
        positives = " ".join(sorted(one.words for one in sample.positives))
        return Cells({"query": sample.query.words, "positive": positives}, positives)

    def _main_texts(self, fields: Fields) -> tuple[str, list[str]]:
        if self._templates:
            return self._templates[0].render(fields), [self._templates[1].render(fields)]
        query, positive = _first(fields, _QUERIES), _first(fields, _POSITIVES)
        if query is None or (positive is None and query not in _QUERIES[:2]):
            raise RowError(
                f"its columns ({', '.join(map(quoted, fields))}) are no known layout for an embedder. Call them query "
                f'and positive, or name them as in {self._section}.prompt: "{{title}}" and '
                f'{self._section}.completion: "{{body}}"'
            )
        return as_text(fields[query]), _texts(fields[positive], positive) if positive else []


def layout_columns(has_templates: bool) -> str:
    extras = ("prompt", "type", "category", "pos_scores", "neg_scores", GRADES)
    named = ("pos", "score") if has_templates else (*_QUERIES, *_POSITIVES, *_SCORES, *extras)
    return "|".join([_NEGATIVE.pattern, *named])


def is_for_an_embedder(fields: Fields) -> bool:
    """Without `task`, only names that mean nothing else count."""
    fields = with_plain_names(fields)
    has_passages = _first(fields, _POSITIVES[:3]) or any(map(_NEGATIVE.fullmatch, fields))
    return bool(_first(fields, _QUERIES[:2]) and has_passages) or {"sentence1", "sentence2", "score"} <= set(fields)


def shares_negatives(file: DataFile) -> bool:
    """By FlagEmbedding's rule, which reads the name of the file and of its folder."""
    return not _NO_SHARED_NEGATIVES.search(file.label)


def is_flag_embedding(fields: Fields) -> bool:
    return "pos" in fields


def words_hash(text: str) -> int:
    return short_hash(text.split())


def _pair_hash(one: str, other: str) -> int:
    return short_hash(sorted([one.split(), other.split()]))


def query_of(row: Row) -> Text:
    fields = with_plain_names(row.fields)
    column = _first(fields, _QUERIES)
    words = as_text(fields[column]) if column else passage_of(row)
    return Text(words, True, as_text(fields.get("prompt")) or None)


def _first(fields: Fields, names: tuple[str, ...]) -> str | None:
    return next((name for name in names if name in fields), None)


def _query_row(query: str, positives: list[str], fields: Fields, has_extras: bool) -> QueryRow:
    negatives = [text for name in sorted(filter(_NEGATIVE.fullmatch, fields)) for text in _texts(fields[name], name)]
    extras = fields if has_extras else {}
    instruction, kind = (as_text(extras.get(name)) or None for name in ("prompt", "type"))
    wording = Text("", True, instruction) if kind in _SYMMETRIC_TYPES else Text("")
    texts, teacher = [*positives, *negatives], _teacher_scores(extras, len(positives), len(negatives))
    grades = _one_each(extras, GRADES, len(positives)) or [1] * len(positives)
    kept = [number for number, text in enumerate(texts) if text.strip()]
    return QueryRow(
        query=Text(query, True, instruction),
        positives=[wording._replace(words=texts[number]) for number in kept if number < len(positives)],
        negatives=[wording._replace(words=texts[number]) for number in kept if number >= len(positives)],
        grades=[max(1, round(grades[number])) for number in kept if number < len(positives)],
        teacher_scores=teacher and [teacher[number] for number in kept],
        kind=kind,
        category=(as_text(extras.get("category")) or None) if kind and kind.startswith("symmetric") else None,
    )


def _teacher_scores(fields: Fields, positives: int, negatives: int) -> list[float] | None:
    of_positives, of_negatives = _one_each(fields, "pos_scores", positives), _one_each(fields, "neg_scores", negatives)
    if negatives and bool(of_positives) != bool(of_negatives):
        raise RowError("'pos_scores' and 'neg_scores' go together. Give both, or neither")
    return of_positives + of_negatives or None


def _one_each(fields: Fields, column: str, count: int) -> list[float]:
    numbers = _numbers(_items(fields.get(column), column), column)
    if numbers and len(numbers) != count:
        raise RowError(f"'{column}' has {len(numbers)} numbers for {count} passages. Give one for each")
    return numbers


def _items(cell: Any, column: str) -> list[Any]:
    if isinstance(cell, str) and cell.startswith("[") and cell.endswith("]") and _LIST_COLUMN.fullmatch(column):
        cell = _written_list(cell)
    return cell if isinstance(cell, list) else [] if cell in (None, "") else [cell]


def _written_list(cell: str) -> list[Any] | str:
    """A table keeps a list as JSON, or as pandas prints it, with or without commas."""
    with suppress(ValueError, RecursionError):
        return list(json.loads(cell))
    with suppress(ValueError, SyntaxError):
        if not _QUOTED.sub("", cell[1:-1]).strip(", \n"):
            return list(map(ast.literal_eval, _QUOTED.findall(cell)))
    if cell.startswith(("['", '["')):
        raise RowError(f"the list {quoted(cell)} cannot be read. Write it as JSON")
    return cell


def _texts(cell: Any, column: str) -> list[str]:
    items = _items(cell, column)
    if any(isinstance(item, dict | list) for item in items):
        raise RowError(f"'{column}' must be a text or a list of texts")
    return list(map(as_text, items))


def _numbers(items: list[Any], column: str) -> list[float]:
    with suppress(TypeError, ValueError, OverflowError):
        if all(map(math.isfinite, numbers := list(map(float, items)))):
            return numbers
    raise RowError(
        f"'{column}' is read as a score, but holds {quoted(as_text(items)[1:-1])}. Write a number, or rename it"
    )
