"""`regraft doctor` passes on a sound machine, and each of its checks can fail."""

import json
import os
import shutil
import subprocess
import sys
import threading
from functools import partial
from pathlib import Path

import pytest
import torch
from prefect.settings import PREFECT_API_URL, temporary_settings

from regraft import RegraftError
from regraft.cli.main import main
from regraft.doctor import checks, children, trial
from regraft.doctor.checks import run_check
from regraft.forward import paths
from regraft.merge import merging
from regraft.objectives.sft import scoring
from regraft.system.remote_storage import Remote
from regraft.training import task
from regraft.training.deepspeed import Engine
from regraft.training.distributed import World

import acting
from places import ROOT
from servers import free_port

pytestmark = pytest.mark.slow

OF_A_RUN = ["training", "fp32", "resuming", "merging", "scoring"]
# What a machine lacks that has only torch, transformers, PEFT and DeepSpeed. regraft's own install is hidden too.
BARE_MACHINE = """
import gc, socket, sys
gc.set_threshold(100_000)
sys.meta_path[:] = [finder for finder in sys.meta_path if "editable" not in repr(finder).lower()]
sys.modules.update(dict.fromkeys(["mlflow", "prefect", "sqlalchemy", "optuna", "openpyxl", "bitsandbytes"]))
socket.socket.connect = None
"""


def statuses(report):
    return {check["name"]: check["status"] for check in report["checks"]}


def test_from_a_bare_checkout_it_passes_and_leaves_only_a_log(tmp_path):
    (tmp_path / "sitecustomize.py").write_text(BARE_MACHINE)
    command = [sys.executable, "-m", "regraft", "doctor", "--json"]
    environment = os.environ | {"PYTHONPATH": str(tmp_path), "HF_HUB_OFFLINE": "1"}
    done = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    report = json.loads(done.stdout)
    assert (done.returncode, report["ok"]) == (0, True), done.stdout
    assert statuses(report) == {
        **dict.fromkeys(["torch", "devices", "disk", "setup", *OF_A_RUN], "ok"),
        **dict.fromkeys(["driver", "mlflow", "prefect", "storage", "nccl", "compiling"], "skipped"),
    }
    assert "mlflow is not installed" in done.stdout
    assert "100% of the answers" in report["checks"][-1]["detail"]
    assert [path.name for path in (tmp_path / "home").iterdir()] == ["doctor.log"]


def test_so_do_the_gpus_own_tests_load(tmp_path):
    (tmp_path / "sitecustomize.py").write_text(BARE_MACHINE)
    environment = os.environ | {"PYTHONPATH": str(tmp_path), "PYTEST_ADDOPTS": "-x --tb=line -p no:cacheprovider"}
    done = subprocess.run(["make", "test-gpu"], cwd=ROOT, env=environment, capture_output=True, text=True)
    assert "AssertionError: There is no GPU" in done.stdout, done.stdout


@pytest.fixture
def doctor(regraft, one_rank_world, monkeypatch):
    from regraft.lora import jobs

    monkeypatch.setattr(trial, "run_job", jobs.run_job)
    monkeypatch.setattr(children, "_SHAPE", children._SHAPE | {"hidden_size": 128, "intermediate_size": 128})
    monkeypatch.setattr(children, "_HEADS", children._HEADS | {"head_dim": 16})
    return lambda *words, status: regraft("doctor", *words, status=status, output="json")


def test_two_processes_pass(doctor):
    report = doctor("--train.ranks=2", status=0)
    assert [statuses(report)[name] for name in ("nccl", *OF_A_RUN)] == ["ok"] * 6
    assert "2 processes summed a tensor through gloo" in str(report)


def test_a_wrong_sum_is_noticed(plan, monkeypatch):
    monkeypatch.setattr(World, "join", lambda _: World(1, 2, torch.device("cpu")))
    monkeypatch.setattr(World, "sum_in_place", lambda _, own: own)
    with pytest.raises(RegraftError, match="sum over 2 processes came out wrong on process 1"):
        children.sum_over_processes(plan().train_job)


def test_a_machine_that_cannot_compile_is_told_why_and_checked_further(doctor, monkeypatch):
    def as_on_a_gpu(one, name, settings, planned=trial.Trial._planned):
        return planned(one, name, settings | {"train.compile": True})

    monkeypatch.setattr(trial.Trial, "_planned", as_on_a_gpu)
    monkeypatch.setattr(task, "compiled_fallback_reason", lambda test: "there is no compiler")
    report = doctor(status=1)
    (check,) = (check for check in report["checks"] if check["status"] == "failed")
    assert (check["name"], check["detail"].endswith("With it, there is no compiler.")) == ("compiling", True)
    assert statuses(report)["scoring"] == "ok"


def test_a_setting_that_cannot_work_fails_the_setup_and_not_nccl(doctor, monkeypatch):
    monkeypatch.setattr("regraft.system.hardware.find_spec", lambda package: None)
    (check,) = (one for one in doctor("--model.quantization=nf4", status=1)["checks"] if one["status"] == "failed")
    assert (check["name"], check["remedy"]) == ("setup", "Install it, or regraft with its 'qlora' extra.")


