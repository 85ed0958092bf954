"""Finds what has been made of a document that is to be erased, also of its earlier versions."""

from collections.abc import Sequence

from regraft.data.rows import Fields, Row, normalised
from regraft.objectives.distillation.replies import asked_rows
from regraft.objectives.document.facts import SENTENCE_END
from regraft.objectives.document.passages import PASSAGE, QUESTION, TITLE

_ORIGIN = "A stored reply"


def _sentences(fields: Fields) -> set[tuple[str, str]]:
    """With the title, since other documents may have the same stock sentence."""
    sentences = filter(None, map(normalised, SENTENCE_END.split(fields.get(PASSAGE, ""))))
    return {(fields.get(TITLE, ""), sentence) for sentence in sentences}


def derived_rows(name: str, rows: Sequence[Row]) -> list[Row]:
    """The passages that share a sentence with these, and the questions about them."""
    erased, passages, questions = {one for row in rows for one in _sentences(row.fields)}, {}, {}
    for fields in asked_rows(name):
        if erased & _sentences(fields):
            passages[fields[PASSAGE]] = Row({PASSAGE: fields[PASSAGE]}, _ORIGIN)
            if question := fields.get(QUESTION):
                questions[question] = Row({QUESTION: question}, _ORIGIN)
    return [*passages.values(), *questions.values()]
