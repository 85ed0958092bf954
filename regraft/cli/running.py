"""`regraft run`. Imports are local, so that the slow ones overlap with the start of the other processes."""

from contextlib import ExitStack
from typing import Any

from pydantic import SecretStr

from regraft.cache import using_cache
from regraft.config import Config
from regraft.processes.allocation import find_allocation, leading
from regraft.processes.standby import worker_on_standby
from regraft.redaction import redact


def run_flow(config: Config, files: list[str], overrides: dict[str, str]) -> dict[str, Any] | None:
    """Returns None on a rank other than the first, under torchrun or srun."""
    allocation = find_allocation()
    if allocation and not allocation.leads:
        allocation.follow()
        return None
    with leading(allocation), ExitStack() as processes:
        _rehearse_if_needed(config, processes)
        from regraft.flows import retrain
        from regraft.flows.server import prefect_server
        from regraft.tracking.store import open_experiment

        open_experiment(config.name)  # A wrong MLFLOW_TRACKING_URI, too, is found before Prefect starts.
        # Prefect stores a flow's parameters, but masks a SecretStr.
        masked = {key: text if redact(text) == text else SecretStr(text) for key, text in overrides.items()}
        with prefect_server():
            return retrain(files, masked)


@using_cache()
def _rehearse_if_needed(config: Config, processes: ExitStack) -> None:
    """Bad input is reported before the flow starts, and unchanged data is not tokenised."""
    from regraft.scheduling.intake import rehearse_intake, take_in
    from regraft.scheduling.novelty import find_reason_to_skip

    intake = take_in(config)
    if not find_reason_to_skip(config, intake):
        processes.enter_context(worker_on_standby())
        rehearse_intake(config, intake)
