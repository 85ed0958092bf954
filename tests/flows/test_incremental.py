"""Incremental nights, and outcomes that outlast a worker's disk."""

import shutil
from collections import Counter
from datetime import UTC, datetime, timedelta
from pathlib import Path
from unittest import mock

import numpy as np
import pytest

from regraft import load_config
from regraft.data.store import TokenStore
from regraft.evaluation.results import EvalFolder
from regraft.inference.references import ReferenceReader
from regraft.runs import incremental
from regraft.runs.validation import validate
from regraft.training.schedule import Replay

from classifiers import kind_rows
from embedders import topic_rows
from reference import assert_same_weights, weights_of
from tiny import colour_rows, write_jsonl

ROWS, HELD_OUT = colour_rows(60), colour_rows(42, start=200)
SETTINGS = {
    "data.train": "export.jsonl",
    "data.eval": "held-out.jsonl",
    "retrain.incremental": True,
    "gate.policy": "balanced",
    "model.new_tokens": ["item"],
}


@pytest.fixture
def settings(colours):
    def of(rows, held_out=HELD_OUT[:36], **more):
        write_jsonl(Path("export.jsonl"), rows)
        write_jsonl(Path("held-out.jsonl"), held_out)
        return colours() | SETTINGS | {key.replace("__", "."): value for key, value in more.items()}

    return of


@pytest.fixture
def night(retrain, settings):
    def run(*rows, **more):
        for folder in ("home/runs", "home/cache"):
            shutil.rmtree(folder, ignore_errors=True)
        return retrain(settings(*rows, **more))

    return run


@pytest.fixture
def planned(config_file, settings):
    return lambda *rows, **more: validate(load_config(config_file, settings(*rows, **more)))


@pytest.fixture
def scored(monkeypatch):
    """How many rows each model was run on."""
    counts, own = [], ReferenceReader.__init__
    monkeypatch.setattr(ReferenceReader, "__init__", lambda *all_: counts.append(len(all_[2])) or own(*all_))
    return counts


def corrected(rows, count):
    return [row | {"label": "blue" if row["label"] == "red" else "red"} for row in rows[:count]] + rows[count:]


def outcomes(result, role):
    return [row.model_dump() for row in EvalFolder(root=Path(result["run_dir"], "eval")).outcomes(role)]


def test_a_night_trains_and_scores_only_what_is_new(night, planned, scored, regraft, monkeypatch):
    first = night(ROWS)
    assert (first["train"]["kind"], first["gate"]["version"], scored) == ("full", 1, [36, 36])
    champion, grown = weights_of(Path(first["adapter_dir"])), [*corrected(ROWS, 1), *colour_rows(3, start=60)]
    run = planned(grown, HELD_OUT)
    store, order = TokenStore(run.data.folder), run.plan.batch_order(TokenStore(run.data.folder))
    drawn = Counter(at for step in range(1, 3) for at in order.positions(step))
    assert (len(store), order.steps_per_epoch, drawn.total(), {0, 60, 61, 62} - drawn.keys()) == (63, 2, 12, set())
    assert (run.plan.steps, run.plan.lr) == (40 * 2 / 8, 0.0005)

    second = night(grown, HELD_OUT)
    assert (second["train"]["kind"], Path(second["run_dir"]).name, scored[2:]) == ("incremental", run.name, [42, 6, 6])
    assert_same_weights(weights_of(Path(second["run_dir"], "initial")), champion, tolerance=0)
    assert "Incremental night: version 1 is continued on the new and corrected examples (4)" in (
        Path(second["run_dir"], "report.html").read_text()
    )
    reused = {role: outcomes(second, role) for role in ("base", "champion")}

    monkeypatch.setattr("regraft.runs.past_outcomes.PastOutcomes.find", lambda *_: None)
    again = night(grown, HELD_OUT, retrain__force=True)
    assert (again["run_dir"], scored[5:]) == (second["run_dir"], [42, 42, 42])
    for role, rows in reused.items():
        for row, anew in zip(rows, outcomes(again, role), strict=True):
            assert row | {"loss_sum": 0, "scores": 0} == anew | {"loss_sum": 0, "scores": 0}
            assert row["scores"] == pytest.approx(anew["scores"], abs=1e-4)


