"""`train`, and how any flow is started from this process: checked first, on a Prefect server of its own if need be."""

from __future__ import annotations

import json
import os
import sys
from collections.abc import Mapping
from contextlib import ExitStack, closing
from logging.handlers import BufferingHandler
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pydantic import SecretStr

from regraft.api.console import on_the_console
from regraft.api.frames import Rows, as_files, split_off_frames
from regraft.config.loading import Files, load_config
from regraft.config.schema import Config
from regraft.errors import cause_of
from regraft.redaction import redact
from regraft.system.embedded_prefect import EarlyServer
from regraft.system.folders import using_cache
from regraft.system.jobs import worker_on_standby
from regraft.system.launchers import find_allocation, leading
from regraft.system.silence import watched

if TYPE_CHECKING:
    from regraft.runs.result import Result


@on_the_console()
def train(
    configs: Files = (),
    overrides: Mapping[str, Any] | None = None,
    *,
    data: str | Path | Rows | None = None,
    eval_data: str | Path | Rows | None = None,
) -> Result:
    """Does what `regraft run` does: trains, merges and evaluates a model, and promotes it if it is better.

    `overrides` are config keys, as in `{"train.lr": 1e-4}`. `data` and `eval_data` take the place of `data.train` and
    `data.eval`, and may be a data frame, a Hugging Face data set or a list of dicts.
    """
    paths = [os.fspath(one) for one in ([configs] if isinstance(configs, str | Path) else configs)]
    settings, frames = split_off_frames(overrides, train=data, eval=eval_data)
    if _has_followed():  # Before the rows are saved, since their lock is held for the whole run.
        sys.exit()
    with as_files(frames, load_config(paths, settings).name) as files:
        document = run_flow("retrain", load_config(paths, settings | files), paths, settings | files)
    from regraft.runs.result import Result

    return Result.model_validate(document)


def run_flow(
    name: str, config: Config, files: list[str], overrides: Mapping[str, Any], **options: bool
) -> dict[str, Any] | None:
    """Returns None on a process other than the first, under torchrun or srun."""
    if _has_followed():
        return None
    allocation = find_allocation()
    with closing(EarlyServer()) as server, leading(allocation), ExitStack() as processes, ExitStack() as cache_lock:
        server.start_if_usual()
        from regraft.runs.result import listening
        from regraft.runs.validation import handing_over

        cache_lock.enter_context(using_cache())
        with listening(early_log := BufferingHandler(sys.maxsize)):
            validated = _validate_or_record(name, config, processes)
        from regraft import flows
        from regraft.flows.server import has_own_server, prefect_server
        from regraft.tracking.store import open_experiment

        server.close() if has_own_server() else server.start()
        open_experiment(config.name)  # A wrong MLFLOW_TRACKING_URI, too, is found before a flow starts.
        masked = {key: _masked(value) for key, value in overrides.items()}
        with prefect_server(server), handing_over(validated, cache_lock, early_log.buffer):
            result: dict[str, Any] = getattr(flows, name)(files, masked, **options)
            return result


def _has_followed() -> bool:
    """Under torchrun or srun, the first process runs the flow, and the others only its jobs."""
    if not (allocation := find_allocation()) or allocation.leads:
        return False
    allocation.follow()
    return True


def _validate_or_record(flow: str, config: Config, processes: ExitStack) -> object:
    """A failure here is a failed night too, unless this is a first try and there is no MLflow yet."""
    from regraft.runs.validation import guarded
    from regraft.tracking import is_blank

    try:
        with guarded(config), watched("Reading the data"):
            return _validate(flow, config, processes)
    except Exception as error:
        if flow != "tune" and not is_blank():
            from regraft.tracking.nights import NightLog

            NightLog(config.name).fail(cause_of(error))
        raise


def _validate(flow: str, config: Config, processes: ExitStack) -> object:
    """The flow's own validation, which it then does not repeat. Unchanged data is not tokenised."""
    from regraft.runs.validation import RunInputs

    if flow == "sweep":
        from regraft.search.sweep_plan import plan_sweep

        return plan_sweep(config)
    inputs = RunInputs(config)
    if flow == "retrain" and not inputs.standing_result:
        processes.enter_context(worker_on_standby())
    if flow == "tune" or not inputs.standing_result:
        inputs.dry_run.validate()
    return inputs


def _masked(value: Any) -> Any:
    """Prefect stores a flow's parameters, but masks a SecretStr."""
    if isinstance(value, SecretStr):
        return value
    text = os.fspath(value) if isinstance(value, str | Path) else json.dumps(value, default=os.fspath)
    return SecretStr(text) if redact(text) != text else text if isinstance(value, str | Path) else json.loads(text)
