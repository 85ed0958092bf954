"""Whole nights, one after another, on a worker that begins each with an empty disk."""

import json
import shutil
import sqlite3
from contextlib import closing
from datetime import UTC, datetime, timedelta
from pathlib import Path

import pytest
from mlflow import MlflowClient

from regraft import InputError, load_config
from regraft.cli.main import main
from regraft.evaluation.results import EvalFolder
from regraft.registry.client import Registry
from regraft.runs.validation import RunInputs
from regraft.tasks import model, records
from regraft.tracking import nights

from tiny import colour_rows, write_jsonl

ROWS = colour_rows(90)
SETTINGS = {"data.train": "export.jsonl", "data.eval": None, "data.eval_fraction": 0.3, "gate.policy": "balanced"}


def broken(rows):
    return [row | {"label": "Unassigned"} if n % 10 < 7 else row for n, row in enumerate(rows)]


@pytest.fixture
def events(monkeypatch):
    sent = []
    monkeypatch.setattr(records, "emit", lambda what, *_, **payload: sent.append((what, payload["reason"])))
    return sent


@pytest.fixture
def night(retrain, colours):
    def run(rows, **more):
        for folder in ("home/runs", "home/cache"):
            shutil.rmtree(folder, ignore_errors=True)
        write_jsonl(Path("export.jsonl"), rows)
        return retrain(colours() | SETTINGS | {key.replace("__", "."): value for key, value in more.items()})

    return run


@pytest.fixture
def check(regraft):
    """Asserts the exit status of `status --check`, and gives its document."""
    return lambda status: regraft("status", "tiny", "--check", status=status, output="json")


def ending(result):
    return result["gate"]["outcome"], result["gate"]["held"]


def aliases():
    return Registry("tiny").read().aliases


def test_a_broken_export_is_held_until_it_is_mended(night, check, events):
    assert night(ROWS)["data"]["changes"] is None
    check(0)
    held = night(broken(ROWS))
    changes = held["data"]["changes"]
    assert [changes[key] for key in ("added", "removed", "relabelled", "new_labels")] == [0, 0, 63, ["Unassigned"]]
    assert (ending(held), aliases()) == (("challenger", True), {"champion": 1, "challenger": 2})
    assert all(
        words in held["gate"]["reason"] for words in ("'red' to 'Unassigned'", "collapsed", "regraft accept tiny")
    )
    assert "Rows labelled Unassigned" in Path(held["run_dir"], "report.html").read_text()
    assert (
        MlflowClient("sqlite:///home/mlflow.db").get_run(held["mlflow_run_id"]).data.metrics["changes/relabelled"] == 63
    )

    assert (ending(night(broken(ROWS))), check(1)["hold"]["run"]) == (("unchanged", True), Path(held["run_dir"]).name)
    assert (night(ROWS)["skipped"], aliases(), check(0)["hold"]) == (True, {"champion": 1}, None)
    assert (night(broken(colour_rows(150)))["gate"]["held"], aliases()["champion"]) == (True, 1)
    assert (ending(night(colour_rows(96))), list(aliases())) == (("promoted", False), ["champion"])
    assert [what for what, _ in events] == ["promoted", "held", "held", "unchanged", "held", "promoted"]
    assert [one["outcome"] for one in check(0)["nights"]] == ["promoted", "held", "skipped", "held", "held", "promoted"]


@pytest.mark.parametrize("wins", [True, False])
def test_a_new_taxonomy_costs_one_command(night, regraft, check, wins):
    def renamed(count):
        return [row | {"label": row["label"][::-1]} for row in colour_rows(count)]

    night(ROWS)
    assert "no held night" in regraft("accept", "tiny", status=2)
    settings = {} if wins else {"gate__min_gain": 2}
    assert ending(night(renamed(90), **settings)) == ("challenger" if wins else "rejected", True)
    assert regraft("accept", "tiny")["version"] == 1 + wins
    assert (ending(night(renamed(90), **settings)), check(0)["challenger"]) == (("unchanged", False), None)
    assert ending(night(renamed(96))) == ("promoted", False)


def test_a_night_that_is_accepted_while_the_next_one_trains_stays_accepted(night, regraft, monkeypatch):
    night(ROWS)
    night(broken(ROWS))
    merge = model.ensure_merged
    monkeypatch.setattr(model, "ensure_merged", lambda run: regraft("accept", "tiny") and merge(run))
    gate = night(broken(colour_rows(96)), train__max_steps=1)["gate"]
    assert (gate["held"], gate["compared_with"]) == (False, 2)


def test_holding_can_be_switched_off_and_after_a_rollback_a_winner_waits(night, regraft, check):
    def export(count, **more):
        rows = [row | more for row in broken(colour_rows(count))]
        return night(rows, gate__hold_suspicious=False, gate__after_rollback="wait", retrain__min_new_rows=1)

    night(ROWS)
    assert night(broken(ROWS))["gate"]["held"]
    assert ending(export(90)) == ("promoted", False)
    regraft("rollback", "tiny")
    assert (export(90, exported_at="today")["skipped"], export(89, exported_at="later")["skipped"]) == (True, True)
    assert (ending(export(96)), aliases()["champion"]) == (("challenger", False), 1)
    assert "waits for approval" in check(1)["needs_a_person"][0]


