"""The main flow. It holds the order of the tasks and nothing else."""

from typing import Any

from prefect import flow

from regraft.runs.run import plan_run
from regraft.tasks.inputs import load_model, prepare_data, resolve_config
from regraft.tasks.judging import evaluate, find_champion, promote
from regraft.tasks.model import find_latest_checkpoint, merge, prepare_adapter, train
from regraft.tasks.records import record_result
from regraft.tasks.scopes import flow_scope, run_scope


@flow(name="retrain", persist_result=False)
def retrain(configs: list[str], overrides: dict[str, Any] | None = None) -> dict[str, Any]:
    """Train a LoRA adapter, merge and evaluate it, and promote it if it is better. Finished work is reused.

    Args:
        configs: YAML files. Later ones win.
        overrides: Single keys that win over the files, such as {"train.lr": 1e-4}.

    Returns:
        The content of the run's result.json.
    """
    with flow_scope() as debug_log:
        config = resolve_config(configs, overrides or {})
        base = load_model(config)
        data = prepare_data(config, base)
        run = plan_run(config, base, data)
        with run_scope(run, debug_log) as tracker:
            prepare_adapter(run, tracker)
            train(run, tracker)
            find_latest_checkpoint(run)
            merge(run)
            decision = None
            while decision is None:  # until the champion stays the same throughout
                contest = find_champion(run)
                evaluate(run, contest)
                decision = promote(run, contest, tracker)
            return record_result(run, decision, tracker).model_dump(mode="json")
