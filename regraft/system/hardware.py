"""What this machine offers: its GPUs and why torch may not see them, its precision, and its limits on memory.

torch is imported late: it takes seconds, and a config error should not wait for it.
"""

import ctypes
import math
import os
import re
import resource
from collections.abc import Iterator
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path
from typing import Literal, overload

import psutil

from regraft.errors import InputError, RegraftError
from regraft.system.jobs import VISIBLE_GPUS, group_environment

Precision = Literal["fp32", "bf16"]
Dtype = Literal["fp32", "bf16", "fp16"]
_FIRST_WITH_BF16 = 8
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_MMAP_MAX, _USUAL_MMAP_MAX = -1, -3, -4, 65536  # from glibc's malloc.h
_DEVICE_FILES, _DRIVER_LIBRARY = Path("/dev"), "libcuda.so.1"
_OLDEST_DRIVERS = {12: 525, 13: 580}
_OTHER_BUILDS = "pytorch.org/get-started lists the builds"
_GROUPS, _OWN = Path("/sys/fs/cgroup"), Path("/proc/self")
_COUNTED_BY = {resource.RLIMIT_AS: "VmSize", resource.RLIMIT_DATA: "VmData"}


def gpu_count() -> int:
    """That this thread's child processes will see. A GPU that torch cannot use is an error."""
    if own := group_environment().get(VISIBLE_GPUS):
        return len(own.split(","))
    if problem := gpu_problem():
        raise RegraftError(f"This machine's GPU cannot be used. {problem} To use the CPU, set {VISIBLE_GPUS}=-1.")
    import torch

    return torch.cuda.device_count()  # asks the driver's management library, so it holds no GPU memory


def gpu_memory() -> int:
    """Of the smallest GPU, in bytes."""
    import torch

    return int(min(torch.cuda.get_device_properties(number).total_memory for number in range(gpu_count())))


def device_names() -> list[str]:
    """The GPUs', or else the processor's."""
    import torch

    if gpus := gpu_count():
        return [torch.cuda.get_device_name(number) for number in range(gpus)]
    return [*re.findall(r"model name\s*: (.*)", _processor())[:1], torch.backends.cpu.get_cpu_capability()]


def keep_freed_memory(of_any_size: bool = False) -> None:
    """Left alone, glibc hands each step's activations back to the kernel, and the next step faults them in again."""
    with suppress(AttributeError):  # another C library
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_MMAP_THRESHOLD, 32 * 2**20)  # its highest; larger blocks are still returned at once
        mallopt(_M_TRIM_THRESHOLD, 2**31 - 1)
        mallopt(_M_MMAP_MAX, 0 if of_any_size else _USUAL_MMAP_MAX)


def is_amd() -> bool:
    return "AuthenticAMD" in _processor()


def cpu_has_bf16() -> bool:
    """Whether it multiplies in bf16 itself. Any other would be slower in it than in fp32."""
    return bool(re.search(r"\b(amx_bf16|avx512_bf16)\b", _processor()))


def _processor() -> str:
    with suppress(OSError):
        return Path("/proc/cpuinfo").read_text()
    return ""


@overload
def resolve_precision(precision: Precision | Literal["auto"]) -> Precision: ...
@overload
def resolve_precision(precision: Dtype | Literal["auto"]) -> Dtype: ...
def resolve_precision(precision: Dtype | Literal["auto"]) -> Dtype:
    return best_precision() if precision == "auto" else precision


def best_precision() -> Precision:
    """By the GPUs' generation, which can be read without taking any of their memory."""
    import torch

    generations = [torch.cuda.get_device_capability(number)[0] for number in range(gpu_count())]
    return "bf16" if min(generations, default=0) >= _FIRST_WITH_BF16 else "fp32"


def require_bitsandbytes(purpose: str = "model.quantization") -> None:
    if not find_spec("bitsandbytes"):
        raise InputError(f"{purpose} needs bitsandbytes. Install it, or regraft with its 'qlora' extra.")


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


def main_memory() -> int:
    """In bytes, for all processes together."""
    total = int(psutil.virtual_memory().total)
    for limit in _limit_files():
        with suppress(OSError, ValueError):
            total = min(total, int(limit.read_text()))
    return total


def process_limits() -> dict[str, int]:
    """In bytes, for each process, by the figure of the kernel's that they cap."""
    limits = {figure: resource.getrlimit(kind)[0] for kind, figure in _COUNTED_BY.items()}
    return {figure: limit for figure, limit in limits.items() if limit != resource.RLIM_INFINITY}


def free_under_limits() -> float:
    return min((limit - _own_figure(figure) for figure, limit in process_limits().items()), default=math.inf)


def peak_resident() -> int:
    """`ru_maxrss` is only the fallback, since a child starts with its parent's."""
    return _own_figure("VmHWM") or resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024


def offer_to_the_oom_killer() -> None:
    """When memory runs out, the kernel is to end this process and no other."""
    with suppress(OSError):
        (_OWN / "oom_score_adj").write_text("1000")


def _own_figure(name: str) -> int:
    with suppress(OSError, IndexError):
        return int((_OWN / "status").read_text().partition(f"{name}:")[2].split()[0]) * 1024
    return 0


def _limit_files() -> Iterator[Path]:
    """Of this process's control group and all above it, in both versions of their layout."""
    groups = {"": "/", "memory": "/"}
    with suppress(OSError):
        groups |= dict(line.split(":", 2)[1:] for line in (_OWN / "cgroup").read_text().splitlines())
    for controller, file in (("", "memory.max"), ("memory", "memory.limit_in_bytes")):
        own = Path(groups[controller].lstrip("/"))
        yield from (_GROUPS / controller / group / file for group in (own, *own.parents))
