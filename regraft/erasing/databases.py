"""The SQLite files of the embedded Prefect and MLflow. SQLite keeps what was deleted until the file is rebuilt."""

import json
import re
import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

from regraft.erasing.scrubbing import scrubbed_text
from regraft.erasing.subject import Subject
from regraft.errors import TransientError

_PREFECTS_TEXT = {
    "log": ["message"],
    "flow_run_state": ["message"],
    "task_run_state": ["message"],
    "artifact": ["description"],
    "artifact_collection": ["description"],
}
_PREFECTS_JSON = {
    "artifact": ["data"],
    "artifact_collection": ["data"],
    "events": ["payload", "resource"],
    "event_resources": ["resource"],
}
_WAIT_SECONDS = 60


def prefects_quotes(database: Path, subject: Subject) -> list[tuple[str, str, int, str]]:
    """For each, its table, column and row, and what is to take its place."""
    found = []
    with _opened(database) as connection:
        for columns, is_json in ((_PREFECTS_TEXT, False), (_PREFECTS_JSON, True)):
            for table, column in ((table, column) for table, own in columns.items() for column in own):
                for row, text in connection.execute(f"SELECT rowid, {column} FROM {table} WHERE {column} != ''"):
                    clean = _scrubbed_json(text, subject) if is_json else scrubbed_text(text, subject)
                    found += [(table, column, row, clean)] * (clean != text)
    return found


def replace_quotes(database: Path, quotes: list[tuple[str, str, int, str]]) -> None:
    with _opened(database) as connection:
        for table, column, row, text in quotes:
            connection.execute(f"UPDATE {table} SET {column} = ? WHERE rowid = ?", (text, row))


def rebuild(database: Path) -> None:
    with _opened(database) as connection:
        connection.execute("VACUUM")
        if connection.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchone()[0]:
            raise sqlite3.OperationalError("another process is reading it")


def _scrubbed_json(text: str, subject: Subject) -> str:
    """String by string, since an event's keys are Prefect's to choose."""

    def scrubbed(string: re.Match[str]) -> str:
        clean = scrubbed_text(own := json.loads(string[0]), subject)
        return string[0] if clean == own or text[string.end() :].startswith(":") else json.dumps(clean)

    return re.sub(r'"(?:[^"\\]|\\.)*"', scrubbed, text)


@contextmanager
def _opened(database: Path) -> Iterator[sqlite3.Connection]:
    try:
        with closing(sqlite3.connect(database, _WAIT_SECONDS, isolation_level=None)) as connection:
            yield connection
    except sqlite3.Error as error:
        raise TransientError(f"{database} cannot be cleaned: {error}. Stop what uses it, and erase again.") from None
