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
    with leading(allocation), ExitStack() as processes:
        with using_cache():
            _REHEARSALS[name](config, processes)
        from regraft import flows
        from regraft.flows.server import prefect_server
        from regraft.tracking.store import open_experiment

        open_experiment(config.name)  # A wrong MLFLOW_TRACKING_URI, too, is found before Prefect starts.
        # Prefect stores a flow's parameters, but masks a SecretStr.
        masked = {key: text if redact(text) == text else SecretStr(text) for key, text in overrides.items()}
        with prefect_server():
            result: dict[str, Any] = getattr(flows, name)(files, masked, **options)
            return result


def _rehearse_if_needed(config: Config, processes: ExitStack) -> None:
    """Bad input is reported before the flow starts, and unchanged data is not tokenised."""
    from regraft.scheduling.intake import rehearse_intake, take_in
    from regraft.scheduling.novelty import find_reason_to_skip

    intake = take_in(config)
    if not find_reason_to_skip(config, intake):
        processes.enter_context(worker_on_standby())
        rehearse_intake(config, intake)


def _rehearse_tune(config: Config, processes: ExitStack) -> None:
    from regraft.scheduling.intake import rehearse_intake, take_in

    rehearse_intake(config, take_in(config))


def _rehearse_sweep(config: Config, processes: ExitStack) -> None:
    from regraft.search.sweep.planning import plan_sweep

    plan_sweep(config)


_REHEARSALS = {"retrain": _rehearse_if_needed, "tune": _rehearse_tune, "sweep": _rehearse_sweep}
