"""Finds out why torch cannot use a machine's NVIDIA GPUs, so that no run goes to the CPU unnoticed."""

import ctypes
import os
import re
from contextlib import suppress
from pathlib import Path

from regraft.processes.enclosure import VISIBLE_GPUS

_DEVICE_FILES, _DRIVER_LIBRARY = Path("/dev"), "libcuda.so.1"
_OLDEST_DRIVERS = {12: 525, 13: 580}
_OTHER_BUILDS = "pytorch.org/get-started lists the builds"


def driver_cuda_version() -> tuple[int, int] | None:
    """The newest CUDA that the driver runs, or None without its library. Asking starts no GPU."""
    version = ctypes.c_int()
    try:
        ctypes.CDLL(_DRIVER_LIBRARY).cuDriverGetVersion(ctypes.byref(version))
    except OSError:
        return None
    return (version.value // 1000, version.value % 1000 // 10) if version.value else None


def are_gpus_hidden() -> bool:
    """On purpose, by the user or by Slurm."""
    return os.environ.get(VISIBLE_GPUS) in ("", "-1", "NoDevFiles")


def has_nvidia_gpu() -> bool:
    """Whether this process is meant to have one, whatever torch says."""
    import torch

    if are_gpus_hidden():
        return False
    return bool(torch.version.cuda and torch.cuda.device_count()) or any(
        map(_can_open, _DEVICE_FILES.glob("nvidia[0-9]*"))
    )


def _can_open(device: Path) -> bool:
    """A job without a GPU may see the files of its machine's, and be refused them."""
    with suppress(OSError):
        os.close(os.open(device, os.O_RDONLY))
        return True
    return False


def torch_build_problem() -> str | None:
    """Like the two below, it gives the cause and the remedy, and is for a machine that has a GPU."""
    import torch

    if torch.version.cuda:
        return None
    return f"torch {torch.__version__} is built without CUDA. Install a CUDA build ({_OTHER_BUILDS})."


def driver_problem() -> str | None:
    import torch

    if (driver := driver_cuda_version()) is None:
        return (
            f"The NVIDIA driver's {_DRIVER_LIBRARY} cannot be loaded. Add its folder to LD_LIBRARY_PATH "
            "(/usr/local/nvidia/lib64 on GKE), or start the container with --gpus all."
        )
    needed = int((torch.version.cuda or "0").partition(".")[0])
    if driver[0] >= needed:
        return None
    newer = f"driver {_OLDEST_DRIVERS[needed]} or later" if needed in _OLDEST_DRIVERS else "a newer driver"
    return (
        f"torch is built for CUDA {torch.version.cuda}, and the NVIDIA driver runs only CUDA {driver[0]}.{driver[1]}. "
        f"Install {newer}, or a torch for CUDA {driver[0]} ({_OTHER_BUILDS})."
    )


def device_problem() -> str | None:
    import torch

    if not (torch.cuda.device_count() and torch.cuda.is_available()):
        return f"CUDA finds no GPU. Check that nvidia-smi lists one, and that {VISIBLE_GPUS}, if set, names it."
    built = torch.cuda.get_arch_list()
    for major, minor in map(torch.cuda.get_device_capability, range(torch.cuda.device_count())):
        if built and not any(_runs_on(architecture, major, minor) for architecture in built):
            return (
                f"torch {torch.__version__} has no kernels for a GPU of compute capability {major}.{minor}, only "
                f"{', '.join(built)}. Install a build that has ({_OTHER_BUILDS})."
            )
    return None


def _runs_on(architecture: str, major: int, minor: int) -> bool:
    """Machine code (sm_80) runs on its own generation from its minor version on, and PTX (compute_80) on all later."""
    number = int(re.sub(r"\D", "", architecture))
    return number <= 10 * major + minor and (architecture.startswith("compute") or number // 10 == major)


def gpu_problem() -> str | None:
    """None if torch can use the GPUs, or there is none."""
    return (torch_build_problem() or driver_problem() or device_problem()) if has_nvidia_gpu() else None
