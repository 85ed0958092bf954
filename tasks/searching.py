"""The tasks of the two searches. Each goes on from the trials that it finds."""

from regraft.config import Config
from regraft.runs.result import Result
from regraft.runs.run import Run
from regraft.runs.validation import take_over
from regraft.search.engine import tuning
from regraft.search.engine.tuning import TuneResult
from regraft.search.sweep import sweeping
from regraft.search.sweep.planning import Sweep, plan_sweep
from regraft.search.sweep.sweeping import SweepResult
from regraft.tasks.base import note_reuse, regraft_task


@regraft_task
def tune_engine(run: Run, again: bool = False) -> TuneResult:
    result = tuning.tune(run, again)
    note_reuse(result.reused)
    return result


@regraft_task
def prepare_validation(config: Config) -> Sweep:
    return take_over(Sweep) or plan_sweep(config)


@regraft_task
def run_trials(sweep: Sweep, again: bool) -> SweepResult:
    return sweeping.select(sweep, again)


@regraft_task
def record_sweep(sweep: Sweep, selection: SweepResult, winner: Result) -> SweepResult:
    return sweeping.conclude(sweep, selection, winner)
