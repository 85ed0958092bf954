"""Faults of the machine and its surroundings. Each ends in a clear message or a completed run, and loses nothing."""

import logging
import os
import shutil
import sqlite3
import subprocess
import time
from contextlib import suppress
from pathlib import Path

import numpy as np
import psutil
import pyarrow
import pytest
from mlflow import MlflowClient
from pyarrow import parquet
from safetensors.numpy import save_file
from tokenizers import Tokenizer

from regraft.config.schema.training import ModelConfig
from regraft.errors import DiskFullError, TransientError, explain_full_disk
from regraft.models.base import describe_base, fetch_weights
from regraft.objectives.sft import preparation
from regraft.registry.client import Registry
from regraft.system.environment import overridden
from regraft.tasks import model
from regraft.tracking.store import open_experiment
from regraft.training.checkpoints import latest_checkpoint, read_history

from commands import Command, champion
from forks import MIGRATE
from reference import assert_same_weights, plain_training, state_of, weights_of
from servers import Relay, free_port, has_ended, is_training, kill_all, serve_hub, wait_until
from tiny import parity_rows, write_jsonl


@pytest.fixture
def small_disk(tmp_path, monkeypatch):
    disk = tmp_path / "disk"
    disk.mkdir()
    if subprocess.run(["mount", "-t", "tmpfs", "-o", "size=64m", "none", disk], capture_output=True).returncode:
        pytest.skip("this needs the right to mount a tmpfs")
    monkeypatch.setenv("REGRAFT_HOME", str(disk / "home"))
    yield disk
    subprocess.run(["umount", "--lazy", disk], check=True)


def fill(disk):
    with suppress(OSError):
        (disk / "ballast").write_bytes(bytes(shutil.disk_usage(disk).total))


WRITERS = {
    "python": lambda base, out: out.write_text("text"),
    "copytree": lambda base, out: shutil.copytree(base, out),
    "safetensors": lambda base, out: save_file({"weight": np.ones(9)}, out),
    "tokenizers": lambda base, out: Tokenizer.from_file(f"{base}/tokenizer.json").save(str(out)),
    "numpy": lambda base, out: np.save(out, np.ones(9)),
    "parquet": lambda base, out: parquet.write_table(pyarrow.table({"text": ["one"]}), out),
    "sqlite": lambda base, out: sqlite3.connect(out).execute("create table runs (name)"),
}


@pytest.mark.parametrize("writer", WRITERS)
def test_a_full_disk_is_recognised_whichever_library_meets_it(small_disk, base, writer):
    fill(small_disk)
    with pytest.raises(Exception) as raised:  # noqa: PT011 - each has a class of its own
        WRITERS[writer](base, small_disk / "out")
    message = explain_full_disk(raised.value)
    assert message.startswith("The disk is full")
    assert str(base) not in message


def test_a_full_disk_stays_the_cause_when_prefect_then_fails_to_record_it():
    later = RuntimeError("Server error '500 Internal Server Error'")
    later.__context__ = DiskFullError("The disk is full. Free space.")
    assert explain_full_disk(later) == "The disk is full. Free space."


def test_a_disk_that_fills_during_a_checkpoint_and_then_during_the_merge(
    small_disk, config_file, colours, plan, retrain
):
    assert retrain(colours(known=2))["gate"]["version"] == 1
    settings = colours(known=3, train__save_every=1, train__max_steps=120)
    folder = plan(**settings).folder

    def fails_on_a_full_disk(wait):
        command = Command(config_file, settings)
        wait(command)
        with command.paused():
            fill(small_disk)
        status, message = command.failure()
        (small_disk / "ballast").unlink()
        assert (status, message.count("\n"), champion()) == (1, 1, 1), message
        assert message.startswith("The disk is full")
        assert "regraft gc" in message

    fails_on_a_full_disk(lambda command: wait_until(lambda: len(read_history(folder.history)) > 3))
    saved = int(latest_checkpoint(folder.checkpoints).name.removeprefix("checkpoint-"))
    fails_on_a_full_disk(lambda command: command.reach("find_latest_checkpoint"))
    assert not folder.merged.exists()

    result, _ = Command(config_file, settings).finish()
    assert (result["train"]["resumed_from_step"], "train" in result["cached"], champion()) == (saved, True, 2)
    assert [step.step for step in read_history(folder.history)] == [*range(1, 121)]


@pytest.mark.parametrize(("fault", "message"), [("kill", "ended by SIGKILL"), ("suspend", "made no progress")])
def test_when_one_rank_dies_or_hangs_all_end_and_training_goes_on(plan, train, monkeypatch, caplog, fault, message):
    run = plan(train__ranks=2, train__max_steps=60, train__save_every=2, train__lr=1e-3, train__stall_minutes=600)
    ranks = []

    def strike(step):
        if step.step == 3:
            ranks.extend(filter(is_training, psutil.Process().children()))
            getattr(ranks[-1], fault)()

    # The limit must allow for the ranks' start on a slow machine, so after the fault the clock runs out at once.
    class Clock:
        sleep, readings = staticmethod(time.sleep), 0

        def monotonic(self):
            self.readings += bool(ranks) and fault == "suspend"
            return time.monotonic() + 36_000 * self.readings

    with monkeypatch.context() as patch, caplog.at_level(logging.DEBUG, "regraft"):
        patch.setattr("regraft.system.jobs.time", Clock())
        with pytest.raises(TransientError, match=message):
            train(run, strike)
    assert list(map(has_ended, ranks)) == [True, True]
    assert ("in train_worker" in caplog.text and "most recent call first" in caplog.text) == (fault == "suspend")

    assert 2 <= state_of(train(plan(train__max_steps=60, train__lr=1e-3))).resumed_from_step < 60
    assert_same_weights(weights_of(run.folder.adapter), plain_training(run)[0], tolerance=1e-4)


