"""What the registry remembers when versions are deleted, and how `status` shows it."""

import pytest
from mlflow import MlflowClient

from regraft import InputError
from regraft.cli.main import main
from regraft.registry.client import Entry, Registry
from regraft.registry.rollback import roll_back
from regraft.system import folders
from regraft.tracking.nights import NightLog
from regraft.tracking.store import tracking_uri


def appoint(action="promoted", best=None):
    with Registry("tiny").locked() as editor:
        name = f"run-{len(editor.state.history)}"
        known = {"source": "none", "mlflow_run_id": "", "beat": None, "lineage": {}, "description": ""}
        editor.appoint(editor.register(Entry(model=name, content=name, best=best, **known)), action, "why " * 200)


def delete(number):
    MlflowClient(tracking_uri()).delete_model_version("tiny", str(number))


def best():
    found = Registry("tiny").read().best_past_champion()
    return found and found.number


def test_a_rollback_is_remembered_when_the_version_that_it_went_back_to_is_deleted():
    for _ in range(3):
        appoint()
    assert [roll_back("tiny").version for _ in range(2)] == [2, 1]
    delete(2)
    state = Registry("tiny").read()
    assert [state.was_rolled_back(f"run-{number}") for number in range(3)] == [False, True, True]
    assert state.predecessor() is None


def test_the_last_surviving_champion_stands_in_for_a_deleted_one_and_a_rollback_restores_it(regraft):
    for _ in range(3):
        appoint()
    delete(3)
    assert Registry("tiny").read().incumbent.number == 2
    assert "regraft rollback tiny" in regraft("status", "tiny", "--check", status=1, output="json")["needs_a_person"][0]
    assert regraft("rollback", "tiny") == {"name": "tiny", "version": 2, "previous": None}
    assert regraft("status", "tiny", "--check")["champion"]["version"] == 2


def test_the_best_past_champion_counts_until_it_is_beaten_rolled_back_or_deleted():
    found = []
    for step in (
        appoint,
        lambda: appoint(best=1),
        appoint,
        lambda: appoint("promoted by hand"),
        lambda: roll_back("tiny"),
        lambda: roll_back("tiny"),
        lambda: delete(1),
    ):
        step()
        found.append(best())
    assert found == [None, 1, None, 3, None, 1, None]


def test_status_fits_one_screen_and_needs_no_writable_home(capsys, monkeypatch):
    for action in ["promoted"] * 12 + ["challenger"]:
        appoint(action)
        NightLog("tiny").fail("a long story " * 100)
    monkeypatch.setenv("MLFLOW_TRACKING_URI", tracking_uri())
    (folders.home() / "file").touch()
    monkeypatch.setenv("REGRAFT_HOME", str(folders.home() / "file" / "home"))
    capsys.readouterr()
    assert main(["status", "tiny"]) == 0
    lines = capsys.readouterr().out.splitlines()
    assert lines[0].startswith("Champion of tiny: version 12, under two hours old")
    assert sum(len(line) // 81 + 1 for line in lines) <= 24


@pytest.mark.parametrize(
    "variables", [{"MLFLOW_TRACKING_URI": "databricks"}, {"MLFLOW_REGISTRY_URI": "databricks-uc"}], ids=str
)
def test_unity_catalog_is_refused_before_anything_is_sent(monkeypatch, variables):
    monkeypatch.setattr("regraft.tracking.store.MlflowClient", lambda uri: pytest.fail("It connected."))
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(InputError, match="Unity Catalog"):
        Registry("tiny")
