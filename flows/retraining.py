"""The main flow. It holds the order of the tasks and nothing else."""

from typing import Any

from prefect import flow

from regraft.config import Config
from regraft.models.parents import NO_PARENTS
from regraft.processes.standby import worker_on_standby
from regraft.runs.provenance import DebugLog
from regraft.runs.result import Result
from regraft.runs.run import Run, plan_run
from regraft.scheduling.intake import Intake
from regraft.search.engine.tuning import with_settings
from regraft.tasks.deployed import RESUBMISSIONS, take_turn
from regraft.tasks.inputs import find_nothing_new, find_parents, load_model, prepare_data, read_data, resolve_config
from regraft.tasks.judging import evaluate, find_champion, promote
from regraft.tasks.model import find_latest_checkpoint, merge, mine_negatives, prepare_adapter, train
from regraft.tasks.records import record_result, record_skip
from regraft.tasks.scopes import flow_scope, run_scope
from regraft.tasks.searching import tune_engine
from regraft.tracking.memory import Beginning


@flow(name="retrain", persist_result=False)
def retrain(
    configs: list[str] | None = None,
    overrides: dict[str, Any] | None = None,
    config: dict[str, Any] | None = None,
    resubmissions: int = RESUBMISSIONS,
) -> dict[str, Any]:
    """Train a LoRA adapter, merge and evaluate it, and promote it if it is better. Finished work is reused.

    Args:
        configs: YAML files on the worker. Later ones win.
        overrides: Single keys that win over all else, such as {"train.lr": 1e-4}.
        config: A whole config, which the files and the overrides are layered on. The worker resolves ${NAME}.
        resubmissions: How often a deployment's run is submitted again after a crash or an eviction.

    Returns:
        The content of the run's result.json.
    """
    with flow_scope(config) as scope:
        take_turn(resubmissions)
        resolved = resolve_config(config or {}, configs or [], overrides or {})
        with scope.of(resolved):
            return carry_out(resolved, scope.debug_log).model_dump(mode="json")


def carry_out(config: Config, debug_log: DebugLog) -> Result:
    start = read_data(config)
    if earlier := find_nothing_new(config, start):
        return record_skip(config, earlier)
    with worker_on_standby():
        return _retrain(config, start, debug_log)


def plan(config: Config, start: Intake | Beginning) -> Run:
    base = load_model(config, start)
    parents = find_parents(config, base, start) if config.lora.parents else NO_PARENTS
    return plan_run(config, base, prepare_data(config, base, start, parents), parents)


def _retrain(config: Config, start: Intake | Beginning, debug_log: DebugLog) -> Result:
    run = plan(config, start)
    if config.train.tune and not run.is_trained:
        run = with_settings(run, tune_engine(run).best["settings"])
    with run_scope(run, start, debug_log) as (tracker, mirror):
        prepare_adapter(run, tracker)
        if run.mining_job:
            mine_negatives(run)
        train(run, tracker, mirror)
        find_latest_checkpoint(run)
        merge(run)
        decision = None
        while decision is None:  # until the champion stays the same throughout
            contest = find_champion(run)
            evaluate(run, contest)
            decision = promote(run, contest, tracker)
        return record_result(run, start.request, decision, tracker)