@pytest.mark.parametrize(
    "change",
    [
        lambda path: write_jsonl(path, parity_rows(9)),
        lambda path: os.truncate(path, 100),
        lambda path: path.unlink(),
    ],
    ids=["rewritten", "half written", "removed"],
)
def test_a_file_that_changes_while_it_is_read_is_named_and_nothing_of_it_is_kept(plan, monkeypatch, tmp_path, change):
    def change_then_load(*arguments, load=preparation.load_tokenizer):
        change(Path("train.jsonl"))
        return load(*arguments)

    with monkeypatch.context() as patch:
        patch.setattr(preparation, "load_tokenizer", change_then_load)
        with pytest.raises(TransientError, match=r"train.jsonl changed while it was read"):
            plan()
    assert not list(tmp_path.glob("home/cache/data/*/tokens.bin"))
    write_jsonl(Path("train.jsonl"), parity_rows(22))
    assert plan().data.summary.counts.train_rows == 22


def test_the_same_command_started_twice_trains_and_promotes_once(config_file, colours):
    commands = [Command(config_file, colours()) for _ in range(2)]
    results = sorted((command.finish()[0] for command in commands), key=lambda result: len(result["cached"]))
    assert [(result["gate"]["outcome"], "train" in result["cached"]) for result in results] == [
        ("promoted", False),
        ("unchanged", True),
    ]
    client, experiment = open_experiment("tiny")
    assert [run.info.status for run in client.search_runs([experiment])] == ["FINISHED"]
    assert (list(Registry("tiny").read().versions), champion()) == ([1], 1)


@pytest.mark.parametrize("database", ["mlflow", "prefect"])
def test_a_kill_while_a_database_is_created_leaves_none_that_is_half_made(config_file, colours, tmp_path, database):
    def is_being_created():
        with suppress(FileNotFoundError):
            return any(path.stat().st_size > 2**16 for path in tmp_path.glob(f"home/*{database}*/*.db*"))

    with overridden(os.environ, {MIGRATE: database}):
        command = Command(config_file, colours())
    wait_until(is_being_created, pause=0.002)
    kill_all(command.process)
    command.process.wait()
    assert Command(config_file, colours()).finish()[0]["gate"]["version"] == champion() == 1


@pytest.mark.parametrize("is_back_in_time", [True, False])
def test_training_goes_on_while_mlflow_is_down_and_its_records_arrive_later(
    retrain, on_server, mlflow_server, colours, monkeypatch, caplog, is_back_in_time
):
    def cut_off_training(job, on_step, ensure_trained=model.ensure_trained):
        def step_without_mlflow(step):
            network.is_cut = step.step >= 5 and not (is_back_in_time and step.step >= 10)
            on_step(step)

        return ensure_trained(job, step_without_mlflow)

    monkeypatch.setattr(model, "ensure_trained", cut_off_training)
    monkeypatch.setattr("regraft.tracking.tracker._SECONDS_BETWEEN_SENDS", 0)
    monkeypatch.setenv("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "0")
    monkeypatch.setattr(model.train, "retry_delay_seconds", 0)
    with Relay(mlflow_server) as network:
        monkeypatch.setenv("MLFLOW_TRACKING_URI", network.url)
        if not is_back_in_time:
            with pytest.raises(TransientError, match=r"MLflow at .* failed.*Check the server"):
                retrain(colours())
            network.is_cut = False
        result = retrain(colours())
    assert "Training goes on" in caplog.text
    assert (result["gate"]["version"], "train" in result["cached"]) == (1, not is_back_in_time)
    sent = MlflowClient(mlflow_server).get_metric_history(result["mlflow_run_id"], "train/loss")
    kept = read_history(Path(result["run_dir"], "steps.jsonl"))
    assert sorted((one.step, one.value) for one in sent) == [(step.step, step.loss) for step in kept]
    assert len(kept) == 40


def test_without_the_hub_a_cached_model_trains_and_one_without_weights_says_why(
    retrain, base, use_hub, colours, caplog
):
    with serve_hub("org/tiny", base) as url, serve_hub("org/described", base) as other_url:
        use_hub(url)
        fetch_weights(describe_base(ModelConfig(base="org/tiny")))
        use_hub(other_url)
        describe_base(ModelConfig(base="org/described"))
    use_hub(f"http://127.0.0.1:{free_port()}")
    assert retrain(colours(model__base="org/tiny"))["gate"]["version"] == 1
    assert "The hub cannot be reached, so the cached revision" in caplog.text
    with pytest.raises(TransientError, match="Cannot fetch org/described from the hub"):
        fetch_weights(describe_base(ModelConfig(base="org/described")))


@pytest.mark.parametrize(("name", "remedy"), [("org/gated", "Accept its terms"), ("org/absent", "Check the spelling")])
def test_a_gated_or_missing_model_is_explained_and_the_champion_stays(
    regraft, retrain, config_file, colours, base, use_hub, name, remedy
):
    retrain(colours())
    with serve_hub("org/gated", base, token="let-me-in") as url:
        use_hub(url)
        message = regraft("run", config_file, f"--model.base={name}", status=2)
    assert (name in message, remedy in message, "HF_TOKEN" in message, champion()) == (True, True, True, 1)
