"""The tasks that search for settings, make the model, and decide whether it goes into service."""

import logging
from collections.abc import Callable

from regraft.config import Config
from regraft.evaluation.runner import ensure_evaluated
from regraft.gate.policy import Decision
from regraft.lora.files import describe_loss, read_start
from regraft.lora.jobs import PARAMETER_COUNTS, ParameterCounts, ensure_initial_adapter
from regraft.registry.promotion import Comparison, plan_comparison, promote_if_better, require_comparable
from regraft.runs.mirror import Mirror
from regraft.runs.past_outcomes import PastOutcomes
from regraft.runs.result import Result
from regraft.runs.run import Run, ensure_adapter, ensure_merged
from regraft.runs.validation import RunInputs, take_over
from regraft.search.sweep import SweepResult, conclude, select
from regraft.search.sweep_plan import Sweep, plan_sweep
from regraft.search.tune import TuneResult, tune
from regraft.tasks.base import note_reuse, regraft_task
from regraft.tracking.tracker import Tracker, flatten
from regraft.training.checkpoints import Step
from regraft.training.launch import ensure_trained

log = logging.getLogger(__name__)


@regraft_task("Check the champion")
def check_champion(run: Run) -> None:
    """With `retrain.force` the model is trained anyway, for a person to promote."""
    if not run.config.retrain.force:
        require_comparable(run.candidate)


@regraft_task("Prepare the adapter")
def prepare_adapter(run: Run, tracker: Tracker) -> None:
    note_reuse(ensure_initial_adapter(run.adapter_job))
    counts = ParameterCounts.load(run.folder.initial_adapter / PARAMETER_COUNTS)
    share = counts.trainable / counts.total
    log.info("%s", f"Adapter: {counts.trainable:,} trainable parameters of {counts.total:,} ({share:.2%}).")
    if loss := describe_loss(read_start(run.folder.initial_adapter).kept):
        log.warning("The continued adapter is shrunk. %s", loss)
    tracker.log_params(flatten({"parameters": counts.content()}))


def run_extra_steps(run: Run) -> None:
    """Each of the objective's is a task of its own."""
    for name, step in run.objective.extra_steps(run).items():
        _extra_step.with_options(name=name, task_run_name=name.replace("_", " ").capitalize())(run, step)


@regraft_task("Prepare")
def _extra_step(run: Run, step: Callable[[], bool]) -> None:
    note_reuse(run.is_trained or step())


@regraft_task("Train")
def train(run: Run, tracker: Tracker, mirror: Mirror | None) -> None:
    def on_step(step: Step) -> None:
        if mirror:
            mirror.require_lock()
        tracker.log_step(step)

    note_reuse(run.is_trained or ensure_trained(run.train_job, on_step))


@regraft_task("Save the adapter")
def find_latest_checkpoint(run: Run) -> None:
    """And makes `adapter/` of it."""
    note_reuse(ensure_adapter(run))


@regraft_task("Merge")
def merge(run: Run) -> None:
    note_reuse(ensure_merged(run))


@regraft_task("Find the champion")
def find_champion(run: Run) -> Comparison:
    comparison = plan_comparison(run.candidate)
    log.info("Champion: %s.", comparison.champion.title if comparison.champion else "none yet")
    return comparison


@regraft_task("Evaluate")
def evaluate(run: Run, comparison: Comparison) -> None:
    past = PastOutcomes(run.config.name, comparison.rival)
    note_reuse(ensure_evaluated(comparison.eval_models, run.eval_sets, run.folder.eval, past.find, run.suites))


@regraft_task("Promote if better")
def promote(run: Run, comparison: Comparison, tracker: Tracker, inputs: RunInputs) -> Decision | None:
    decision = promote_if_better(run.candidate, comparison, tracker.run_id, inputs.current_review())
    if decision is None:
        log.info("The registry changed during the evaluation, so the candidate is compared again.")
    else:
        log.info("Gate: %s. %s", "held" if decision.held else decision.outcome, decision.reason)
        note_reuse(decision.outcome == "unchanged")
    return decision


@regraft_task("Tune the engine")
def tune_engine(run: Run, again: bool = False) -> TuneResult:
    result = tune(run, again)
    note_reuse(result.reused)
    return result


@regraft_task("Plan the sweep")
def prepare_validation(config: Config) -> Sweep:
    return take_over(Sweep) or plan_sweep(config)


@regraft_task("Run the trials")
def run_trials(sweep: Sweep, again: bool) -> SweepResult:
    return select(sweep, again)


@regraft_task("Record the sweep")
def record_sweep(sweep: Sweep, selection: SweepResult, winner: Result) -> SweepResult:
    return conclude(sweep, selection, winner)
