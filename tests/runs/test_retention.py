"""Freeing disk."""

import os
import time
from pathlib import Path

import pytest

from regraft import load_config
from regraft.registry.client import Entry, Registry
from regraft.runs.retention import apply_retention
from regraft.system import folders
from regraft.system.folders import using_cache

from servers import free_port

LARGE = ("merged", "checkpoints", "initial")


@pytest.fixture
def runs(tmp_path):
    """Seven finished runs of `tiny`, the oldest first, and one of `tiny-other`."""
    roots = [tmp_path / "home" / "runs" / f"{name}-{n:012x}" for n, name in enumerate(["tiny"] * 7 + ["tiny-other"])]
    for age, root in enumerate(roots):
        for name in (*LARGE, "adapter"):
            (root / name).mkdir(parents=True)
            (root / name / "weights").write_bytes(b"x" * 100)
        for name in ("config.yaml", "result.json"):
            (root / name).touch()
        os.utime(root / "config.yaml", (age, age))
    return roots


def whole(runs):
    assert all((root / "adapter" / "weights").exists() and (root / "config.yaml").exists() for root in runs)
    return [number for number, root in enumerate(runs) if all((root / name).exists() for name in LARGE)]


def register(run, source="elsewhere", name="tiny"):
    entry = Entry(
        source=str(source), mlflow_run_id="", model=run.name, content=run.name, beat=None, lineage={}, description=""
    )
    with Registry(name).locked() as editor:
        number = editor.register(entry)
    with Registry(name).locked() as editor:
        editor.appoint(number, "promoted", "")


def test_retention_keeps_the_latest_runs_a_running_one_and_what_the_registry_needs(runs, config_file):
    register(runs[0], source=runs[0] / "merged", name="another")
    for run in runs[1:4]:
        register(run)
    apply_retention(load_config(config_file, {"keep_runs": "all"}))
    assert whole(runs) == [*range(8)]
    with folders.locked(runs[4]):
        apply_retention(load_config(config_file, {"keep_runs": 1}))
    assert whole(runs) == [0, 2, 3, 4, 6, 7]


def test_nothing_is_deleted_while_the_registry_cannot_be_read(runs, config_file, regraft, monkeypatch):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"http://127.0.0.1:{free_port()}")
    monkeypatch.setenv("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "0")
    apply_retention(load_config(config_file))
    assert "MLflow at" in regraft("gc", "--yes", status=1)
    assert whole(runs) == [*range(8)]


def test_gc_first_shows_what_it_would_delete_and_then_deletes_just_that(runs, regraft):
    register(runs[2])
    (runs[7] / "result.json").unlink()
    (entry := Path("home/cache/data/entry")).mkdir(parents=True)
    (entry / "tokens").write_bytes(b"x" * 5)
    before = set(Path("home").resolve().rglob("*"))
    shown = regraft("gc")
    assert (shown["deleted"], shown["bytes"], whole(runs)) == (False, 6 * 300 + 5, [*range(8)])
    assert [kept["reason"] for kept in shown["kept"]] == ["it is running or can be resumed", "it is the champion"]
    assert regraft("gc", "--yes") == shown | {"deleted": True}
    gone = {path for path in before if not path.exists() and path.parent.exists() and path.suffix != ".lock"}
    assert (gone, whole(runs)) == ({Path(item["path"]) for item in shown["paths"]}, [2, 7])


def test_the_cache_goes_by_its_last_use_and_never_while_a_command_has_it(plan, config_file, regraft):
    used, unused = plan().data.folder, plan(data__max_length=99).data.folder
    for folder in (used, unused):
        os.utime(folder, (time.time() - 8 * 24 * 3600,) * 2)
    plan()
    with using_cache():
        assert regraft("gc", "--yes")["paths"] == []
    apply_retention(load_config(config_file))
    assert (used.exists(), unused.exists()) == (True, False)


def test_after_gc_a_base_stays_nothing_is_new_and_a_forced_run_trains_nothing(retrain, regraft):
    parent = retrain({"gate.min_gain": 9})
    settings = {"model.base": parent["merged_dir"], "gate.min_gain": 9}
    child = retrain(settings)
    assert [kept["path"] for kept in regraft("gc", "--yes")["kept"]] == [parent["run_dir"]]
    again = retrain(settings)
    assert (again["skipped"], again["adapter_dir"], again["merged_dir"]) == (True, child["adapter_dir"], None)
    forced = retrain(settings | {"retrain.force": True})
    assert ("train" in forced["cached"], Path(forced["merged_dir"]).is_dir()) == (True, True)
