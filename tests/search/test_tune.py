"""`regraft tune`: what it prunes, how it climbs, and what it makes of trials that fail."""

import json
import os
import random
import sys
from pathlib import Path

import psutil
import pytest
from mlflow import MlflowClient

from regraft import InputError, RegraftError, load_config
from regraft.config.search_space import tune_space
from regraft.errors import OutOfMemoryError, TransientError
from regraft.runs.validation import validate
from regraft.search.memory_estimate import Estimate
from regraft.search.tune import tune, tune_of, with_settings
from regraft.search.tune_candidates import default_space, expand
from regraft.system import hardware
from regraft.system.jobs import run_job
from regraft.tracking.store import tracking_uri
from regraft.tracking.tracker import Tracker, latest_runs
from regraft.training import launch
from regraft.training.engine_setup import EngineSettings
from regraft.training.launch import MemorySurvey, Timing
from regraft.training.memory import ActivationMemory

from reference import assert_same_weights, weights_of
from tiny import parity_rows

pytestmark = pytest.mark.slow

GIB = 2**30
ZERO = "train.deepspeed.zero_optimization"
SIZES = {"train.micro_batch_tokens": [256, 512, 1024, 2048], "train.activation_checkpointing": [False, True]}


@pytest.fixture
def planned(plan, monkeypatch):
    monkeypatch.setattr("regraft.runs.validation.run_job", lambda *job: None)  # The trials check DeepSpeed's settings.
    return lambda space=None, **overrides: plan(**{"train.tune": True, "tune.space": space or {}} | overrides)


def survey_of(run, **changes):
    """Of a model with a billion weights, whose tokens take 2 MiB each."""
    fields = {
        "device_type": "cpu",
        "setup": run.setup,
        "in_use": 5 * GIB,
        "free": 60 * GIB,
        "weight_bytes": 4,
        "frozen": GIB,
        "trained": 10**7,
        "embedding_matrix": 10**8,
        "activation_memory": ActivationMemory(2**21, 10**6, 32),
        "chunk": 1024,
        "chunked_logits": True,
        "longest_row": 100,
        "heaviest_step": 1,
        "step_tokens": 4000,
        "step_labels": 400,
    }
    return MemorySurvey(**fields | changes)


@pytest.fixture
def machine(monkeypatch, inline_jobs):
    """Stands in for the clock: `speed(setup)` gives a trial's tokens a second, or raises."""

    def pretend(run, speed, **survey):
        tried = []

        def time_steps(job):
            tried.append(job.training.setup)
            return Timing(
                engine_settings=EngineSettings(compiled=True),
                tokens_per_second=speed(tried[-1]),
                peak_memory=GIB,
                loss=1,
            )

        monkeypatch.setattr("regraft.search.tune.survey", lambda job: survey_of(run, **survey))
        monkeypatch.setattr("regraft.search.tune.time_steps", time_steps)
        return tried

    return pretend


def by_name(result):
    return {trial["name"]: trial for trial in result.trials}


def test_invalid_alike_and_oversized_combinations_get_no_trial(planned):
    space = {
        "train.zero": [0, 3],
        "train.micro_batch_tokens": [512, 2048],
        "train.compile": [False, True],
        "train.activation_checkpointing": False,
        f"{ZERO}.offload_param": [None, {"device": "cpu"}],
        f"{ZERO}.stage3_prefetch_bucket_size": [None, 10**6],
    }
    run = planned(space)
    kept, pruned = expand(run, tune_space(run.config), survey_of(run, free=1.5 * GIB))
    assert len(kept) + len(pruned) == 32
    assert kept[0].name == "zero=0,tokens=512,compile=off"
    assert "It needs stage 3" in pruned["zero=0,tokens=512,compile=off,offload_param=cpu"]
    assert "cannot be compiled" in pruned["zero=3,tokens=512,compile=on"]
    assert pruned["zero=0,tokens=512,compile=off,stage3_prefetch_bucket=1e6"] == f"The same as {kept[0].name}."
    assert pruned["zero=0,tokens=2048,compile=off"].startswith("Too large")
    assert "zero=3,tokens=512,compile=off,stage3_prefetch_bucket=1e6" in [one.name for one in kept]


