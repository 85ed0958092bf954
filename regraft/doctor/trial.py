"""Runs the checks in their order. Most take a small random model through a run's steps, against plain fp32."""

import json
import logging
import os
import shutil
import tempfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import cached_property, partial
from logging.handlers import BufferingHandler
from pathlib import Path

import numpy as np
from safetensors.numpy import load_file

from regraft.config import Config, load_config
from regraft.doctor import checks
from regraft.doctor.checks import Check, NotApplicableError, run_check
from regraft.errors import InputError, RegraftError
from regraft.evaluation.results import EvalFolder
from regraft.evaluation.runner import ensure_evaluated
from regraft.lora.files import ADAPTER_WEIGHTS
from regraft.lora.jobs import ensure_initial_adapter
from regraft.lora.lookup import LoadOptions
from regraft.merge.jobs import MERGE_REPORT, MergeReport
from regraft.records import Record
from regraft.registry.lookup import of_folder
from regraft.runs.folder import checkpoint_path
from regraft.runs.result import DebugLog, listening
from regraft.runs.run import Run, ensure_merged
from regraft.runs.validation import validate
from regraft.system import hardware
from regraft.system.environment import overridden
from regraft.system.folders import home
from regraft.system.jobs import JobGroup, run_job, worker_on_standby
from regraft.training.checkpoints import STATE, TrainingState, ensure_final_adapter, read_history
from regraft.training.launch import ensure_trained, run_on_workers

_STEPS, _SAVED_STEP = 16, 8
# The relative error that rounding explains in a loss, and in the adapter's update.
_LOSS_TOLERANCE, _UPDATE_TOLERANCE = {"fp32": 1e-3, "bf16": 0.02}, {"fp32": 0.01, "bf16": 0.1}
_NCCL_ADVICE = (
    "In a container, give /dev/shm at least 1 GiB. Otherwise try NCCL_P2P_DISABLE=1, and NCCL_DEBUG=INFO to get "
    "NCCL's own account into doctor.log."
)
_KERNEL_ADVICE = (
    "Try the torch of constraints.txt, or another GPU. With train.fast_path: false and train.precision: fp32, a run "
    "uses only the most common kernels. doctor.log, in REGRAFT_HOME, has the details."
)
_STEP_MINUTES = 5


class RandomModelJob(Record):
    out: Path


