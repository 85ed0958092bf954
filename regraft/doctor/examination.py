"""The checks in their order."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path
from unittest import mock

from regraft.config import Config
from regraft.doctor import hardware, services
from regraft.doctor.checks import Check, run_check
from regraft.doctor.trial import Trial
from regraft.errors import InputError
from regraft.home import home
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


def examine(config: Config) -> list[Check]:
    debug_log = DebugLog()
    with suppress(InputError, OSError):  # The check of the disks reports it.
        (home() / "doctor.log").write_text("")
        debug_log.keep_in(home(), "doctor.log")
    with listening(debug_log):
        checks = [
            run_check("torch", hardware.check_torch),
            run_check("driver", hardware.check_driver),
            devices := run_check("devices", hardware.check_devices),
            run_check("disk", hardware.check_disks),
            run_check("mlflow", services.check_mlflow),
            run_check("prefect", services.check_prefect),
            run_check("storage", partial(services.check_storage, config.storage)),
        ]
        return [*checks, *_try_a_run(config, after=devices)]


def _try_a_run(config: Config, after: Check) -> Iterator[Check]:
    """Nothing of it stays. A step that fails leaves the later ones without their input."""
    with (
        tempfile.TemporaryDirectory(prefix="regraft-doctor-") as scratch,
        mock.patch.dict(os.environ, REGRAFT_HOME=scratch),
        worker_on_standby(),
    ):
        trial, failed = Trial(Path(scratch), config), after if after.status == "failed" else None
        steps = {"nccl": trial.communicate, "training": trial.train, "fp32": trial.compare_with_fp32}
        for name, step in (steps | {"resuming": trial.resume, "merging": trial.merge, "scoring": trial.score}).items():
            if failed:
                yield Check(name=name, status="skipped", detail=f"The check '{failed.name}' failed.")
                continue
            yield (check := run_check(name, step, _NCCL_ADVICE if name == "nccl" else _KERNEL_ADVICE))
            failed = check if check.status == "failed" else None
