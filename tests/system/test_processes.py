"""Child processes and the folders that they publish. This module is also the children's code."""

import importlib
import logging
import os
import signal
import subprocess
import sys
import time
from contextlib import closing, nullcontext
from pathlib import Path
from unittest import mock

import psutil
import pytest

from regraft import InputError
from regraft.errors import CrashError, DiskFullError, OutOfMemoryError, TransientError
from regraft.search.trials import failure_of
from regraft.system import folders, jobs
from regraft.system.embedded_prefect import EarlyServer
from regraft.system.environment import bypass_proxy_for_loopback, hidden_module, overridden
from regraft.system.jobs import start_child, worker_on_standby
from regraft.system.lease import may_be_held
from regraft.system.remote_storage import Remote

from acting import run
from places import ROOT, TESTS


def test_events_and_logs_come_back_and_noise_stays_in_the_debug_log(caplog):
    events = []
    with caplog.at_level(logging.DEBUG, "regraft"):
        run("finish", "finish", on_event=events.append)
    assert len({event["pid"] for event in events}) == 2
    assert [record.message for record in caplog.records if record.levelno > logging.DEBUG] == ["hello"]
    assert "noise from a library" in caplog.text


@pytest.mark.parametrize(
    ("action", "error", "message"),
    [
        ("refuse", InputError, "^bad input$"),
        ("crash", CrashError, "Acting failed with KeyError: 'surprise'"),
        ("exhaust", OutOfMemoryError, "Acting ran out of memory"),
        ("fill", DiskFullError, "The disk is full"),
        ("die", TransientError, "ended by SIGKILL.*memory"),
    ],
)
def test_a_failure_keeps_its_kind_and_ends_the_other_children(action, error, message):
    with pytest.raises(error, match=message) as raised:
        run("hang", action, together=True)
    assert raised.type is error
    if error is DiskFullError:  # A search must not hold it against the trial.
        with pytest.raises(DiskFullError):
            failure_of(raised.value)
    assert [psutil.pid_exists(int(file.name.partition("-")[2])) for file in Path().glob("began-*")] == [False, False]


def test_a_second_sigterm_leaves_a_child_its_time_to_save():
    previous = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            run("save")
    finally:
        handler_afterwards = signal.signal(signal.SIGTERM, previous)
    assert (Path("saved").exists(), handler_afterwards) == (True, signal.default_int_handler)


def test_a_child_on_standby_does_job_after_job_until_it_fails_or_grows(monkeypatch):
    monkeypatch.setattr("regraft.system.jobs._IMPORTS", ())
    monkeypatch.setenv("PYTHONPATH", str(TESTS))
    pids = []
    with worker_on_standby():
        for action in ("finish", "finish", "grow", "finish", "refuse", "finish"):
            with pytest.raises(InputError) if action == "refuse" else nullcontext():
                run(action, on_event=lambda event: pids.append(event["pid"]))
    assert [pids.index(pid) for pid in pids] == [0, 0, 0, 3, 3, 5]
    assert not any(map(psutil.pid_exists, pids))


def test_a_child_ends_when_its_input_is_closed():
    with start_child({}) as child:
        child.stdin.close()
        assert child.wait(60) == 0


def test_only_the_children_of_a_checkout_get_it_on_their_path(monkeypatch, tmp_path):
    assert jobs._with_checkout({"PYTHONPATH": "mine"}) == {"PYTHONPATH": f"mine:{ROOT}"}
    monkeypatch.setattr(jobs, "_ABOVE_PACKAGE", tmp_path)
    assert jobs._with_checkout({}) == {}


def test_a_failed_build_leaves_the_earlier_folder_whole(tmp_path):
    def fail(out):
        (out / "file").write_text("half")
        raise OSError("No space left on device")

    target = tmp_path / "outputs" / "target"
    assert not folders.ensure(target, "one", lambda out: (out / "file").write_text("whole"))
    with pytest.raises(OSError, match="No space"):
        folders.ensure(target, "two", fail)
    assert folders.ensure(target, "one", fail)
    assert [path.name for path in target.parent.iterdir()] == ["target"]


def test_published_files_are_as_readable_as_any_other(tmp_path):
    folders.ensure(tmp_path / "target", "key", lambda out: (out / "weights").touch(mode=0o600))
    (tmp_path / "ordinary").touch()
    assert (tmp_path / "target" / "weights").stat().st_mode == (tmp_path / "ordinary").stat().st_mode


def test_a_proxy_is_not_asked_for_loopback():
    with overridden(os.environ, {"https_proxy": "http://127.0.0.1:9", "no_proxy": "example.invalid"}):
        bypass_proxy_for_loopback()
        assert os.environ["NO_PROXY"] == "example.invalid,127.0.0.1,localhost"


@pytest.mark.parametrize(("age", "is_held"), [(60, True), (2 * 86_400, False)])
def test_a_lock_that_is_days_old_is_taken_for_abandoned(tmp_path, age, is_held):
    (tmp_path / "lock").mkdir()
    (tmp_path / "lock" / "holder").write_text(str(time.time() - age))
    assert may_be_held(Remote.open(str(tmp_path), "storage") / "lock") == is_held


def test_a_server_that_cannot_start_says_so_to_whoever_waits(monkeypatch):
    monkeypatch.setattr("regraft.system.embedded_prefect._start", lambda _: subprocess.Popen(["false"]))
    with closing(EarlyServer()) as server, pytest.raises(TransientError, match="did not start"):
        server.url()


@pytest.mark.parametrize(
    ("files", "address", "starts"),
    [
        ([], "", True),
        ([], "http://127.0.0.1:9/api", False),
        (["user/profiles.toml"], "", False),
        (["prefect.toml"], "", False),
        (["user/profiles.toml", "home/prefect/prefect.db"], "", True),
    ],
)
def test_prefect_starts_early_unless_the_user_may_have_a_server(tmp_path, monkeypatch, files, address, starts):
    for name in files:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()
    monkeypatch.setenv("PREFECT_HOME", str(tmp_path / "user"))
    monkeypatch.setenv("PREFECT_API_URL", address)
    with mock.patch.object(EarlyServer, "start") as start:
        EarlyServer().start_if_usual()
    assert start.called == starts


def test_a_hidden_module_can_be_imported_afterwards(tmp_path, monkeypatch):
    (tmp_path / "shy.py").write_text("NAME = 'shy'")
    monkeypatch.syspath_prepend(tmp_path)
    with hidden_module("shy"), pytest.raises(ImportError):
        importlib.import_module("shy")
    module = importlib.import_module("shy")
    with hidden_module("shy"):
        assert importlib.import_module("shy") is module
    assert sys.modules.pop("shy") is module
