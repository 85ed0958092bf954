"""`regraft sweep`: trains trials, side by side where GPUs allow, scores them, and writes the winner's files."""

import logging
import math
import os
import shutil
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from contextvars import copy_context
from functools import partial
from pathlib import Path
from typing import Any

from regraft.config.schema.evaluation import metric_name
from regraft.config.search_space import Range, Space
from regraft.errors import InputError, RegraftError, StoppedError, was_killed
from regraft.evaluation.metrics import find_metric
from regraft.evaluation.results import EvalFolder
from regraft.evaluation.runner import ensure_evaluated
from regraft.lora.lookup import LoadOptions
from regraft.models.base import BYTES, count_weights, fetch_weights
from regraft.records import StoredRecord, write_atomically
from regraft.registry.lookup import of_adapter
from regraft.report.charts import Point, scatter_chart
from regraft.report.page import load_template
from regraft.runs.folder import checkpoint_path
from regraft.runs.result import Result
from regraft.runs.run import Run, ready_for_training
from regraft.search.sweep_plan import Sampler, Sweep
from regraft.search.trials import (
    Trial,
    TrialLog,
    all_failed,
    as_sections,
    best_of,
    failure_of,
    label_of,
    recorded,
    write_layer,
)
from regraft.system import hardware
from regraft.system.jobs import (
    GRACE_SECONDS,
    VISIBLE_GPUS,
    JobGroup,
    current_job_group,
    share_of_cores,
    without_standby,
    worker_on_standby,
)
from regraft.system.launchers import current_allocation
from regraft.system.progress import labelled
from regraft.tracking.requests import remember_parents
from regraft.training.launch import ensure_trained
from regraft.training.memory import MOST_MEMORY_FOR_THE_BASE

log = logging.getLogger(__name__)

CHECKS = (1 / 4, 1 / 2)
"""The shares of its own steps after which a trial may be stopped."""
_WIDE_SPREAD = 20


def find_best(sweep: Sweep, trial_log: TrialLog) -> Trial:
    """Goes on from the trials in the trial log; one that was interrupted, from its checkpoint."""
    searcher = _Searcher(sweep, trial_log)
    if searcher.has_work():
        fetch_weights(sweep.reference.base)
        in_lanes(searcher.work, lanes_for(sweep.reference))
    if not trial_log.trials:
        raise InputError(
            f"sweep.space has no valid combination: {sweep.space.conflict_in(sweep.space.first, sweep.config)}"
        )
    if (best := best_of(trial_log.trials, merit_by(sweep.metric))) is None:
        failure = all_failed(trial_log.trials, "Correct sweep.space or mend the cause, and run it again.")
        trial_log.start_afresh()  # Otherwise the next attempt would find them finished, whatever has been mended.
        raise failure
    return best


def merit_by(metric: str) -> Callable[[Trial], float]:
    sign = 1 if find_metric(metric).higher_is_better else -1
    return lambda trial: sign * trial.measured[-1]


