"""Whatever hangs is ended, and whatever is only slow is left alone. The limits are short; no test is timed."""

import re
import sqlite3
import threading
import time
from contextlib import closing
from pathlib import Path
from types import SimpleNamespace

import pytest

from regraft.config.schema.types import Query
from regraft.data import queries
from regraft.data.sources import find_files
from regraft.errors import TransientError
from regraft.evaluation.metrics import find_metric
from regraft.system import remote_storage
from regraft.system.silence import Activity, limiting_silence, watched

import acting
from servers import serve_slowly
from tiny import outcome

SHORT = 0.4 / 60


def test_a_step_that_waits_for_ever_is_ended_and_a_long_busy_one_is_not():
    with limiting_silence(SHORT):
        with (
            pytest.raises(TransientError, match=r"Waiting made no progress .* train.stall_minutes"),
            watched("Waiting"),
        ):
            threading.Event().wait()
        with watched("Working"):
            for _ in range(4):
                time.sleep(0.15)
                time.sleep(0.15)


@pytest.mark.parametrize("body", ["while True: pass", "time.sleep(600)", "re.match('(a+)+$', 'a' * 99 + '!')"])
def test_a_metric_that_hangs_is_ended_even_if_it_catches_every_exception(body):
    code = f"import re, time\ndef score(a, b):\n  try:\n    {body}\n  except Exception:\n    return 0\n"
    Path("mine.py").write_text(code)
    with limiting_silence(SHORT), pytest.raises(TransientError, match=re.escape("The metric mine.py:score made no")):
        find_metric("mine.py:score").row_scores([outcome(0)])


@pytest.mark.slow
def test_a_child_without_events_is_ended_only_if_it_hangs():
    with limiting_silence(3 / 60):
        acting.run("toil")
        with pytest.raises(TransientError, match="Acting made no progress"):
            acting.run("hang")


@pytest.fixture
def locked_table():
    with closing(sqlite3.connect("shop.db", isolation_level=None, check_same_thread=False)) as connection:
        connection.executescript("CREATE TABLE items AS SELECT 'a' AS text; BEGIN EXCLUSIVE")
        yield connection


def test_a_query_on_a_locked_table_is_ended(locked_table):
    with limiting_silence(SHORT), pytest.raises(TransientError, match=r"The query of data\.train made no progress"):
        queries.run_query(
            Query(sql="SELECT * FROM items", url="sqlite:///shop.db?timeout=5"), Path("rows").absolute(), "data.train"
        )


def test_a_busy_database_is_asked_again(locked_table, monkeypatch):
    query = Query(sql="SELECT * FROM items", url="sqlite:///shop.db?timeout=0")
    monkeypatch.setattr(queries, "time", SimpleNamespace(sleep=lambda _: None))
    with pytest.raises(TransientError, match="database is locked"):
        queries.run_query(query, Path("rows"), "data.train")
    monkeypatch.setattr(queries, "time", SimpleNamespace(sleep=lambda _: locked_table.rollback()))
    queries.run_query(query, Path("rows"), "data.train")
    assert Path("rows").read_text() == '{"text": "a"}\n'


def test_timeouts_and_locks_are_told_from_bad_queries_by_their_codes():
    from psycopg import errors

    busy = [
        errors.QueryCanceled(),
        errors.LockNotAvailable(),
        errors.DeadlockDetected(),
        Exception(1205, ""),
        Exception("HYT00", ""),
    ]
    bad = [
        errors.UndefinedTable(),
        errors.SyntaxError(),
        Exception(1064, ""),
        Exception("40 is no column"),
        Exception(),
    ]
    assert list(map(queries.is_busy, busy + bad)) == [True] * 5 + [False] * 5


def test_a_download_may_outlast_the_limit_on_silence(monkeypatch):
    monkeypatch.setattr(remote_storage, "HTTP_SILENCE_SECONDS", 1)
    with serve_slowly([b'{"text": "a"}\n'] * 8, pause=0.2) as url, limiting_silence(1 / 60), watched("Reading"):
        assert find_files(f"{url}/rows.jsonl", "train")[0].path.read_text().count("\n") == 8
    with serve_slowly([b"{}\n"] * 2, pause=2) as url, pytest.raises(TransientError, match="cannot be fetched"):
        find_files(f"{url}/rows.jsonl", "train")


def test_looking_is_no_activity_but_reading_much_is():
    activity = Activity()
    assert sum(activity.has_moved(None) for _ in range(3000)) == 1
    Path("large").write_bytes(bytes(10**7))
    assert activity.has_moved(None)