def test_when_a_night_retrains_in_full(night, planned, regraft, config_file, settings):
    grown = ROWS + colour_rows(3, start=60)
    assert "no champion yet" in planned(ROWS).kind.reason
    first = night(ROWS, retrain__incremental=False)
    assert "kind" not in first["train"]
    assert planned(ROWS, HELD_OUT).name == planned(ROWS[::-1]).name == Path(first["run_dir"]).name
    assert (
        planned(grown).kind.name
        == planned(ROWS[2:]).kind.name
        == planned(corrected(ROWS, 6)).kind.name
        == "incremental"
    )
    for run, cause in [
        (planned(corrected(ROWS, 7)), "7 examples were changed or removed"),
        (planned(ROWS[7:]), "7 examples were changed or removed"),
        (planned(colour_rows(90)), "with 30 of 90 examples new"),
        (planned(grown, lora__rank=8), "with other settings"),
        (planned(grown, data__train={"path": "export.jsonl", "weight": 2}), "with other settings"),
    ]:
        assert (cause in run.kind.reason, run.plan.replay, run.parents.all) == (True, None, []), run.kind.reason
    later = mock.Mock(now=lambda _: datetime.now(UTC) + timedelta(days=31))
    with mock.patch.object(incremental, "datetime", later):
        assert "retrain.full_every_days" in planned(grown).kind.reason
    flags = [f"--{key}={value}" for key, value in settings(grown).items() if key != "model.new_tokens"]
    assert regraft("check", config_file, *flags, "--model.new_tokens=item")["plan"]["kind"] == "incremental"
    regraft("erase", "tiny", write_jsonl(Path("gone.jsonl"), ROWS[5:6]), "--yes")
    assert "rows that are now erased" in planned(grown).kind.reason


def test_changes_add_up_and_a_rolled_back_version_is_not_continued(night, planned, regraft):
    night(ROWS)
    second = night(ROWS[4:])
    if not second["gate"]["promoted"]:
        regraft("promote", second["run_dir"], "--name=tiny")
    assert planned(ROWS[4:][::-1], HELD_OUT).name == Path(second["run_dir"]).name
    assert planned(ROWS[5:]).kind.parent[0] == 2
    assert "6 examples were changed" in planned(ROWS[6:]).kind.reason
    regraft("rollback", "tiny")
    assert planned(ROWS[6:]).kind.parent[0] == 1


@pytest.mark.parametrize("task", ["classification", "embedding"])
def test_other_objectives_have_incremental_nights_too(night, regraft, encoder, task):
    rows = kind_rows if task == "classification" else topic_rows
    of_embedders = {"data__prompt": None, "data__completion": None, "gate__metric": "mrr_at_10"}
    own = {"task": task, "model__base": encoder, "train__max_steps": 8} | (of_embedders if task == "embedding" else {})
    first = night(rows(60), rows(20, start=500), **own)
    if not first["gate"]["promoted"]:
        regraft("promote", first["run_dir"], "--name=tiny")
    second = night(rows(63), rows(20, start=500), **own)
    assert (second["train"]["kind"], second["parents"]["continued"]["title"]) == ("incremental", "version 1 of tiny")
    assert "examples (3)" in second["train"]["kind_reason"]
    assert second["train"]["steps"] < first["train"]["steps"]


def test_a_corrected_label_is_a_new_example_and_a_new_label_changes_no_other(plan_classifier):
    rows = kind_rows(30)
    runs = plan_classifier(rows), plan_classifier([rows[0] | {"label": "a first label"}, *rows[1:]])
    before, now = (run.objective.open_store(run.data.folder).contents() for run in runs)
    assert list(np.flatnonzero(before != now)) == [0]


@pytest.mark.parametrize(("ratio", "old"), [(0, 3), (3, 6), (100, 20)])
def test_each_epoch_has_the_new_rows_and_another_draw_of_the_old(plan, tmp_path, ratio, old):
    run = plan()
    store = TokenStore(run.data.folder)
    np.save(tmp_path / "new.npy", store.contents()[:2])
    order = run.plan.as_an_increment(store, Replay(new=tmp_path / "new.npy", digest="", ratio=ratio)).batch_order(store)
    steps = np.arange(1, 2 * order.steps_per_epoch + 1).reshape(2, -1)
    one, other = (sorted(at for step in epoch for at in order.positions(step)) for epoch in steps)
    assert (one[:2], other[:2], len(set(one)), len(one), one == other) == ([0, 1], [0, 1], 2 + old, 2 + old, old == 20)


def test_an_outcome_on_this_disk_is_reused_unless_the_rows_tokens_have_changed(regraft, base, scored):
    def evaluate(cell, count):
        write_jsonl(Path("rows.jsonl"), [{"text": f"{n}", "label": cell if n == 0 else "a"} for n in range(count)])
        regraft("evaluate", base, "--data.eval=rows.jsonl", *templates, "--evaluate.max_new_tokens=2")

    templates = "--data.prompt={text}", "--data.completion={label}"
    evaluate({"a": 1, "b": 2}, 5), evaluate({"a": 1, "b": 2}, 7), evaluate({"b": 2, "a": 1}, 8)
    assert scored == [5, 2, 2]
