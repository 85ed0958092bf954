"""Guesses from a file's first rows what is to be learnt from it, for `regraft init`."""

from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import islice
from statistics import fmean

from regraft.config.schema import DataConfig
from regraft.config.types import Task
from regraft.data.embedding.layouts import is_for_an_embedder
from regraft.data.files import DataFile, rows_of
from regraft.data.layouts import infer_task
from regraft.data.profile import ROWS_FOR_EACH_LABEL
from regraft.data.rows import Fields, RowError, plain_name, with_plain_names
from regraft.data.templates import Template, as_text
from regraft.errors import InputError

_ROWS_SEEN = 2000
_ANSWERS = (
    *("completion", "output", "answer", "response", "reply", "target", "reference", "ref", "summary", "translation"),
    *("category", "intent", "label", "class", "sentiment", "topic"),
)
_INPUTS = ("prompt", "question", "instruction", "input", "text", "query", "message", "sentence", "body", "review")
_BOOKKEEPING = ("id", "index", "url", "date", "time", "timestamp", "at")
_LONGEST_LABEL = 60


@dataclass(frozen=True)
class Guess:
    task: Task
    templates: dict[str, str] = field(default_factory=dict)
    """By their key in `data`. A well-known layout needs none."""
    has_labels: bool = False
    """Whether the answers are from a closed set."""
    unused: list[str] = field(default_factory=list)


def guess(file: DataFile) -> Guess:
    rows = [row.fields for row in islice(rows_of(file), _ROWS_SEEN)]
    if is_for_an_embedder(rows[0]):
        return Guess("embedding")
    with suppress(RowError):
        task, answers = infer_task(rows[0], DataConfig()), [with_plain_names(row).get("completion") for row in rows]
        return Guess(task, has_labels=task == "completion" and _are_labels(list(map(as_text, answers))))
    return _from_columns(_usable_columns(rows, file.label), list(rows[0]))


def _usable_columns(rows: list[Fields], label: str) -> dict[str, list[str]]:
    shared = (name for name in rows[0] if all(name in row for row in rows))
    columns = {name: [as_text(row[name]) for row in rows] for name in shared}
    usable = {name: cells for name, cells in columns.items() if _holds_content(name, cells)}
    if not usable:
        raise InputError(f"{label} has no column with text in it. Its columns are: {', '.join(rows[0])}.")
    return usable


def _holds_content(name: str, cells: list[str]) -> bool:
    return any(map(str.strip, cells)) and plain_name(name).rpartition("_")[2] not in _BOOKKEEPING


def _from_columns(columns: dict[str, list[str]], all_names: list[str]) -> Guess:
    def by_length(name: str) -> float:
        return fmean(map(len, columns[name]))

    if len(columns) == 1:
        return Guess("text", {"text": _placed(*columns)}, unused=[name for name in all_names if name not in columns])
    answer = _named(columns, _ANSWERS)
    others = [name for name in columns if name != answer]
    given = _named(others, _INPUTS) or (
        others[0] if len(columns) == 2 and not _are_labels(columns[others[0]]) else None
    )
    given = given or max(others, key=by_length)
    rest = [name for name in reversed(others) if name != given]
    answer = answer or next((name for name in rest if _are_labels(columns[name])), None) or max(rest, key=by_length)
    return Guess(
        "completion",
        {"prompt": f"{_placed(given)}\n", "completion": _placed(answer)},
        has_labels=_are_labels(columns[answer]),
        unused=[name for name in all_names if name not in (given, answer)],
    )


def _named(columns: Iterable[str], usual: tuple[str, ...]) -> str | None:
    by_plain_name = {plain_name(name): name for name in columns}
    return next((by_plain_name[name] for name in usual if name in by_plain_name), None)


def _are_labels(cells: list[str]) -> bool:
    return len(set(cells)) * ROWS_FOR_EACH_LABEL <= len(cells) and max(map(len, cells)) <= _LONGEST_LABEL


def _placed(column: str) -> str:
    name = " ".join(column.split())
    with suppress(InputError):
        if Template(f"{{{name}}}", "").columns == [name]:
            return f"{{{name}}}"
    raise InputError(f"A template cannot name the column {column!r}. Rename it, without braces, quotes, ':' or ','.")