class _Searcher:
    def __init__(self, sweep: Sweep, trial_log: TrialLog) -> None:
        self._sweep, self._trial_log, self._lock = sweep, trial_log, threading.Lock()
        self._sampler = Sampler(sweep.config, sweep.space, find_metric(sweep.metric).higher_is_better)
        self._interrupted = [trial for trial in trial_log.trials if trial.status == "running"]

    def has_work(self) -> bool:
        return bool(self._interrupted or self._sampler.propose(self._trial_log.trials))

    def work(self) -> None:
        while trial := self._take():
            with labelled(trial.name):
                self._carry_out(trial)
            shutil.rmtree(self._trial_log.search.workplace(trial.name), ignore_errors=True)

    def _take(self) -> Trial | None:
        with self._lock:
            _require_open()
            if self._interrupted:
                return self._interrupted.pop(0)
            if trial := self._sampler.propose(self._trial_log.trials):
                shutil.rmtree(self._trial_log.search.workplace(trial.name), ignore_errors=True)
                self._trial_log.record(trial)
            return trial

    def _carry_out(self, trial: Trial) -> None:
        log.info("%s: begins.", trial.name)
        may_retry = True
        while trial.status == "running":
            started = time.monotonic()
            try:
                trial = self._to_the_next_check(trial)
            except RegraftError as error:
                _require_open()
                if was_killed(error) and may_retry:
                    may_retry = False  # The kernel may have killed it for memory that another lane took.
                    continue
                trial = trial.ended(*failure_of(error))
            trial = trial.model_copy(update={"seconds": trial.seconds + time.monotonic() - started})
            self._trial_log.record(trial)
        log.info("%s: %s", trial.name, trial.cause or f"{metric_name(self._sweep.metric)} {trial.measured[-1]:.4f}.")

    def _to_the_next_check(self, trial: Trial) -> Trial:
        run = self._sweep.run_with(trial.choices).model_copy(
            update={"place": self._trial_log.search.workplace(trial.name)}
        )
        step = _stops_of(run)[len(trial.measured)]
        ready_for_training(run)
        ensure_trained(run.train_job.model_copy(update={"pause_at": step}))
        score, rows = self._score(run, step, trial.name)
        trial = trial.having(score, steps=step, rows=rows)
        if step == run.plan.steps:
            return trial.ended("ok")
        if self._sampler.is_weak(trial, self._trial_log.trials):
            return trial.ended("stopped", f"After {step:,} of {run.plan.steps:,} steps it was worse than the median.")
        return trial

    def _score(self, run: Run, step: int, title: str) -> tuple[float, int]:
        """With the number of rows that it is of."""
        loading = LoadOptions(trust_remote_code=run.base.trust_remote_code)
        adapter = of_adapter(checkpoint_path(run.folder.checkpoints, step), run.base, title, loading)
        ensure_evaluated({"candidate": adapter}, [self._sweep.eval_set], run.folder.eval)
        # An adapter that the trials continue may have been trained on rows that are now for validation.
        rows = [row for row in EvalFolder(root=run.folder.eval).outcomes("candidate") if not row.in_training]
        if not rows:
            raise InputError("No validation row is left that the model has not been trained on. Add new rows.")
        if not math.isfinite(score := find_metric(self._sweep.metric).value(rows)):
            raise RegraftError(f"Its score is not finite ({score}). Lower train.lr.")
        return score, len(rows)


def _stops_of(run: Run) -> list[int]:
    steps = run.plan.steps
    checks = [int(share * steps) for share in CHECKS]
    return [*checks, steps] if run.config.sweep.stop_early and checks[0] else [steps]


def _require_open() -> None:
    """What a trial's processes say as their lane is closed is no result."""
    if (job_group := current_job_group()) and job_group.is_closed:
        raise StoppedError("The sweep was interrupted. Run it again to resume.")