def test_micro_batches_that_all_hold_the_whole_step_are_one_trial(planned):
    run = planned({"train.micro_batch_tokens": [256, 512, 1024, 2048]})
    kept, pruned = expand(run, tune_space(run.config), survey_of(run, step_tokens=400))
    assert ([one.name for one in kept], list(pruned)) == (["tokens=512", "tokens=256"], ["tokens=1024", "tokens=2048"])


@pytest.mark.parametrize(("device", "trials"), [("cpu", 2), ("cuda", 3)])
def test_switches_are_searched_where_they_have_an_effect(planned, machine, device, trials):
    run = planned({"train.cuda_graphs": [True, False], "train.fast_path": [True, False]})
    machine(run, lambda setup: 1 + setup.fast_path + (not setup.cuda_graphs), device_type=device)
    assert len(expand(run, tune_space(run.config), survey_of(run, device_type=device))[0]) == trials
    assert tune(run).best["settings"] == {"train.cuda_graphs": device == "cpu", "train.fast_path": True}
    assert tune_of(planned(SIZES, train__cuda_graphs=False)).key != tune_of(planned(SIZES)).key


def test_the_estimate_charges_an_optimizer_only_to_trained_weights_and_knows_what_is_sharded(planned):
    run = planned(train__ranks=2, train__zero=0, train__micro_batch_tokens=512)

    def memory(setup=run.setup, **survey):
        return Estimate(survey_of(run, device_type="cuda", **survey), setup).memory

    assert memory(frozen=2 * GIB, in_use=9 * GIB) - memory() == 4 * GIB
    assert memory(trained=10**7 + GIB) - memory() >= (4 + 8) * GIB
    assert memory() - 2 * GIB < memory(run.setup.sharded(offload=False)) < memory() - GIB
    assert memory(run.setup.sharded(offload=True)) < memory() - 3 * GIB


def test_the_default_space_is_what_the_config_leaves_open_and_the_hardware_can_use(planned):
    def axes(survey, **overrides):
        run = planned(**overrides)
        space = default_space(run, survey_of(run, **survey))
        return {key.rpartition(".")[2]: values for key, values in space.axes.items()}

    assert axes({}) == {"micro_batch_tokens": [256, 512, 1024, 2048, 4096], "activation_checkpointing": [False, True]}
    assert list(axes({"device_type": "cuda"}, train__ranks=2, train__activation_checkpointing=False)) == [
        *("zero", "micro_batch_tokens", "compile", "offload_optimizer", "offload_param"),
        *("reduce_bucket_size", "stage3_prefetch_bucket_size"),
    ]
    with pytest.raises(InputError, match="leaves nothing to tune"):
        axes({}, train__micro_batch_tokens=64, train__activation_checkpointing=True)


@pytest.mark.parametrize("seed", range(4))
def test_the_climb_finds_the_best_of_a_large_space_in_few_trials_although_the_estimate_is_wrong(planned, machine, seed):
    run, draw = planned(SIZES | {"train.zero": [0, 1, 2, 3], "train.compile": [False, True]}), random.Random(seed)
    by_stage, by_compile = [draw.uniform(0.6, 1) for _ in range(4)], [1, draw.uniform(0.7, 1.4)]
    sweet_spot, most_tokens = draw.choice([512, 2048]), draw.choice([256, 1024])

    def speed(setup):
        tokens, checkpointing = setup.micro_batch_tokens, setup.activation_checkpointing
        if tokens > most_tokens and not checkpointing:
            raise OutOfMemoryError("It ran out of memory. Buy more.")
        fill = 0.8 ** abs(tokens.bit_length() - sweet_spot.bit_length())
        return 1000 * fill * by_stage[setup.zero] * by_compile[setup.compile] * (0.75 if checkpointing else 1)

    tried = machine(run, speed)
    found, trials = tune(run).best, len(tried)
    every = tune(planned(run.config.tune.space, tune__exhaustive=True))
    assert len(every.trials) == 56
    assert found["tokens_per_second"] >= 0.95 * every.best["tokens_per_second"]
    assert trials <= 56 / 3


