"""The main flow. It holds the order of the tasks and nothing else."""

from typing import Any

from prefect import flow

from regraft.config import Config
from regraft.flows.parameters import (
    Epochs,
    Files,
    Force,
    LearningRate,
    Overrides,
    Resubmissions,
    TrainingData,
    WholeConfig,
)
from regraft.runs.result import DebugLog, Result
from regraft.runs.run import Run
from regraft.runs.validation import RunInputs
from regraft.search.tune import with_settings
from regraft.system.jobs import worker_on_standby
from regraft.tasks.base import completed
from regraft.tasks.deployed import RESUBMISSIONS, take_turn
from regraft.tasks.inputs import (
    ask_teacher,
    compare_rows,
    download_weights,
    find_nothing_new,
    find_parents,
    load_model,
    prepare_data,
    read_data,
    resolve_config,
    validate,
)
from regraft.tasks.model import (
    check_champion,
    evaluate,
    find_champion,
    find_latest_checkpoint,
    merge,
    prepare_adapter,
    promote,
    run_extra_steps,
    train,
    tune_engine,
)
from regraft.tasks.records import flow_scope, record_result, record_skip, run_scope


@flow(name="retrain", persist_result=False)
def retrain(
    configs: Files = None,
    overrides: Overrides = None,
    config: WholeConfig = None,
    resubmissions: Resubmissions = RESUBMISSIONS,
    force: Force = False,
    data: TrainingData = None,
    epochs: Epochs = None,
    learning_rate: LearningRate = None,
) -> dict[str, Any]:
    """Train a LoRA adapter, merge and evaluate it, and promote it if it is better. Finished work is reused.

    The result is the content of the run's result.json.
    """
    fields = {"retrain.force": force, "data.train": data, "train.epochs": epochs, "train.lr": learning_rate}
    overrides = (overrides or {}) | {key: value for key, value in fields.items() if value}
    with flow_scope(config) as scope:
        take_turn(resubmissions)
        resolved = resolve_config(config or {}, configs or [], overrides)
        with scope.of(resolved):
            result = run_pipeline(resolved, scope.debug_log)
            return completed(result, result.in_a_sentence())


def run_pipeline(config: Config, debug_log: DebugLog) -> Result:
    inputs = read_data(config)
    if earlier := find_nothing_new(inputs):
        return record_skip(config, earlier)
    with worker_on_standby():
        return _retrain(inputs, debug_log)


def plan(inputs: RunInputs) -> Run:
    load_model(inputs)
    if inputs.config.lora.parents:
        find_parents(inputs)
    if inputs.objective.has_a_teacher and not inputs.resume_point:
        ask_teacher(inputs)
    prepare_data(inputs)
    run = validate(inputs)
    download_weights(run)
    return run


def _retrain(inputs: RunInputs, debug_log: DebugLog) -> Result:
    run = plan(inputs)
    compare_rows(inputs)
    check_champion(run)
    if run.config.train.tune and not run.is_trained:
        run = with_settings(run, tune_engine(run).best["settings"])
    with run_scope(run, inputs, debug_log) as (tracker, mirror):
        prepare_adapter(run, tracker)
        run_extra_steps(run)
        train(run, tracker, mirror)
        find_latest_checkpoint(run)
        merge(run)
        decision = None
        while decision is None:  # until the champion stays the same throughout
            comparison = find_champion(run)
            evaluate(run, comparison)
            decision = promote(run, comparison, tracker, inputs)
        return record_result(run, inputs, decision, tracker)
