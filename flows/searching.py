"""The flows that search: for the fastest engine settings, and for the best model. They hold only order."""

from typing import Any

from prefect import flow

from regraft.config.search_space import with_choices
from regraft.flows.parameters import Again, Files, Overrides, Resubmissions, WholeConfig
from regraft.flows.retraining import plan, run_pipeline
from regraft.search.tune import tune_of
from regraft.tasks.base import completed
from regraft.tasks.deployed import RESUBMISSIONS, take_turn
from regraft.tasks.inputs import read_data, resolve_config
from regraft.tasks.model import prepare_validation, record_sweep, run_trials, tune_engine
from regraft.tasks.records import flow_scope


@flow(name="tune", persist_result=False)
def tune(
    configs: Files = None,
    overrides: Overrides = None,
    config: WholeConfig = None,
    resubmissions: Resubmissions = RESUBMISSIONS,
    again: Again = False,
) -> dict[str, Any]:
    """Find the fastest engine settings that fit this machine. Finished trials are reused.

    The result is the content of the search's result.json.
    """
    with flow_scope(config, is_a_night=False) as scope:
        take_turn(resubmissions)
        resolved = with_choices(resolve_config(config or {}, configs or [], overrides or {}), {"train.tune": True})
        with scope.of(resolved):
            run = plan(read_data(resolved))
            scope.debug_log.keep_in(tune_of(run).folder)
            result = tune_engine(run, again)
            return completed(result, f"The fastest settings are: {result.best['name']}.")


@flow(name="sweep", persist_result=False)
def sweep(
    configs: Files = None,
    overrides: Overrides = None,
    config: WholeConfig = None,
    resubmissions: Resubmissions = RESUBMISSIONS,
    again: Again = False,
) -> dict[str, Any]:
    """Find the best settings on a validation split, then retrain with them and face the gate. Finished work is reused.

    The result is the content of the search's result.json, with that of the winner's run under "run".
    """
    with flow_scope(config) as scope:
        take_turn(resubmissions)
        resolved = resolve_config(config or {}, configs or [], overrides or {})
        with scope.of(resolved):
            planned = prepare_validation(resolved)
            scope.debug_log.keep_in(planned.search.folder)
            selection = run_trials(planned, again)
            winner = run_pipeline(with_choices(resolved, selection.best["settings"]), scope.debug_log)
            sentence = f"The best settings are: {selection.best['name']}. {winner.in_a_sentence()}"
            return completed(record_sweep(planned, selection, winner), sentence)
