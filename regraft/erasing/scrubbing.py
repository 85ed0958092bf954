"""Takes a subject's texts out of one file or tag. Scores, ids and structure stay, so that a run still opens."""

import csv
import html
import io
import json
import re
import tempfile
from collections.abc import Callable
from pathlib import Path, PurePosixPath
from typing import Any

from regraft.data.rows import as_text, is_json
from regraft.data.snapshot import SNAPSHOT, Snapshot
from regraft.erasing.subject import Subject
from regraft.evaluation.metrics.extraction import read_fields
from regraft.evaluation.results import USERS_TEXT
from regraft.report.mlflow_tables import LABELS, PREDICTIONS

ERASED = "[erased]"
_QUOTING_KEYS = {
    *("reason", "comparison", "suspicions", "new_labels", "removed_labels", "untrained_labels", "label"),
    *("before", "now", "reference", "prediction", "recall", "precision", "examples", "warnings"),
}
"""Under any other key a record holds regraft's own words, which a short text may equal by chance."""
Scrubber = Callable[[bytes, Subject], bytes | None]


def scrubber_for(name: str) -> Scrubber | None:
    """It gives None for a file that has nothing of the subject's."""
    path = PurePosixPath(name)
    return _BY_NAME.get(path.name) or _BY_SUFFIX.get(path.suffix)


def scrubbed_text(text: str, subject: Subject) -> str:
    """Prose loses the lines that quote the subject, and a record those values."""
    if text.startswith("{") and is_json(text):
        clean = _value(content := json.loads(text), subject, may_quote=False)
        return text if clean == content else json.dumps(clean, ensure_ascii=False)
    return "\n".join(ERASED if subject.is_quoted_in(line) else line for line in text.split("\n"))


def known_by(outcomes: bytes, subject: Subject) -> tuple[set[str], set[str]]:
    """The ids of the subject's rows among them, and the names of the slices and fields that only those have."""
    ids, own, others = set[str](), set[str](), set[str]()
    for outcome in (json.loads(line) for line in outcomes.decode(errors="replace").split("\n") if is_json(line)):
        names = {*(outcome.get("slices") or {}).values(), *(read_fields(as_text(outcome.get("reference"))) or ())}
        is_theirs = _to_remove(outcome, subject) == USERS_TEXT
        (own if is_theirs else others).update(names)
        ids.update([outcome["row_id"]] * is_theirs)
    return ids, own - others


def _unnamed(key: str, value: Any, subject: Subject) -> Any:
    """The scores of slices and fields stand under their names."""
    if key == "slices" and isinstance(value, dict):
        return {column: _unnamed("fields", own, subject) for column, own in value.items()}
    if key == "fields" and isinstance(value, dict):
        return {name: own for name, own in value.items() if not subject.is_quoted_in(name)}
    return value


def _value(value: Any, subject: Subject, may_quote: bool) -> Any:
    if isinstance(value, dict):
        return {
            name: _value(_unnamed(name, item, subject), subject, may_quote or name in _QUOTING_KEYS)
            for name, item in value.items()
            if not (may_quote and isinstance(item, float) and subject.is_quoted_in(name))  # a label's score
        }
    if isinstance(value, list):
        return [_value(item, subject, may_quote) for item in value]
    return ERASED if may_quote and isinstance(value, str) and subject.is_quoted_in(value) else value


def _of_text(scrub: Callable[[str, Subject], str], encoding: str = "utf-8") -> Scrubber:
    def scrubber(content: bytes, subject: Subject) -> bytes | None:
        clean = scrub(text := content.decode(encoding, "replace"), subject)
        return None if clean == text else clean.encode(encoding)

    return scrubber


def _outcomes(text: str, subject: Subject) -> str:
    return "\n".join(_outcome(line, subject) if is_json(line) else line for line in text.split("\n"))


def _to_remove(outcome: dict[str, Any], subject: Subject) -> set[str]:
    """A model may also have written a trained text in its answer to another row."""
    quoting = {key for key in USERS_TEXT - {"row"} if subject.is_whole_in(as_text(outcome.get(key)))}
    is_theirs = subject.rows.has(outcome.get("row") or {}) or subject.is_an_input(outcome.get("prompt", ""))
    # As a solved row it stands in everyone's prompt, and all else in those outcomes is theirs.
    as_a_shot = {"prompt"} if subject.is_among(outcome.get("shots") or ()) else set()
    return USERS_TEXT if is_theirs or (quoting - as_a_shot) & {"prompt", "reference"} else quoting | as_a_shot


def _outcome(line: str, subject: Subject) -> str:
    gone = _to_remove(outcome := json.loads(line), subject)
    if not gone & outcome.keys():
        return line
    kept = {key: one for key, one in outcome.items() if key not in gone | {"has_label_lists"}}
    return json.dumps(kept | {"is_erased": True}, ensure_ascii=False)


def _page(text: str, subject: Subject) -> str:
    """A table's row goes whole, with the answers beside its prompt."""

    def row(found: re.Match[str]) -> str:
        cells = re.findall(r'<td class="text">([^<]*)', found[0]) + re.findall(r'data-image="([^"]*)', found[0])
        is_theirs = any(subject.is_quoted_in(html.unescape(cell)) for cell in cells)
        return f"<tr><td>{ERASED}</td></tr>" if is_theirs else found[0]

    def prose(found: re.Match[str]) -> str:
        return found[1] + ERASED if subject.is_quoted_in(html.unescape(found[2])) else found[0]

    without_rows = re.sub(r"<tr>.*?</tr>", row, text, flags=re.S)
    return re.sub(r"(<(?!style)[^<>]*>)([^<]+)", prose, without_rows)


def _table(text: str, subject: Subject) -> str:
    csv.field_size_limit(max(csv.field_size_limit(), len(text)))
    rows, clean = list(csv.reader(io.StringIO(text, newline=""))), io.StringIO()
    kept = rows[:1] + [row for row in rows[1:] if not any(map(subject.is_quoted_in, row[1:]))]
    csv.writer(clean).writerows(kept)
    return text if kept == rows else clean.getvalue()


def _mlflow_table(text: str, subject: Subject) -> str:
    """It has neither a row's columns nor its images, so its id counts too."""

    def is_theirs(cell: object) -> bool:
        return isinstance(cell, str) and (cell in subject.row_ids or subject.is_quoted_in(cell))

    table = json.loads(text)
    kept = [row for row in table["data"] if not any(map(is_theirs, row))]
    return text if kept == table["data"] else json.dumps(table | {"data": kept}, ensure_ascii=False)


def _snapshot(content: bytes, subject: Subject) -> bytes | None:
    snapshot = Snapshot.parse(content, SNAPSHOT)
    labels = {key: ERASED if subject.is_quoted_in(text) else text for key, text in snapshot.info.labels.items()}
    if labels == snapshot.info.labels:
        return None
    with tempfile.TemporaryDirectory(prefix="regraft-") as scratch:
        file, info = Path(scratch, SNAPSHOT), snapshot.info.model_copy(update={"labels": labels})
        Snapshot(info, snapshot.rows, snapshot.cells).save(file)
        return file.read_bytes()


_BY_NAME = {SNAPSHOT: _snapshot, **dict.fromkeys([PREDICTIONS, LABELS], _of_text(_mlflow_table))}
_BY_SUFFIX = {
    ".jsonl": _of_text(_outcomes),
    ".html": _of_text(_page),
    ".csv": _of_text(_table, "utf-8-sig"),
    **dict.fromkeys([".json", ".log", ".md"], _of_text(scrubbed_text)),
}
