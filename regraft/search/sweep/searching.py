"""Trains a sweep's trials, scores them on the validation rows, and stops the weak ones."""

import logging
import math
import shutil
import threading
import time
from collections.abc import Callable

from regraft.config.judging import metric_name
from regraft.errors import InputError, RegraftError, StoppedError, was_killed
from regraft.evaluation.metrics import find_metric
from regraft.evaluation.scores import EvalFolder, ensure_evaluated
from regraft.models.base import fetch_weights
from regraft.processes.enclosure import current_enclosure
from regraft.progress import labelled
from regraft.promotion.locating import Loading, of_adapter
from regraft.runs.folder import checkpoint_path
from regraft.runs.run import Run
from regraft.runs.steps import ready_for_training
from regraft.search.ledger import Ledger
from regraft.search.sweep.lanes import in_lanes, lanes_for
from regraft.search.sweep.planning import Sweep
from regraft.search.sweep.sampling import Sampler
from regraft.search.trials import Trial, all_failed, best_of, failure_of
from regraft.training.launch import ensure_trained

log = logging.getLogger(__name__)

CHECKS = (1 / 4, 1 / 2)
"""The shares of its own steps after which a trial may be stopped."""


def find_best(sweep: Sweep, ledger: Ledger) -> Trial:
    """Goes on from the trials in the ledger; one that was interrupted, from its checkpoint."""
    searcher = _Searcher(sweep, ledger)
    if searcher.has_work():
        fetch_weights(sweep.reference.base)
        in_lanes(searcher.work, lanes_for(sweep.reference))
    if not ledger.trials:
        raise InputError(
            f"sweep.space has no valid combination: {sweep.space.conflict_in(sweep.space.first, sweep.config)}"
        )
    if (best := best_of(ledger.trials, merit_by(sweep.metric))) is None:
        failure = all_failed(ledger.trials, "Correct sweep.space or mend the cause, and run it again.")
        ledger.start_afresh()  # Otherwise the next attempt would find them finished, whatever has been mended.
        raise failure
    return best


def merit_by(metric: str) -> Callable[[Trial], float]:
    sign = 1 if find_metric(metric).higher_is_better else -1
    return lambda trial: sign * trial.measured[-1]


class _Searcher:
    def __init__(self, sweep: Sweep, ledger: Ledger) -> None:
        self._sweep, self._ledger, self._lock = sweep, ledger, threading.Lock()
        self._sampler = Sampler(sweep.config, sweep.space, find_metric(sweep.metric).higher_is_better)
        self._interrupted = [trial for trial in ledger.trials if trial.status == "running"]

    def has_work(self) -> bool:
        return bool(self._interrupted or self._sampler.propose(self._ledger.trials))

    def work(self) -> None:
        while trial := self._take():
            with labelled(trial.name):
                self._carry_out(trial)
            shutil.rmtree(self._ledger.search.workplace(trial.name), ignore_errors=True)

    def _take(self) -> Trial | None:
        with self._lock:
            _require_open()
            if self._interrupted:
                return self._interrupted.pop(0)
            if trial := self._sampler.propose(self._ledger.trials):
                shutil.rmtree(self._ledger.search.workplace(trial.name), ignore_errors=True)
                self._ledger.record(trial)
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
                    may_retry = False  # The kernel may have taken it for another lane's appetite.
                    continue
                trial = trial.ended(*failure_of(error))
            trial = trial.model_copy(update={"seconds": trial.seconds + time.monotonic() - started})
            self._ledger.record(trial)
        log.info("%s: %s", trial.name, trial.cause or f"{metric_name(self._sweep.metric)} {trial.measured[-1]:.4f}.")

    def _to_the_next_check(self, trial: Trial) -> Trial:
        run = self._sweep.run_with(trial.choices).model_copy(
            update={"place": self._ledger.search.workplace(trial.name)}
        )
        step = _stops_of(run)[len(trial.measured)]
        ready_for_training(run)
        ensure_trained(run.train_job.model_copy(update={"pause_at": step}))
        score, rows = self._score(run, step, trial.name)
        trial = trial.having(score, steps=step, rows=rows)
        if step == run.plan.steps:
            return trial.ended("ok")
        if self._sampler.is_weak(trial, self._ledger.trials):
            return trial.ended("stopped", f"After {step:,} of {run.plan.steps:,} steps it was worse than the median.")
        return trial

    def _score(self, run: Run, step: int, title: str) -> tuple[float, int]:
        """With the number of rows that it is of."""
        loading = Loading(trust_remote_code=run.base.trust_remote_code)
        adapter = of_adapter(checkpoint_path(run.folder.checkpoints, step), run.base, title, loading)
        ensure_evaluated({"candidate": adapter}, [self._sweep.exam], run.folder.eval)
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
    if (enclosure := current_enclosure()) and enclosure.is_closed:
        raise StoppedError("The sweep was interrupted. Run it again to resume.")
