"""A cell that lists several right answers."""

from collections import Counter
from typing import Any

from regraft.data.rows import as_text, opened

REFERENCES = "regraft:references"
"""The field that has them in a row without templates."""


def listed_answers(cell: Any) -> list[str]:
    """Empty unless it is a list of texts or numbers or, as in VQA's own files, of objects with an `answer`."""
    cell = opened(cell)
    items = [one.get("answer") if isinstance(one, dict) else one for one in cell] if isinstance(cell, list) else []
    return list(map(as_text, items)) if all(isinstance(one, str | int | float) for one in items) else []


def commonest_answer(cell: Any) -> Any:
    """The one to train on. Of equally common ones, the first. Any other cell stays as it is."""
    answers = listed_answers(cell)
    return Counter(answers).most_common(1)[0][0] if answers else "" if cell == [] else cell
