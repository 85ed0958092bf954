"""The checks in their order."""

import os
import tempfile
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path

from regraft.config import Config
from regraft.doctor import hardware, services
from regraft.doctor.checks import Check, run_check
from regraft.doctor.trial import Trial
from regraft.errors import InputError, RegraftError
from regraft.home import home
from regraft.processes.collector import overridden
from regraft.processes.enclosure import Enclosure
from regraft.processes.standby import worker_on_standby
from regraft.runs.provenance import DebugLog, listening

_NCCL_ADVICE = (
    "In a container, give /dev/shm at least 1 GiB. Otherwise try NCCL_P2P_DISABLE=1, and NCCL_DEBUG=INFO to get "
    "NCCL's own account into doctor.log."
)
_KERNEL_ADVICE = (
    "Try the torch of constraints.txt, or another GPU. With train.fast_path: false and train.precision: fp32, a run "
    "uses only the most common kernels. doctor.log, in REGRAFT_HOME, has the details."
)
_STEP_MINUTES = 5


def examine(config: Config) -> list[Check]:
    debug_log, place = DebugLog(), None
    with suppress(InputError, OSError):  # The check of the disks reports it.
        (home() / "doctor.log").write_text("")
        debug_log.keep_in(place := home(), "doctor.log")
    with listening(debug_log):
        checks = [
            run_check("torch", hardware.check_torch),
            run_check("driver", hardware.check_driver),
            devices := run_check("devices", hardware.check_devices),
            run_check("disk", hardware.check_disks),
            run_check("mlflow", partial(services.in_time, services.check_mlflow)),
            run_check("prefect", partial(services.in_time, services.check_prefect)),
            run_check("storage", partial(services.in_time, partial(services.check_storage, config.storage))),
        ]
        return [*checks, *_try_a_run(config, place, after=devices)]


def _try_a_run(config: Config, place: Path | None, after: Check) -> Iterator[Check]:
    """On the disk that runs will use, and nothing of it stays. A step that fails leaves the later ones no input."""
    minutes = config.train.stall_minutes if "stall_minutes" in config.train.model_fields_set else _STEP_MINUTES
    with (
        tempfile.TemporaryDirectory(prefix="doctor-", dir=place, ignore_cleanup_errors=True) as scratch,
        overridden(os.environ, {"REGRAFT_HOME": scratch}),
        worker_on_standby(),
    ):
        failed = after if after.status == "failed" else None
        for name, step, advice in _steps(Trial(Path(scratch), config)):
            if failed:
                yield Check(name=name, status="skipped", detail=f"The check '{failed.name}' failed.")
                continue
            yield (check := run_check(name, partial(_within, minutes, step), advice))
            failed = check if check.status == "failed" and name != "compiling" else None  # Runs go on without it.


def _steps(trial: Trial) -> list[tuple[str, Callable[[], str], str]]:
    return [
        ("setup", trial.set_up, ""),
        ("nccl", trial.communicate, _NCCL_ADVICE),
        ("training", trial.train, _KERNEL_ADVICE),
        ("compiling", trial.compile, ""),
        ("fp32", trial.compare_with_fp32, _KERNEL_ADVICE),
        ("resuming", trial.resume, _KERNEL_ADVICE),
        ("merging", trial.merge, _KERNEL_ADVICE),
        ("scoring", trial.score, _KERNEL_ADVICE),
    ]


def _within(minutes: float, step: Callable[[], str]) -> str:
    """A broken GPU or link hangs more often than it raises."""
    enclosure = Enclosure()
    try:
        with enclosure.closing_after(60 * minutes):
            return step()
    except RegraftError:
        if not enclosure.is_closed:
            raise
    raise RegraftError(
        f"It was ended after {minutes:g} minutes. If the machine is only slow, raise train.stall_minutes."
    )
