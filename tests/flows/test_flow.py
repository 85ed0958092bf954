"""The whole flow, with real Prefect, MLflow and DeepSpeed."""

import json
import logging
import os
import shutil
import signal
import subprocess
from contextlib import contextmanager
from pathlib import Path

import psutil
import pytest
import yaml
from mlflow import MlflowClient
from transformers import AutoTokenizer

from regraft import InputError
from regraft.cli.main import main
from regraft.errors import TransientError
from regraft.registry import promotion
from regraft.tracking.tracker import Tracker
from regraft.training.checkpoints import read_history

from commands import REGRAFT, task_named
from forks import fresh_interpreters
from reference import assert_same_weights, completion_sequences, mean_loss, weights_of, with_adapter
from servers import free_port, has_ended, is_healthy, is_training, paused, serve_folder, wait_until
from tiny import parity_rows, write_jsonl

TASKS = [
    *("resolve_config", "load_model", "prepare_data", "prepare_adapter"),
    *("train", "find_latest_checkpoint", "merge", "evaluate", "promote"),
]


@pytest.fixture
def mlflow(tmp_path):
    return lambda: MlflowClient(f"sqlite:///{tmp_path / 'home' / 'mlflow.db'}")


def redone(result):
    return [task for task in TASKS if task not in result["cached"]]


@contextmanager
def started(*words):
    with Path("stderr.txt").open("w") as errors:
        process = psutil.Popen([*REGRAFT, *map(str, words)], stderr=errors)
    try:
        yield process
    finally:
        process.poll() is None and process.kill()
        process.wait()


def listening_addresses(processes):
    return {c.laddr.ip for process in processes for c in process.net_connections() if c.status == psutil.CONN_LISTEN}


def test_one_command_trains_merges_evaluates_and_tracks_without_leaking_a_secret(config_file, base, tmp_path, mlflow):
    secrets = ["in-the-environment", "in-a-url-login", "in-a-url-query"]
    with serve_folder(tmp_path) as url, fresh_interpreters():
        config = yaml.safe_load(config_file.read_text())
        config["data"]["eval"] = url + "/eval.jsonl?sig=${SIGNATURE}"
        config_file.write_text(yaml.safe_dump(config))
        override = f"--data.train={url.replace('//', f'//me:{secrets[1]}@')}/train.jsonl?token={secrets[2]}"
        long_value = f"--train.deepspeed.note={'x' * 7000}"
        done = subprocess.run(
            [*REGRAFT, "run", config_file, override, long_value, "--json"],
            env=os.environ | {"SIGNATURE": secrets[0], "STORE_TOKEN": secrets[0]},
            capture_output=True,
            text=True,
        )
    assert (done.returncode, "Traceback" in done.stderr) == (0, False), done.stderr
    result = json.loads(done.stdout)
    folder = Path(result["run_dir"])
    assert result == json.loads((folder / "result.json").read_text())
    assert result["cached"] == []

    sequences = completion_sequences(AutoTokenizer.from_pretrained(base), parity_rows(7, start=100))
    loss = mean_loss(with_adapter(base, Path(result["adapter_dir"])), sequences).item()
    assert result["metrics"]["candidate"]["loss"] == pytest.approx(loss, rel=1e-5)
    assert loss < result["metrics"]["base"]["loss"]

    tracked = mlflow().get_run(result["mlflow_run_id"])
    assert (tracked.info.status, tracked.data.params["data.digest"]) == ("FINISHED", result["data"]["digest"])
    assert tracked.data.metrics["candidate/loss"] == result["metrics"]["candidate"]["loss"]
    for name in ("loss", "lr", "grad_norm", "tokens_per_second", "peak_memory_gib"):
        assert sorted(m.step for m in mlflow().get_metric_history(tracked.info.run_id, f"train/{name}")) == [
            *range(1, 7)
        ]
    artifacts = Path(mlflow().download_artifacts(tracked.info.run_id, ""))
    assert "x" * 7000 in (artifacts / "config.yaml").read_text()
    assert_same_weights(weights_of(artifacts / "adapter"), weights_of(folder / "adapter"), tolerance=0)
    assert len((artifacts / "eval" / "candidate.jsonl").read_text().splitlines()) == 7

    environment = json.loads((folder / "environment.json").read_text())
    assert "--data.train=http://***@127.0.0.1" in environment["command"]
    assert "deepspeed" in environment["packages"]
    assert "trainable parameters" in (folder / "debug.log").read_text()
    stored = {path: path.read_bytes() for path in (tmp_path / "home").rglob("*") if path.is_file()}
    assert b"find_latest_checkpoint" in b"".join(
        content for path, content in stored.items() if "prefect.db" in path.name
    )
    stored["output"] = (done.stdout + done.stderr).encode()
    assert [
        (path, secret) for path, content in stored.items() for secret in secrets if secret.encode() in content
    ] == []