def test_a_step_or_a_server_that_hangs_is_given_up(monkeypatch):
    hang = partial(acting.run, "hang")
    assert "ended after 0.001 minutes" in run_check("merging", partial(trial._within, 0.001, hang)).detail
    monkeypatch.setattr(checks, "_PATIENCE_SECONDS", 0.01)
    answered = threading.Event()
    assert "no answer in 0.01 seconds" in run_check("mlflow", partial(checks.in_time, answered.wait)).detail
    answered.set()


def test_the_gpus_kernel_in_bf16_passes(doctor, flash_kernel):
    report = statuses(doctor("--train.precision=bf16", status=0))
    assert ([report[name] for name in OF_A_RUN], bool(flash_kernel)) == (["ok"] * 5, True)


def scaled_states(*arguments, sound=paths.hidden_states):
    return sound(*arguments) * 1.01


def larger_steps_on_the_fast_path(engine, lr, sound=Engine.step):
    return sound(engine, lr * (1.05 if engine._trainable.setup.fast_path else 1))


def spoilt_merge(model, tokenizer, job, sound=merging._save):
    model.model.norm.weight.data *= 1.01
    sound(model, tokenizer, job)


def shorter_answers_of_the_merged_model(path, references, allowance, stop_ids, sound=scoring.ReferenceReader):
    return sound(path, references, 1 if "merged" in path.model.name_or_path else allowance, stop_ids)


FAULTS = {
    "training": (paths, "hidden_states", scaled_states, "took the plain path, because on packed rows"),
    "fp32": (Engine, "step", larger_steps_on_the_fast_path, "differ from plain fp32's"),
    "resuming": (Engine, "restore_moments", lambda *_: None, "differs from the unbroken run's"),
    "merging": (merging, "_save", spoilt_merge, "does not behave like the adapter"),
    "scoring": (
        scoring,
        "ReferenceReader",
        shorter_answers_of_the_merged_model,
        "0% of the answers are right, in fp32 100%",
    ),
}


@pytest.mark.parametrize("broken", FAULTS)
def test_each_step_of_the_trial_notices_its_own_fault(doctor, monkeypatch, broken):
    monkeypatch.setattr(*FAULTS[broken][:3])
    checks, at = [one for one in doctor(status=1)["checks"] if one["name"] in OF_A_RUN], OF_A_RUN.index(broken)
    assert [check["status"] for check in checks] == ["ok"] * at + ["failed"] + ["skipped"] * (4 - at)
    assert (FAULTS[broken][3] in checks[at]["detail"], "doctor.log" in checks[at]["remedy"]) == (True, True)


@pytest.fixture
def without_the_trial(monkeypatch):
    monkeypatch.setattr("regraft.doctor.trial._try_a_run", lambda *_, **__: [])


def test_servers_and_storage_that_answer(doctor, without_the_trial, on_server, prefect_url, config_file, tmp_path):
    with temporary_settings({PREFECT_API_URL: prefect_url}):
        report = statuses(doctor(config_file, "--storage=mirror", status=0))
    assert [report[name] for name in ("mlflow", "prefect", "storage")] == ["ok"] * 3
    assert list((tmp_path / "mirror").iterdir()) == []


def test_each_failure_is_shown_with_its_remedy_and_no_password(without_the_trial, monkeypatch, capsys, config_file):
    nowhere = f"http://me:hunter2@127.0.0.1:{free_port()}"
    monkeypatch.setenv("MLFLOW_TRACKING_URI", nowhere)
    monkeypatch.setattr(checks, "_LEAST_FREE_GIB", shutil.disk_usage(".").total)
    with temporary_settings({PREFECT_API_URL: nowhere}):
        assert main(["doctor", f"--storage={config_file}/below-a-file"]) == 1
    lines = capsys.readouterr().out.splitlines()
    remedies = {line.split()[1]: lines[at + 1].strip() for at, line in enumerate(lines) if line.startswith("failed")}
    assert remedies == {
        "disk": "Free space, as with 'regraft gc --yes', or set REGRAFT_HOME to a larger disk.",
        "mlflow": "Check the server and MLFLOW_TRACKING_URI.",
        "prefect": "Start it, or unset PREFECT_API_URL.",
        "storage": "Name an existing bucket or a folder that you may write to.",
    }
    assert lines[-1] == "This machine is not fit to train."
    assert "hunter2" not in "".join(lines) + Path("home/doctor.log").read_text()


def test_storage_that_loses_a_file_and_a_server_whose_client_is_missing(monkeypatch):
    monkeypatch.setattr(Remote, "read", lambda remote: None)
    assert "did not give back a file" in run_check("storage", lambda: checks.check_storage("mirror")).detail
    monkeypatch.setenv("PREFECT_API_URL", "http://127.0.0.1:1")
    monkeypatch.setattr(checks, "find_spec", lambda package: None)
    assert run_check("prefect", checks.check_prefect).remedy == "Install regraft with pip."


def test_an_error_that_nobody_foresaw_is_one_failed_check():
    check = run_check("driver", lambda: {}["version"])
    assert (check.status, check.detail, "doctor.log" in check.remedy) == ("failed", "KeyError: 'version'.", True)
