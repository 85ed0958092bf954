"""`json_fields`: an answer that is a JSON object, scored field by field."""

import json
import re
from collections import defaultdict
from collections.abc import Iterator
from statistics import fmean
from typing import Any

from regraft.evaluation.metrics.text import json_at
from regraft.evaluation.results import Rows

_FENCED = re.compile(r"```(?:json)?\s*(.*?)\s*```", re.S | re.I)
_FIELDS_REPORTED = 200


def read_fields(answer: str) -> dict[str, str] | None:
    """Each value in one spelling, by its dotted path. None if the answer is not one object."""
    text = fenced[1] if (fenced := _FENCED.fullmatch(answer.strip())) else answer.strip()
    value, end = json_at(text, 0)
    try:
        return dict(_leaves(value, "")) if isinstance(value, dict) and end == len(text) else None
    except RecursionError:
        return None


def _leaves(fields: dict[str, Any], prefix: str) -> Iterator[tuple[str, str]]:
    for name, value in fields.items():
        if isinstance(value, dict) and value:
            yield from _leaves(value, f"{prefix}{name}.")
        else:
            yield prefix + name, _spelt(value)


def _spelt(value: Any) -> str:
    if isinstance(value, dict):
        return json.dumps({name: _spelt(one) for name, one in value.items() if one is not None}, sort_keys=True)
    if isinstance(value, list):
        return f"[{','.join(sorted(map(_spelt, value)))}]"
    return json.dumps(" ".join(value.split()) if isinstance(value, str) else value)


def _verdicts(prediction: str, reference: str) -> dict[str, bool] | None:
    """On the reference's fields, and on those that the answer invents. To leave a field out is to say null."""
    if (given := read_fields(prediction)) is None:
        return None
    wanted = read_fields(reference) or {}
    names = [*wanted, *(name for name, value in given.items() if value != "null")]
    return {name: given.get(name, "null") == wanted.get(name, "null") for name in names}


def json_fields(prediction: str, reference: str) -> float:
    verdicts = _verdicts(prediction, reference)
    return 0.0 if verdicts is None else fmean(verdicts.values() or [1])


def report_fields(rows: Rows) -> dict[str, float]:
    """Of the references' commonest fields. Each counts on the rows whose reference or answer has it."""
    found, wanted = defaultdict(list), set[str]()
    for row in rows:
        wanted.update(own := read_fields(row.reference) or {})
        for name, is_right in (_verdicts(row.prediction, row.reference) or dict.fromkeys(own, False)).items():
            found[name].append(is_right)
    commonest = sorted(wanted, key=lambda name: (-len(found[name]), name))[:_FIELDS_REPORTED]
    return {name: fmean(found[name]) for name in commonest}