def lanes_for(run: Run) -> list[dict[str, str]]:
    """The environment of each."""
    wanted, gpus = run.config.sweep.parallel, hardware.gpu_count()
    is_placed = bool(run.setup.hosts or current_allocation())
    if is_placed and wanted not in ("auto", 1):
        raise InputError(
            "sweep.parallel: with a hostfile, torchrun or srun, each trial takes all processes. Remove it."
        )
    needed = 1 if run.config.train.ranks == "auto" else run.config.train.ranks
    lanes = wanted if wanted != "auto" else 1 if is_placed or _is_sharded(run) else max(1, gpus // needed)
    if gpus and lanes > 1 and lanes * needed > gpus:
        raise InputError(
            f"sweep.parallel is {lanes}, which needs {lanes * needed} GPUs, but {gpus} are visible. Lower it."
        )
    if lanes == 1:
        return [{}]
    visible = (os.environ.get(VISIBLE_GPUS) or ",".join(map(str, range(gpus)))).split(",")
    each = gpus // lanes
    own = [{VISIBLE_GPUS: ",".join(visible[lane * each :][:each])} if gpus else {} for lane in range(lanes)]
    return [share_of_cores(lanes) | devices for devices in own]


def _is_sharded(run: Run) -> bool:
    """Whether a trial should have all the GPUs."""
    if run.setup.zero == 3 or not hardware.gpu_count():
        return True
    precision = hardware.resolve_precision(run.plan.precision)
    base = count_weights(run.base.folder) * BYTES[precision]
    return run.setup.may_shard and base > hardware.gpu_memory() * MOST_MEMORY_FOR_THE_BASE


def in_lanes(work: Callable[[], None], environments: list[dict[str, str]]) -> None:
    """Calls `work` once in each. If one call fails or this thread is interrupted, all are ended."""
    if len(environments) == 1:
        with worker_on_standby():
            return work()
    job_groups = list(map(JobGroup, environments))
    with ThreadPoolExecutor(len(job_groups)) as threads:
        lanes = [threads.submit(copy_context().run, _in_group, work, job_group) for job_group in job_groups]
        try:
            for lane in wait(lanes, return_when=FIRST_EXCEPTION).done:
                lane.result()
        finally:
            _end(job_groups, lambda: wait(lanes, GRACE_SECONDS))
    return None


def _in_group(work: Callable[[], None], job_group: JobGroup) -> None:
    with job_group.entered(), without_standby(), worker_on_standby():
        work()


def _end(job_groups: list[JobGroup], give_time: Callable[[], object]) -> None:
    try:
        for job_group in job_groups:
            job_group.close(gently=True)
        give_time()
    finally:
        for job_group in job_groups:
            job_group.close()


class SweepResult(StoredRecord):
    sweep_dir: Path
    config_file: Path
    report: Path
    mlflow_run_id: str
    metric: str
    validation_rows: int
    best: dict[str, Any]
    trials: list[dict[str, Any]]
    run: dict[str, Any] | None = None
    """The result of the winner's own run, once it has one."""

    def store(self) -> None:
        self.save(self.sweep_dir / "result.json")


def select(sweep: Sweep, again: bool = False) -> SweepResult:
    search, metric = sweep.search, metric_name(sweep.metric)
    with recorded(search, partial(_metrics, sweep), again) as (trial_log, recorder):
        remember_parents(recorder.tracker, sweep.request, sweep.reference.parents.resolved)
        best = find_best(sweep, trial_log)
        result = SweepResult(
            sweep_dir=search.folder,
            config_file=search.best,
            report=search.folder / "report.html",
            mlflow_run_id=recorder.tracker.run_id,
            metric=metric,
            validation_rows=round(best.figures["rows"]),
            best=_shown(best),
            trials=list(map(_shown, trial_log.trials)),
        )
        write_layer(search.best, as_sections(best.choices), f"The best of regraft sweep by {metric}: {best.name}")
        write_atomically(result.report, render_sweep_report(sweep, trial_log.trials, best, result.validation_rows))
        result.store()
        recorder.name_best(best, [result.config_file, result.report])
    log.info("The best settings are %s, with a validation %s of %.4f.", best.name, metric, best.measured[-1])
    return result


def conclude(sweep: Sweep, selection: SweepResult, winner: Result) -> SweepResult:
    """Only now has the sweep come to its end. Until then `again` resumes it."""
    with recorded(sweep.search, partial(_metrics, sweep)) as (trial_log, recorder):
        recorder.tracker.set_tags({"winner_run_id": winner.mlflow_run_id})
        result = selection.model_copy(update={"run": winner.model_dump(mode="json")})
        result.store()
        trial_log.amend(concluded_under=str(sweep.config.sweep.trials))
    return result


def _metrics(sweep: Sweep, trial: Trial) -> dict[str, float]:
    return {f"validation/{metric_name(sweep.metric)}": trial.measured[-1]} if trial.measured else {}


def _shown(trial: Trial) -> dict[str, Any]:
    return {
        **trial.model_dump(include={"name", "status", "cause", "seconds"}),
        "score": trial.measured[-1] if trial.status == "ok" else None,
        "scores": trial.measured,
        "steps": round(trial.figures.get("steps", 0)),
        "settings": trial.choices,
    }


def render_sweep_report(sweep: Sweep, trials: Sequence[Trial], best: Trial, validation_rows: int) -> str:
    scored, merit = [trial for trial in trials if trial.measured], merit_by(sweep.metric)
    scores, is_rising = [trial.measured[-1] for trial in scored], find_metric(sweep.metric).higher_is_better
    # One trial that diverged would otherwise press all the others onto a line.
    is_log = not is_rising and max(scores) > _WIDE_SPREAD * min(scores) > 0
    return load_template("sweep.jinja").render(
        name=sweep.search.name,
        metric=metric_name(sweep.metric),
        better="higher" if is_rising else "lower",
        validation_rows=validation_rows,
        best=best,
        ranked=sorted(trials, key=lambda trial: (trial.status != "ok", -merit(trial) if trial.measured else math.inf)),
        plots=[_plot(key, sweep.space, scored, best, is_log) for key in sweep.space.axes],
    )


def _plot(key: str, space: Space, scored: Sequence[Trial], best: Trial, is_log: bool) -> str:
    axis = space.axes[key]
    listed = [] if isinstance(axis, Range) else axis
    listed = sorted(listed) if all(isinstance(value, int | float) for value in listed) else listed
    points = [
        Point(
            listed.index(trial.choices[key]) if listed else trial.choices[key],
            trial.measured[-1],
            trial.name,
            "best" if trial is best else "finished" if trial.status == "ok" else "unfinished",
        )
        for trial in scored
    ]
    ticks = [label_of(key, value, space) for value in listed]
    return scatter_chart(points, key, ticks, log_x=isinstance(axis, Range) and axis.log, log_y=is_log)
