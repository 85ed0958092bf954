"""The checks that need no model: torch's build, the driver, the devices and the disks."""

import os
import shutil
import tempfile
from pathlib import Path

from regraft.doctor.checks import NotApplicableError
from regraft.errors import RegraftError, first_line
from regraft.home import home
from regraft.models import gpus, machine
from regraft.models.memory_limits import main_memory

# What a run of the smallest default model leaves: the base, the merged model and the registry's copy.
_LEAST_FREE_GIB = 2


def check_torch() -> str:
    import torch

    if gpus.has_nvidia_gpu():
        _raise_if(gpus.torch_build_problem())
    return f"torch {torch.__version__}, built {f'for CUDA {cuda}' if (cuda := torch.version.cuda) else 'without CUDA'}."


def check_driver() -> str:
    if not gpus.has_nvidia_gpu():
        raise NotApplicableError(f"{_why_no_gpu()}.")
    _raise_if(gpus.driver_problem())
    return "The NVIDIA driver runs CUDA up to {}.{}.".format(*gpus.driver_cuda_version() or ())


def check_devices() -> str:
    _raise_if(gpus.gpu_problem())
    names, precision = machine.device_names(), machine.best_precision()
    if machine.gpu_count():
        memory = machine.gpu_memory() / 2**30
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
    return "CUDA_VISIBLE_DEVICES hides any GPU" if gpus.are_gpus_hidden() else "There is no NVIDIA GPU"


def _raise_if(problem: str | None) -> None:
    if problem:
        raise RegraftError(problem)