def test_close_leaders_are_measured_again_and_a_lucky_one_loses(planned, machine):
    run = planned({"train.micro_batch_tokens": [512, 1024, 2048]})
    speeds = {1024: iter([103, 90]), 2048: iter([100, 100]), 512: iter([70])}
    machine(run, lambda setup: next(speeds[setup.micro_batch_tokens]))
    result = tune(run)
    assert result.best["name"] == "tokens=2048"
    assert [trial["measurements"] for trial in result.trials] == [[103, 90], [100, 100], [70]]


def test_what_breaks_one_trial_is_not_tried_over_and_over(planned, machine):
    def speed(setup):
        if setup.compile:
            raise RegraftError("The trial failed with a compiler's fault. See the log.")
        return setup.micro_batch_tokens / (1 + setup.activation_checkpointing)

    run = planned(SIZES | {"train.compile": [False, True]})
    tried = machine(run, speed, device_type="cuda")
    result = tune(run)
    assert [setup.compile for setup in tried].count(True) == 1
    assert result.trials[0]["cause"] == "The trial failed with a compiler's fault."
    assert result.best["name"] == "tokens=2048,checkpointing=off,compile=off"


def test_a_search_resumes_on_another_disk_and_is_then_reused_until_its_conditions_change(
    planned, machine, on_server, monkeypatch, tmp_path
):
    def speed(setup):
        if len(tried) == 3:
            raise KeyboardInterrupt
        return setup.micro_batch_tokens / (1 + setup.activation_checkpointing)

    tried = machine(planned(SIZES), speed)
    with pytest.raises(KeyboardInterrupt):
        tune(planned(SIZES))
    monkeypatch.setenv("REGRAFT_HOME", str(tmp_path / "another"))
    result = tune(planned(SIZES))
    assert (len(tried), len(result.trials), result.reused) == (4, 3, False)

    another_night = planned(SIZES, rows=parity_rows(40), train__lr=0.5, seed=3)
    assert (tune(another_night).reused, tune(another_night).best, len(tried)) == (True, result.best, 4)
    longer = [row | {"prompt": row["prompt"] * 4} for row in parity_rows(22)]
    others = [planned(SIZES, rows=longer), planned(SIZES, lora__rank=8), planned(SIZES, train__batch_size=6)]
    searches = {tune_of(run).name for run in (another_night, *others)}
    monkeypatch.setattr("regraft.search.tune.process_limits", lambda: {"VmData": 4 * GIB})
    assert len(searches | {tune_of(another_night).name}) == 5

    client = MlflowClient(tracking_uri())
    experiment = client.get_experiment_by_name(on_server).experiment_id
    nested = client.search_runs([experiment], f"tags.mlflow.parentRunId = '{result.mlflow_run_id}'")
    assert {run.info.run_name: run.data.metrics["tokens_per_second"] for run in nested} == {
        trial["name"]: trial["tokens_per_second"] for trial in result.trials
    }
    assert latest_runs(on_server, 10) == []


def test_again_measures_afresh_and_trials_wait_while_mlflow_is_away(planned, machine, monkeypatch):
    run, log_params = planned({"train.zero": [0, 1]}), Tracker.log_params
    tried = machine(run, lambda setup: 100 * len(tried))

    def away_at_first(tracker, params):
        if len(tried) == 1:
            raise TransientError("MLflow is away.")
        log_params(tracker, params)

    monkeypatch.setattr(Tracker, "log_params", away_at_first)
    assert tune(run).best["tokens_per_second"] == 200
    assert len(MlflowClient(tracking_uri()).search_runs(["1"], "tags.status = 'ok'")) == 2
    assert (tune(run).best["tokens_per_second"], tune(run, again=True).best["tokens_per_second"]) == (200, 400)