class Trial:
    """Each method is a check, and builds on the ones before. REGRAFT_HOME must be a scratch folder."""

    def __init__(self, folder: Path, config: Config) -> None:
        self._folder, self._config = folder, config
        self._warnings = BufferingHandler(capacity=1000)
        self._warnings.setLevel(logging.WARNING)

    def set_up(self) -> str:
        return f"A random two-layer Qwen3 and {self._run.data.summary.counts.train_rows} rows are ready."

    def communicate(self) -> str:
        job = self._run.train_job
        if job.setup.ranks == 1:
            raise NotApplicableError("Training uses one process.")
        run_on_workers("A sum", "regraft.doctor.children:sum_over_processes", job, job.setup, lambda _: None)
        return f"{job.setup.ranks} processes summed a tensor through {'NCCL' if hardware.gpu_count() else 'gloo'}."

    def train(self) -> str:
        with listening(self._warnings):
            state = _train(self._run)
        if not state.fast_path:
            raise RegraftError(f"Training took the plain path, because {state.plain_because}.")
        if not state.takes_packs:
            raise RegraftError(f"Training padded its rows, because {state.padded_because}.")
        return f"{state.steps} steps in {self._precision}: {state.in_words()}."

    def compile(self) -> str:
        if self._run.setup.compile is not True:
            raise NotApplicableError("Blocks are compiled only on a GPU, and only if train.compile allows it.")
        if not TrainingState.load(self._run.folder.adapter / STATE).compiled:
            said = " ".join(record.getMessage() for record in self._warnings.buffer)
            raise RegraftError(f"{said} Install any missing C compiler or Python headers, or set train.compile: false.")
        return "The compiled blocks gave the plain path's loss and gradient."

    def compare_with_fp32(self) -> str:
        _train(self._reference)
        losses = ([step.loss for step in read_history(run.folder.history)] for run in (self._run, self._reference))
        loss_error = self._within(_LOSS_TOLERANCE, "The losses differ from plain fp32's", *losses)
        updates = map(_update_of, (self._run, self._reference))
        update_error = self._within(_UPDATE_TOLERANCE, "The adapter's update differs from plain fp32's", *updates)
        return f"The losses are within {loss_error:.2%} of the plain path's, and the update within {update_error:.2%}."

    def resume(self) -> str:
        run, unbroken = self._run, _update_of(self._run)
        for later in (run.folder.adapter, checkpoint_path(run.folder.checkpoints, _STEPS)):
            shutil.rmtree(later)
        if (step := _train(run).resumed_from_step) != _SAVED_STEP:
            raise RegraftError(f"Training resumed from step {step}, although step {_SAVED_STEP} had been saved.")
        error = self._within(_UPDATE_TOLERANCE, "The update differs from the unbroken run's", _update_of(run), unbroken)
        return f"From step {step}, the update is within {error:.2%} of the unbroken run's."

    def merge(self) -> str:
        ensure_merged(self._run)
        report = MergeReport.load(self._run.folder.merged / MERGE_REPORT)
        return f"The merge error in {report.dtype} is {report.drift:.2g}, and the tolerance {report.tolerance:.2g}."

    def score(self) -> str:
        models = {
            "candidate": of_folder(self._run.folder.merged, "the merged model", LoadOptions()),
            "reference": of_folder(self._reference.folder.adapter, "the fp32 adapter", LoadOptions()),
        }
        ensure_evaluated(models, self._run.eval_sets, self._run.folder.eval)
        metrics = EvalFolder(root=self._run.folder.eval).scores().metrics
        found, wanted = metrics["candidate"], metrics["reference"]
        self._within(_LOSS_TOLERANCE, "The held-out loss differs from fp32's", [found["loss"]], [wanted["loss"]])
        if found["exact_match"] != wanted["exact_match"]:
            raise RegraftError(
                f"{found['exact_match']:.0%} of the answers are right, in fp32 {wanted['exact_match']:.0%}."
            )
        return (
            f"The merged model's held-out loss is {found['loss']:.4f}, and fp32's {wanted['loss']:.4f}. "
            f"Both generate {found['exact_match']:.0%} of the answers right."
        )

    @cached_property
    def _run(self) -> Run:
        """With those of the user's settings that choose the kernels and the processes."""
        train = self._config.train
        own = {"train.precision": train.precision, "train.ranks": "auto" if train.hostfile else train.ranks}
        return self._planned("doctor", own | {"train.compile": hardware.gpu_count() > 0 and train.compile is not False})

    @cached_property
    def _reference(self) -> Run:
        return self._planned("reference", {"train.precision": "fp32", "train.fast_path": False, "train.ranks": 1})

    @property
    def _precision(self) -> str:
        return hardware.resolve_precision(self._run.plan.precision)

    def _planned(self, name: str, settings: dict[str, object]) -> Run:
        return validate(load_config(overrides={"name": name} | self._experiment | settings))

    @cached_property
    def _experiment(self) -> dict[str, object]:
        """The settings that both runs share, with the model and the rows that they name."""
        base = self._folder / "base"
        run_job("Creating a model", "regraft.doctor.children:save_random_model", RandomModelJob(out=base))
        return {
            "model.base": base,
            "model.quantization": self._config.model.quantization,
            "data.train": _write_rows(self._folder / "train.jsonl", range(48)),
            "data.eval": _write_rows(self._folder / "eval.jsonl", range(100, 124)),
            "gate.metric": "exact_match",
            "train.max_steps": _STEPS,
            "train.save_every": _SAVED_STEP,
            "train.batch_size": 8,
            "train.lr": 3e-3,
            "train.eps": 1e-4,  # With a small one, Adam magnifies the rounding of gradients near zero.
        }

    def _within(self, tolerances: dict[str, float], fault: str, found: object, wanted: object) -> float:
        error = float(np.linalg.norm(np.asarray(found) - np.asarray(wanted)) / np.linalg.norm(np.asarray(wanted)))
        if not error <= (tolerance := tolerances[self._precision]):  # written so that NaN fails
            raise RegraftError(f"{fault} by {error:.1%}, and rounding explains only {tolerance:.1%}.")
        return error


