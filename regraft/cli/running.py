"""Runs a flow for a command. Imports are local, so that the slow ones overlap with other processes' start."""

from contextlib import ExitStack
from typing import Any

from pydantic import SecretStr

from regraft.cache import using_cache
from regraft.config import Config
from regraft.processes.allocation import find_allocation, leading
from regraft.processes.standby import worker_on_standby
from regraft.redaction import redact


def run_flow(
    name: str, config: Config, files: list[str], overrides: dict[str, str], **options: bool
) -> dict[str, Any] | None:
    """Returns None on a rank other than the first, under torchrun or srun."""
    allocation = find_allocation()
    if allocation and not allocation.leads:
        allocation.follow()
        return None
    with leading(allocation), ExitStack() as processes, ExitStack() as cache_lock:
        cache_lock.enter_context(using_cache())
        validated = _validate(name, config, processes)
        from regraft import flows
        from regraft.flows.server import prefect_server
        from regraft.tracking.store import open_experiment

        open_experiment(config.name)  # A wrong MLFLOW_TRACKING_URI, too, is found before Prefect starts.
        # Prefect stores a flow's parameters, but masks a SecretStr.
        masked = {key: text if redact(text) == text else SecretStr(text) for key, text in overrides.items()}
        from regraft.runs.validation import handing_over

        with prefect_server(), handing_over(validated, cache_lock):
            result: dict[str, Any] = getattr(flows, name)(files, masked, **options)
            return result


def _validate(flow: str, config: Config, processes: ExitStack) -> object:
    """The flow's own validation, which it then does not repeat. Unchanged data is not tokenised."""
    from regraft.runs.validation import RunInputs

    if flow == "sweep":
        from regraft.search.sweep.planning import plan_sweep

        return plan_sweep(config)
    inputs = RunInputs(config)
    if flow == "retrain" and not inputs.standing_result:
        processes.enter_context(worker_on_standby())
    if flow == "tune" or not inputs.standing_result:
        inputs.validate()
    return inputs