def test_the_budget_ends_the_search_and_a_larger_one_goes_on(planned, machine, monkeypatch, caplog):
    space = {"train.zero": [0, 1, 2, 3]}
    tried = machine(planned(space), lambda setup: 100 * 2**setup.zero)
    monkeypatch.setattr("regraft.search.tune.monotonic", lambda: 60 * len(tried))
    assert tune(planned(space, tune__budget_minutes=2.4)).best["name"] == "zero=1"
    assert "tune.budget_minutes is spent" in caplog.text
    assert (tune(planned(space)).best["name"], len(tried)) == ("zero=3", 4)


def test_when_every_trial_fails_the_causes_are_named_and_the_next_attempt_starts_afresh(planned, machine):
    def speed(setup):
        raise OutOfMemoryError(f"Stage {setup.zero} ran out of memory. Buy more.")

    run = planned({"train.zero": [0, 1]})
    machine(run, speed)
    with pytest.raises(RegraftError, match=r"Every trial failed \(2 in all\).\n  zero=0: Stage 0 ran out of memory.\n"):
        tune(run)
    machine(run, speed, free=0, in_use=1)
    with pytest.raises(InputError, match=r"no combination to try.*Too large"):
        tune(run)
    machine(run, lambda setup: 1 + setup.zero)
    assert tune(run).best["name"] == "zero=1"


FAULTS = """
import os, resource, signal, sys, time
from pathlib import Path
from regraft.training.launch import Timing, TimingJob
from regraft.training.engine_setup import EngineSettings

def trial(job: TimingJob):
    print("UserWarning: an error may occur, such as running out of memory", file=sys.stderr, flush=True)
    tokens = job.training.setup.micro_batch_tokens
    if tokens == 1:
        os.kill(os.getpid(), signal.SIGKILL)
    if tokens == 2:
        resource.setrlimit(resource.RLIMIT_AS, (2**33, 2**33))
        bytearray(2**34)
    if tokens == 3:
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        os.kill(os.getpid(), signal.SIGSEGV)
    if tokens == 4:
        raise KeyError("the real cause")
    if tokens == 5:
        sys.exit(os.write(2, b"memory allocation of 512 bytes failed") and os._exit(134))
    if tokens == 6:
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        Path("hanging").write_text(str(os.getpid()))
        time.sleep(3600)
    yield Timing(engine_settings=EngineSettings(), tokens_per_second=1, peak_memory=1, loss=1)
"""


def test_a_kill_a_crash_and_a_hang_are_results_with_their_real_causes(planned, machine, monkeypatch, tmp_path):
    run = planned({"train.micro_batch_tokens": [1, 2, 3, 4, 5, 6, 7]}, tune__exhaustive=True)
    machine(run, None)
    Path("faults.py").write_text(FAULTS)
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join([str(tmp_path), *sys.path]))

    def time_steps(job):
        monkeypatch.setattr(launch, "run_job", lambda title, _, *rest: run_job(title, "faults:trial", *rest))
        return launch.time_steps(job)

    def time_is_up(timer):
        """When the trial hangs, and not by the clock, which a slow machine would lose to."""
        while not timer.finished.wait(0.1):
            if Path("hanging").exists() and Path("hanging").read_text():
                Path("hanging").rename("hung")
                timer.function()

    monkeypatch.setattr("regraft.search.tune.time_steps", time_steps)
    monkeypatch.setattr("threading.Timer.run", time_is_up)
    result = tune(run)
    assert {
        trial["settings"]["train.micro_batch_tokens"]: (trial["status"], trial["cause"]) for trial in result.trials
    } == {
        1: ("out_of_memory", "The trial was ended by SIGKILL. That usually means the machine ran out of memory."),
        2: ("out_of_memory", "The trial ran out of memory (MemoryError: MemoryError)."),
        3: ("crashed", "The trial was ended by SIGSEGV."),
        4: ("crashed", "The trial failed with KeyError: 'the real cause'."),
        5: ("out_of_memory", "The trial ran out of memory (memory allocation of 512 bytes failed)."),
        6: ("timed_out", "It had not finished after 600 s, and was ended."),
        7: ("ok", None),
    }
    assert not psutil.pid_exists(int(Path("hung").read_text()))


