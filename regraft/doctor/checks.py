"""The checks that need no model: torch, the driver, devices, disks, MLflow, Prefect and storage.

MLflow and Prefect are imported late, since they may be absent.
"""

import logging
import os
import shutil
import tempfile
import uuid
from collections.abc import Callable
from concurrent.futures import wait
from importlib.util import find_spec
from pathlib import Path
from typing import Literal

from regraft.errors import CrashError, DiskFullError, RegraftError, explain_full_disk, first_line
from regraft.records import Record
from regraft.redaction import redact
from regraft.system import hardware
from regraft.system.folders import home
from regraft.system.hardware import main_memory
from regraft.system.remote_storage import Remote
from regraft.system.silence import in_background
from regraft.tracking import is_blank

log = logging.getLogger(__name__)

_ASK_FOR_HELP = "Report this to regraft, with doctor.log from REGRAFT_HOME."
# What a run of the smallest default model leaves: the base, the merged model and the registry's copy.
_LEAST_FREE_GIB = 2
_PATIENCE_SECONDS = 60


class Check(Record):
    name: str
    status: Literal["ok", "failed", "skipped"]
    detail: str
    remedy: str | None = None


class NotApplicableError(Exception):
    """Its message says why there is nothing to check."""


def run_check(name: str, test: Callable[[], str], advice: str = "") -> Check:
    """`test` returns what it found, or raises. `advice` is added to the remedy that the error itself gives."""
    log.info("Checking %s.", name)
    try:
        return Check(name=name, status="ok", detail=redact(test()))
    except NotApplicableError as reason:
        return Check(name=name, status="skipped", detail=str(reason))
    except Exception as error:  # One broken part must not keep the others from being checked.
        log.debug("The check of %s failed.", name, exc_info=True)
        cause, remedy = _cause_and_remedy(error)
        return Check(name=name, status="failed", detail=cause, remedy=f"{remedy} {advice}".strip() or _ASK_FOR_HELP)


def _cause_and_remedy(error: Exception) -> tuple[str, str]:
    if full_disk := explain_full_disk(error):
        error = DiskFullError(full_disk)
    if not isinstance(error, RegraftError):
        return redact(f"{type(error).__name__}: {first_line(error)}."), ""
    return f"{error.cause.replace('debug.log', 'doctor.log')}.", "" if isinstance(error, CrashError) else error.remedy


def check_torch() -> str:
    import torch

    if hardware.has_nvidia_gpu():
        _raise_if(hardware.torch_build_problem())
    return f"torch {torch.__version__}, built {f'for CUDA {cuda}' if (cuda := torch.version.cuda) else 'without CUDA'}."


def check_driver() -> str:
    if not hardware.has_nvidia_gpu():
        raise NotApplicableError(f"{_why_no_gpu()}.")
    _raise_if(hardware.driver_problem())
    return "The NVIDIA driver runs CUDA up to {}.{}.".format(*hardware.driver_cuda_version() or ())


def check_devices() -> str:
    _raise_if(hardware.gpu_problem())
    names, precision = hardware.device_names(), hardware.best_precision()
    if hardware.gpu_count():
        memory = hardware.gpu_memory() / 2**30
        return f"{', '.join(names)}, each with at least {memory:.0f} GiB. Training is in {precision}."
    cpu = f"{len(os.sched_getaffinity(0))} cores ({', '.join(names)}) and {main_memory() / 2**30:.0f} GiB"
    return f"{_why_no_gpu()}, so training is on the CPU, in {precision}: {cpu}."


def check_disks() -> str:
    from huggingface_hub.constants import HF_HUB_CACHE, HF_HUB_OFFLINE

    folders = {"REGRAFT_HOME": home()} | ({} if HF_HUB_OFFLINE else {"HF_HUB_CACHE": Path(HF_HUB_CACHE)})
    return f"{'; '.join(f'{_free_gib(folder, name):,.0f} GiB free in {folder}' for name, folder in folders.items())}."


def _free_gib(folder: Path, variable: str) -> float:
    existing = next(one for one in (folder, *folder.parents) if one.exists())
    if (free := shutil.disk_usage(existing).free / 2**30) < _LEAST_FREE_GIB:
        raise RegraftError(
            f"{folder} has {free:.1f} GiB free, and even a small model needs {_LEAST_FREE_GIB}. "
            f"Free space, as with 'regraft gc --yes', or set {variable} to a larger disk."
        )
    try:
        tempfile.TemporaryFile(dir=existing).close()
    except OSError as error:
        raise RegraftError(
            f"Cannot write to {folder}: {first_line(error)}. Set {variable} to another folder."
        ) from None
    return free


def _why_no_gpu() -> str:
    return "CUDA_VISIBLE_DEVICES hides any GPU" if hardware.are_gpus_hidden() else "There is no NVIDIA GPU"


def _raise_if(problem: str | None) -> None:
    if problem:
        raise RegraftError(problem)


def in_time(check: Callable[[], str]) -> str:
    """Each client has its own waits and retries, which add up to minutes. Its thread is left behind."""
    outcome = in_background(check)
    if not wait([outcome], _PATIENCE_SECONDS).done:
        raise RegraftError(f"There was no answer in {_PATIENCE_SECONDS} seconds. Check the address and any firewall.")
    return outcome.result()


def check_mlflow() -> str:
    _require_installed("mlflow", "MLFLOW_TRACKING_URI")
    from regraft.tracking import store

    if is_blank():
        raise NotApplicableError("MLFLOW_TRACKING_URI is not set, so the first run creates a database in REGRAFT_HOME.")
    with store.explained():
        store.open_client().search_registered_models(max_results=1)
    return f"{store.tracking_uri()} answers."


def check_prefect() -> str:
    _require_installed("prefect", "PREFECT_API_URL")
    from regraft.flows.server import reachable_server

    if url := reachable_server():
        return f"{url} answers."
    raise NotApplicableError("PREFECT_API_URL is not set, so each command starts a server of its own.")


def check_storage(url: str | None) -> str:
    if not url:
        raise NotApplicableError("The config key 'storage' is not set.")
    storage, content = Remote.open(url, "storage"), uuid.uuid4().hex
    probe = storage / f"doctor-{content}"
    probe.write(content.encode())
    found = probe.read()
    probe.delete()
    if found != content.encode():
        raise RegraftError(f"{storage} did not give back a file that was written to it. Check your right to read it.")
    return f"A file was written to {storage}, read and deleted."


def _require_installed(package: str, variable: str) -> None:
    if find_spec(package):
        return
    if os.environ.get(variable):
        raise RegraftError(f"{variable} is set, but {package} is not installed. Install regraft with pip.")
    raise NotApplicableError(f"{package} is not installed, and 'regraft run' needs it.")