def test_only_what_is_stale_is_done_again(retrain, mlflow, config_file):
    config_file.write_text(config_file.read_text() + "gate: {min_gain: 9}\n")
    first = retrain()
    folder = Path(first["run_dir"])
    assert redone(first) == TASKS
    again = retrain()
    assert (redone(again), again | {"cached": [], "skipped": False, "gate": first["gate"]}) == ([], first)
    assert again == json.loads((folder / "result.json").read_text())

    assert redone(retrain({"train.micro_batch_tokens": 64})) == []
    assert redone(retrain({"evaluate.limit": 2})) == ["resolve_config", "evaluate", "promote"]
    retrain()
    shutil.rmtree(folder / "merged")
    assert redone(retrain()) == ["merge", "promote"]
    os.truncate(folder / "adapter" / "adapter_model.safetensors", 10)
    assert redone(retrain()) == ["find_latest_checkpoint", "promote"]
    shutil.rmtree(folder / "checkpoints")
    write_jsonl(Path("train.jsonl"), parity_rows(22)[::-1])
    assert redone(retrain()) == []
    assert redone(retrain({"retrain.force": True})) == ["resolve_config", "prepare_data", "promote"]
    assert len(mlflow().get_metric_history(first["mlflow_run_id"], "train/loss")) == 6

    write_jsonl(Path("train.jsonl"), parity_rows(23))
    edited = retrain()
    assert redone(edited) == [task for task in TASKS if task != "load_model"]
    assert edited["run_dir"] != first["run_dir"]
    assert len(mlflow().search_runs([mlflow().get_experiment_by_name("tiny").experiment_id])) == 2


def test_the_champion_changes_only_for_a_better_model_and_a_rollback_holds(retrain, on_server, colours, monkeypatch):
    def gate(overrides):
        result = retrain(overrides)
        champion = MlflowClient().get_model_version_by_alias(on_server, "champion").version
        return result, (result["gate"]["outcome"], result["gate"]["promoted"], result["gate"]["version"], champion)

    first, decision = gate(colours(known=2))
    assert (decision, first["metrics"]["champion"]) == (("promoted", True, 1, "1"), None)
    again, decision = gate(colours(known=2))
    assert (decision, redone(again)) == (("unchanged", False, 1, "1"), [])

    monkeypatch.setenv("REGRAFT_HOME", "another-machine")
    worse, decision = gate(colours(known=1))
    assert (decision, worse["metrics"]["champion"]) == (("rejected", False, None, "1"), first["metrics"]["candidate"])
    assert worse["gate"]["comparison"].startswith("The candidate is worse than version 1")
    better, decision = gate(colours(known=3))
    assert decision == ("promoted", True, 2, "2")
    assert 0 < better["gate"]["gain_low"] < better["gate"]["gain"] == pytest.approx(1 / 3)

    assert main(["rollback", on_server]) == 0
    again, decision = gate(colours(known=3))
    assert (decision, "rolled back" in again["gate"]["reason"]) == (("unchanged", False, 2, "1"), True)
    assert len(MlflowClient().search_model_versions(f"name = '{on_server}'")) == 2
    report = MlflowClient().download_artifacts(worse["mlflow_run_id"], "report.html", ".")
    assert Path(report).read_bytes() == Path(worse["run_dir"], "report.html").read_bytes()


def test_a_run_that_is_overtaken_at_the_last_moment_compares_again(
    retrain, on_server, colours, plan, finish, monkeypatch
):
    better = plan(**colours(known=3))
    contest, upload = finish(better), promotion.upload_entry
    better_run = Tracker(on_server, better.name).run_id

    def overtaken(*arguments):
        monkeypatch.setattr(promotion, "upload_entry", upload)
        assert promotion.promote_if_better(better.candidate, contest, better_run).promoted
        return upload(*arguments)

    monkeypatch.setattr(promotion, "upload_entry", overtaken)
    gate = retrain(colours(known=2))["gate"]
    assert (gate["outcome"], gate["compared_with"]) == ("rejected", 1)
    assert [
        version.tags["regraft.run"] for version in MlflowClient().search_model_versions(f"name = '{on_server}'")
    ] == [better.name]