def _write_rows(path: Path, numbers: Iterable[int]) -> Path:
    """Of unequal lengths, with a shared prefix. One answer is learnt so firmly that no rounding changes it."""
    rows = ({"prompt": f"Is machine {n}{', too,' * (n % 4)} fit to train?", "completion": "Ready"} for n in numbers)
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def _train(run: Run) -> TrainingState:
    ensure_initial_adapter(run.adapter_job)
    ensure_trained(run.train_job)
    ensure_final_adapter(run.folder.checkpoints, run.plan.steps, run.folder.adapter)
    return TrainingState.load(run.folder.adapter / STATE)


def _update_of(run: Run) -> np.ndarray:
    start, end = (load_file(folder / ADAPTER_WEIGHTS) for folder in (run.folder.initial_adapter, run.folder.adapter))
    return np.concatenate([(end[name] - start[name]).ravel() for name in sorted(end)])


def examine(config: Config) -> list[Check]:
    debug_log, place = DebugLog(), None
    with suppress(InputError, OSError):  # The check of the disks reports it.
        (home() / "doctor.log").write_text("")
        debug_log.keep_in(place := home(), "doctor.log")
    with listening(debug_log):
        found = [
            run_check("torch", checks.check_torch),
            run_check("driver", checks.check_driver),
            devices := run_check("devices", checks.check_devices),
            run_check("disk", checks.check_disks),
            run_check("mlflow", partial(checks.in_time, checks.check_mlflow)),
            run_check("prefect", partial(checks.in_time, checks.check_prefect)),
            run_check("storage", partial(checks.in_time, partial(checks.check_storage, config.storage))),
        ]
        return [*found, *_try_a_run(config, place, after=devices)]


def _try_a_run(config: Config, place: Path | None, after: Check) -> Iterator[Check]:
    """On the disk that runs will use, and nothing of it stays. A step that fails leaves the later ones no input."""
    minutes = config.train.stall_minutes if "stall_minutes" in config.train.model_fields_set else _STEP_MINUTES
    with (
        tempfile.TemporaryDirectory(prefix="doctor-", dir=place, ignore_cleanup_errors=True) as scratch,
        overridden(os.environ, {"REGRAFT_HOME": scratch}),
        worker_on_standby(),
    ):
        failed = after if after.status == "failed" else None
        for name, step, advice in _steps(Trial(Path(scratch), config)):
            if failed:
                yield Check(name=name, status="skipped", detail=f"The check '{failed.name}' failed.")
                continue
            yield (check := run_check(name, partial(_within, minutes, step), advice))
            failed = check if check.status == "failed" and name != "compiling" else None  # Runs go on without it.


def _steps(trial: Trial) -> list[tuple[str, Callable[[], str], str]]:
    return [
        ("setup", trial.set_up, ""),
        ("nccl", trial.communicate, _NCCL_ADVICE),
        ("training", trial.train, _KERNEL_ADVICE),
        ("compiling", trial.compile, ""),
        ("fp32", trial.compare_with_fp32, _KERNEL_ADVICE),
        ("resuming", trial.resume, _KERNEL_ADVICE),
        ("merging", trial.merge, _KERNEL_ADVICE),
        ("scoring", trial.score, _KERNEL_ADVICE),
    ]


def _within(minutes: float, step: Callable[[], str]) -> str:
    """A broken GPU or link hangs more often than it raises."""
    job_group = JobGroup()
    try:
        with job_group.closing_after(60 * minutes):
            return step()
    except RegraftError:
        if not job_group.is_closed:
            raise
    raise RegraftError(
        f"It was ended after {minutes:g} minutes. If the machine is only slow, raise train.stall_minutes."
    )
