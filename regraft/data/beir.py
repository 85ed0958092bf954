"""BEIR's folders: a corpus, queries, and for each split a table of which passage answers which query."""

import json
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from regraft.data.readers import format_suffix
from regraft.data.rows import Fields, Row, as_text, with_plain_names
from regraft.errors import InputError

GRADES = "pos_grades"
_PASSAGES = ("text", "passage", "document", "content", "contents")
QRELS = "qrels"
SPLITS = {"train": ["train"], "eval": ["test", "dev"]}

_QUERY, _PASSAGE, _GRADE = ("query-id", "query_id", "qid"), ("corpus-id", "corpus_id", "doc_id", "docid"), ("score",)
_IDS = ("_id", "id")


@dataclass(frozen=True)
class BeirFolder:
    corpus: str
    queries: str
    splits: dict[str, str]

    @classmethod
    def among(cls, names: Iterable[str], root: str) -> "BeirFolder | None":
        found = {
            name.removeprefix(f"{root}/")[: -len(suffix)]: name
            for name in sorted(names)
            if (suffix := format_suffix(name))
        }
        splits = {key.removeprefix(f"{QRELS}/"): name for key, name in found.items() if key.startswith(f"{QRELS}/")}
        return (
            cls(found["corpus"], found["queries"], splits) if splits and {"corpus", "queries"} <= set(found) else None
        )

    def qrels_for(self, side: str) -> str | None:
        return next((self.splits[name] for name in SPLITS[side] if name in self.splits), None)


@dataclass(frozen=True)
class _Judgement:
    row: Row
    query: str
    passage: str
    grade: int


def join_tables(qrels: Iterable[Row], queries: Iterable[Row], corpus: Iterable[Row], out: Path) -> list[str]:
    """Writes one row for each query, with the line of its first judgement. Returns the lines of queries left out."""
    judgements = list(map(_judgement, qrels))
    questions = _texts(queries, {one.query for one in judgements}, lambda row: _cell(row, ("text",)))
    passages = _texts(corpus, {one.passage for one in judgements}, passage_of)
    by_query: dict[str, list[_Judgement]] = defaultdict(list)
    for one in judgements:
        if one.query not in questions:
            raise one.row.error(f"the queries have none with the id '{one.query}'. Add it, or remove this line")
        if one.passage not in passages:
            raise one.row.error(f"the corpus has no document with the id '{one.passage}'. Add it, or remove this line")
        by_query[one.query].append(one)
    rows = {own[0].row.origin: _fields(questions[query], own, passages) for query, own in by_query.items()}
    with out.open("w", encoding="utf-8") as lines:
        lines.writelines(json.dumps([_place(origin), row]) + "\n" for origin, row in rows.items() if row["pos"])
    return [_place(origin) for origin, row in rows.items() if not row["pos"]]


def _fields(query: str, judgements: list[_Judgement], passages: dict[str, str]) -> Fields:
    """Sorted, so that the order of the lines is no part of a row's id."""
    grades = dict(sorted((passages[one.passage], one.grade) for one in judgements if passages[one.passage].strip()))
    return {
        "query": query,
        "pos": [text for text, grade in grades.items() if grade > 0],
        GRADES: [grade for grade in grades.values() if grade > 0],
        "neg": [text for text, grade in grades.items() if grade <= 0],
    }


def _place(origin: str) -> str:
    return " ".join(origin.split(" ")[-2:])


def _judgement(row: Row) -> _Judgement:
    query, passage, grade = (_cell(row, names).strip() for names in (_QUERY, _PASSAGE, _GRADE))
    if not re.fullmatch(r"-?\d{1,9}(\.0*)?", grade):
        raise row.error(f"the score '{grade}' is no whole number. Write 1 or more for a relevant document, or else 0")
    return _Judgement(row, query, passage, int(float(grade)))


def _texts(rows: Iterable[Row], wanted: set[str], text_of: Callable[[Row], str]) -> dict[str, str]:
    texts: dict[str, str] = {}
    for row, name in _with_ids(rows):
        if name in wanted and texts.setdefault(name, text_of(row)) != text_of(row):
            raise row.error(f"an earlier row has the id '{name}' too, and another text. Give each an id of its own")
    return texts


def _with_ids(rows: Iterable[Row]) -> Iterator[tuple[Row, str]]:
    return ((row, _cell(row, _IDS).strip()) for row in rows)


def _cell(row: Row, names: tuple[str, ...]) -> str:
    for name in names:
        if name in row.fields:
            return as_text(row.fields[name])
    raise InputError(f"{row.origin}: BEIR's layout needs the column '{names[0]}'. Add it, or correct the header.")


def passage_of(row: Row) -> str:
    """Of a corpus, with its title before it."""
    fields = with_plain_names(row.fields)
    if not (column := next((name for name in _PASSAGES if name in fields), None)):
        raise row.error(f"a passage needs one of the columns {', '.join(_PASSAGES)}. Rename the one that holds it")
    title, text = as_text(fields.get("title")), as_text(fields[column])
    return f"{title} {text}".strip() if title else text