def test_real_trials_agree_on_the_loss_and_the_winners_files_train_the_same_weights(
    regraft, retrain, config_file, plan, train, monkeypatch, tmp_path
):
    monkeypatch.setattr("regraft.runs.validation.run_job", lambda *job: None)
    zero = {"stage": [1, 3], "reduce_bucket_size": [None], "overlap_comm": False}
    Path("ds.json").write_text(json.dumps({"zero_optimization": zero, "gradient_clipping": "auto"}))
    space = "{train.micro_batch_tokens: [32, 4096], train.activation_checkpointing: true}"
    flags = {"train.deepspeed": "ds.json", "tune.space": space, "tune.steps": "2", "tune.exhaustive": "true"}
    found = regraft("tune", config_file, *(f"--{key}={value}" for key, value in flags.items()))
    assert sorted(trial["name"] for trial in found["trials"]) == [
        *("zero=1,tokens=32", "zero=1,tokens=4096", "zero=3,tokens=32", "zero=3,tokens=4096")
    ]
    assert found["best"] == max(found["trials"], key=lambda trial: trial["tokens_per_second"])
    for trial in found["trials"]:
        assert (trial["status"], trial["loss"]) == ("ok", pytest.approx(found["best"]["loss"], rel=1e-4))
        assert trial["peak_memory"] > 2**27
    assert not any((tmp_path / "home").glob("runs/*"))

    stage, tokens = (found["best"]["settings"][key] for key in (f"{ZERO}.stage", "train.micro_batch_tokens"))
    assert json.loads(Path(found["deepspeed_file"]).read_text()) == {
        "zero_optimization": {"stage": stage, "overlap_comm": False},
        "gradient_clipping": "auto",
    }
    Path("lists.yaml").write_text("train: {deepspeed: ds.json, tune: true}")
    layered = validate(load_config([config_file, "lists.yaml", found["config_file"]]))
    assert layered.setup == with_settings(plan(**flags, train__tune=True), found["best"]["settings"]).setup

    result = retrain(flags | {"train.tune": True})
    assert "tune_engine" in result["cached"]
    assert [result["train"][key] for key in ("zero", "micro_batch_tokens", "activation_checkpointing")] == [
        *(stage, tokens, True)
    ]
    monkeypatch.setenv("REGRAFT_HOME", str(tmp_path / "untuned"))
    untuned = train(plan())
    assert untuned.name == Path(result["run_dir"]).name
    assert_same_weights(weights_of(untuned.folder.adapter), weights_of(Path(result["adapter_dir"])))


def test_an_embedder_is_tuned_on_two_real_ranks(plan_embedder):
    space = {"train.micro_batch_tokens": ["auto", 32]}
    result = tune(plan_embedder(train__ranks=2, train__tune=True, tune__space=space, tune__steps=1))
    first, second = result.trials
    assert (first["status"], second["status"], first["loss"]) == ("ok", "ok", pytest.approx(second["loss"], rel=1e-4))


def test_the_tightest_control_group_above_the_process_limits_its_memory(monkeypatch, tmp_path):
    for group, limit in {"slurm": 3 * GIB, "slurm/job": GIB, "slurm/job/step": "max", "other": 1}.items():
        (tmp_path / group).mkdir()
        (tmp_path / group / "memory.max").write_text(f"{limit}\n")
    (tmp_path / "cgroup").write_text("0::/slurm/job/step\n")
    monkeypatch.setattr(hardware, "_GROUPS", tmp_path)
    monkeypatch.setattr(hardware, "_OWN", tmp_path)
    assert hardware.main_memory() == GIB
