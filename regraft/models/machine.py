"""What this machine offers. torch is imported late: it takes seconds, and a config error should not wait for it."""

import ctypes
from contextlib import suppress
from pathlib import Path

import psutil

from regraft.config.schema import Precision

_GROUP = Path("/sys/fs/cgroup")
_FIRST_WITH_BF16 = 8
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3  # from glibc's malloc.h


def gpu_count() -> int:
    import torch

    return torch.cuda.device_count()  # asks the driver's management library, so it holds no GPU memory


def gpu_memory() -> int:
    """Of the smallest GPU, in bytes."""
    import torch

    return int(min(torch.cuda.get_device_properties(number).total_memory for number in range(gpu_count())))


def main_memory() -> int:
    """In bytes. A container may have less than its machine."""
    total = int(psutil.virtual_memory().total)
    for limit in (_GROUP / "memory.max", _GROUP / "memory" / "memory.limit_in_bytes"):
        with suppress(OSError, ValueError):
            total = min(total, int(limit.read_text()))
    return total


def keep_freed_memory() -> None:
    """Left alone, glibc hands each step's activations back to the kernel, and the next step faults them in again."""
    with suppress(AttributeError):  # another C library
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_MMAP_THRESHOLD, 32 * 2**20)  # its highest; larger blocks are still returned at once
        mallopt(_M_TRIM_THRESHOLD, 2**31 - 1)


def is_amd() -> bool:
    with suppress(OSError):
        return "AuthenticAMD" in Path("/proc/cpuinfo").read_text()
    return False


def best_precision() -> Precision:
    """By the GPUs' generation, which can be read without taking any of their memory."""
    import torch

    generations = [torch.cuda.get_device_capability(number)[0] for number in range(gpu_count())]
    return "bf16" if min(generations, default=0) >= _FIRST_WITH_BF16 else "fp32"