def test_rows_stay_held_out_and_trained_ones_are_recognised_however_they_are_worded(night, regraft, config_file):
    def scored(result, role):
        return {
            row.row["text"].split()[1]: row.in_training
            for row in EvalFolder(root=Path(result["run_dir"], "eval")).outcomes(role)
        }

    first = scored(night(ROWS), "candidate")
    shouted = [row | {"text": row["text"].upper() + "!", "channel": "mail"} for row in ROWS]
    second = night(shouted, data__prompt="{channel} {text}\n", gate__hold_suspicious=False, gate__min_gain=2)
    assert (scored(second, "champion"), second["data"]["changes"]["added"]) == (first, 0)
    words = [f"--{key}={json.dumps(value)}" for key, value in SETTINGS.items() if key.startswith("data.eval")]
    words += ["--data.train=export.jsonl", "--data.prompt={channel} {text}\n", "--data.completion={label}"]
    assert regraft("check", config_file, *words)["data"]["digest"] == second["data"]["digest"]
    redrawn = scored(night(shouted, data__eval_fraction=0.5, train__max_steps=1), "champion")
    assert redrawn == {number: number not in first for number in redrawn}


def test_the_split_of_a_run_that_kept_only_row_ids_lasts_too(night, config_file, colours):
    rows = [row | {"channel": "mail"} for row in ROWS]
    first = night(rows)
    (stored,) = Path("home/mlartifacts").rglob("rows.npz")
    stored.unlink()
    wider = load_config(config_file, colours() | SETTINGS | {"data.prompt": "{channel} {text}\n"})
    assert RunInputs(wider).data.summary.counts.digest == first["data"]["digest"]


def test_nothing_of_a_private_or_unused_column_reaches_mlflow_or_prefect(night, events):
    def leaked(*words):
        with closing(sqlite3.connect("home/mlflow.db")) as database:
            stored = ["\n".join(database.iterdump()).encode(), str(events).encode()]
        files = (path for path in Path("home/mlartifacts").rglob("*") if path.is_file() and "token" not in path.name)
        return [word for word in words if any(word.encode() in one for one in [*stored, *map(Path.read_bytes, files)])]

    private = {"evaluate__log_text": False}
    night([row | {"email": "ann@example.org"} for row in ROWS], **private)
    held = night(broken(ROWS), **private)
    assert (held["gate"]["held"], held["data"]["changes"]["new_labels"]) == (True, ["Unassigned"])
    Path("mine.py").write_text("def score(prediction, reference, row):\n    raise KeyError(row)\n")
    with pytest.raises(InputError, match=r"failed on the row \w+ with KeyError, whose message is in debug.log"):
        night(ROWS, evaluate__metrics=["mine.py:score"], **private)
    assert leaked("Unassigned", "green", "item 1", "ann@example") == []
    night([row | {"email": "ann@example.org"} for row in ROWS], train__max_steps=1)
    assert leaked("green", "ann@example") == ["green"]


def test_a_champion_that_cannot_be_asked_fails_the_night_before_training_and_status_says_so(
    night, retrain, check, config_file
):
    night(ROWS)
    renamed, settings = [{"body": row["text"], "label": row["label"]} for row in ROWS], {"data__prompt": "{body}\n"}
    with pytest.raises(InputError, match=r"version 1 cannot be asked .* retrain.force"):
        night(renamed, **settings)
    assert not list(Path("home").glob("runs/*"))
    status = check(1)
    assert [(one["outcome"], "cannot be asked" in one["reason"]) for one in status["nights"]] == [
        ("failed", True),
        ("promoted", False),
    ]
    assert (status["latest_runs"][0]["status"], "cannot be asked" in status["latest_runs"][0]["reason"]) == (
        "failed",
        True,
    )

    forced = SETTINGS | {"data.prompt": "{body}\n", "data.completion": "{label}", "retrain.force": True, "keep_runs": 1}
    for seed in (1, 2):
        with pytest.raises(InputError, match="cannot be asked"):
            retrain(forced | {"seed": seed})
    assert (len(list(Path("home").glob("runs/*/adapter"))), len(list(Path("home").glob("runs/*/merged")))) == (2, 1)
    assert main(["run", str(config_file), "--data.train=gone.csv"]) == 2
    assert "gone.csv does not exist" in check(1)["nights"][0]["reason"]


def test_a_night_that_was_killed_or_never_came_needs_a_person(check, monkeypatch):
    def later(**time):
        monkeypatch.setattr(nights, "_now", lambda: datetime.now(UTC) + timedelta(**time))

    nights.NightLog("tiny").write()
    assert check(0)["nights"][0]["outcome"] == "running"
    later(minutes=11)
    assert check(1)["needs_a_person"][0].startswith("The last night crashed")
    for _ in range(12):
        later(days=-2)
        (log := nights.NightLog("quiet")).note(outcome="skipped")
        log.write()
    nights.expect_night("quiet", "retrain", datetime.now(UTC) - timedelta(hours=1))
    assert (
        main(["status", "quiet", "--check"]),
        main(["status", "quiet"]),
        len(nights.read_nights("quiet").latest),
    ) == (1, 0, 10)
    later(days=-1)
    log.write()  # A night that is still running puts the next one off.
    assert main(["status", "quiet", "--check"]) == 0