@pytest.mark.prefect_ui
def test_prefect_shows_each_task_and_retries_only_what_may_pass(retrain, monkeypatch, mlflow, caplog):
    from prefect.client.orchestration import get_client
    from prefect.client.schemas.filters import FlowRunFilter
    from prefect.client.schemas.sorting import FlowRunSort

    from regraft.tasks import model

    failures = {"ensure_trained": TransientError("killed"), "ensure_evaluated": InputError("wrong")}

    def failing_once(name, work):
        def attempt(*arguments):
            if name in failures:
                raise failures.pop(name)
            return work(*arguments)

        return attempt

    for name in failures:
        monkeypatch.setattr(model, name, failing_once(name, getattr(model, name)))
    with pytest.raises(InputError, match="wrong"), caplog.at_level(logging.WARNING):
        retrain()

    with get_client(sync_client=True) as client:
        (flow_run,) = client.read_flow_runs(sort=FlowRunSort.START_TIME_DESC, limit=1)

        def task_runs():
            found = client.read_task_runs(flow_run_filter=FlowRunFilter(id={"any_": [flow_run.id]}))
            return {task_named(run.name): (run.run_count, run.state_name) for run in found}

        wait_until(lambda: task_runs().get("evaluate", (0, ""))[1] == "Failed", pause=0.5)
        uncached = "read_data find_nothing_new validate download_weights compare_rows check_champion"
        expected = dict.fromkeys([*TASKS[:-1], *uncached.split(), "open_run", "find_champion"], (1, "Completed"))
        assert task_runs() == expected | {"train": (2, "Completed"), "evaluate": (1, "Failed")}
    (tracked,) = mlflow().search_runs([mlflow().get_experiment_by_name("tiny").experiment_id])
    assert (tracked.info.status, tracked.data.tags["regraft.run"]) == ("FAILED", flow_run.name)


def test_a_cancelled_and_then_killed_run_leaves_no_process_and_ends_with_the_unbroken_weights(
    config_file, prefect_url, plan, train, tmp_path, monkeypatch, mlflow
):
    settings = {"train__max_steps": 150, "train__save_every": 10, "train__ranks": 2, "lora__dropout": 0.2}
    words = ["run", config_file, *(f"--{key.replace('__', '.')}={value}" for key, value in settings.items())]
    folder = plan(**settings).folder

    def interrupt(how, after_step):
        """Whatever the flow has started ends with it. Returns the ranks, and the servers, that were among that."""
        with started(*words) as flow:
            wait_until(lambda: len(read_history(folder.history)) >= after_step or flow.poll() is not None)
            assert flow.poll() is None, Path("stderr.txt").read_text()
            with paused(flow) as children:  # Looking at them takes as long as dozens of steps.
                assert listening_addresses([flow, *children]) == {"127.0.0.1"}
                ranks = sum(map(is_training, children))
                servers = [child for child in children if listening_addresses([child]) and not is_training(child)]
            flow.send_signal(how)
            wait_until(lambda: all(map(has_ended, [flow, *children])))
        return ranks, len(servers)

    assert interrupt(signal.SIGKILL, after_step=15) == (2, 1)
    monkeypatch.setenv("PREFECT_API_URL", prefect_url)
    assert interrupt(signal.SIGTERM, after_step=len(read_history(folder.history)) + 30) == (2, 0)
    assert "Traceback" not in Path("stderr.txt").read_text()
    stopped_at = len(read_history(folder.history))
    result = json.loads(subprocess.run([*REGRAFT, *words, "--json"], stdout=subprocess.PIPE, check=True).stdout)
    assert result["train"]["resumed_from_step"] == stopped_at < 150
    assert sorted(m.step for m in mlflow().get_metric_history(result["mlflow_run_id"], "train/loss")) == [
        *range(1, 151)
    ]

    monkeypatch.setenv("REGRAFT_HOME", str(tmp_path / "unbroken"))
    assert_same_weights(weights_of(folder.adapter), weights_of(train(plan(**settings)).folder.adapter), tolerance=0)


def test_ui_serves_the_runs_on_loopback_and_a_flow_can_log_to_it(retrain, monkeypatch, tmp_path):
    port = free_port()
    with started("ui", "--port", port) as ui:
        wait_until(lambda: is_healthy(f"http://127.0.0.1:{port}") or ui.poll() is not None)
        children = ui.children(recursive=True)
        assert listening_addresses(children) == {"127.0.0.1"}
        monkeypatch.setenv("MLFLOW_TRACKING_URI", f"http://127.0.0.1:{port}")
        monkeypatch.setenv("REGRAFT_HOME", str(tmp_path / "worker"))
        result = retrain()
        assert MlflowClient(f"http://127.0.0.1:{port}").get_run(result["mlflow_run_id"]).info.status == "FINISHED"
        assert not (tmp_path / "worker" / "mlflow.db").exists()
        ui.terminate()
        wait_until(lambda: all(map(has_ended, [ui, *children])), seconds=30)
