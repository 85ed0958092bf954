"""What this machine offers. torch is imported late: it takes seconds, and a config error should not wait for it."""

import ctypes
import re
from contextlib import suppress
from pathlib import Path
from typing import overload

from regraft.config.schema import Dtype, Precision
from regraft.config.types import Auto
from regraft.errors import RegraftError
from regraft.models.gpus import gpu_problem
from regraft.processes.enclosure import VISIBLE_GPUS, enclosed_environment

_FIRST_WITH_BF16 = 8
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3  # from glibc's malloc.h


def gpu_count() -> int:
    """That this thread's child processes will see. A GPU that torch cannot use is an error."""
    if own := enclosed_environment().get(VISIBLE_GPUS):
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


def keep_freed_memory() -> None:
    """Left alone, glibc hands each step's activations back to the kernel, and the next step faults them in again."""
    with suppress(AttributeError):  # another C library
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_MMAP_THRESHOLD, 32 * 2**20)  # its highest; larger blocks are still returned at once
        mallopt(_M_TRIM_THRESHOLD, 2**31 - 1)


def is_amd() -> bool:
    return "AuthenticAMD" in _processor()


def _processor() -> str:
    with suppress(OSError):
        return Path("/proc/cpuinfo").read_text()
    return ""


@overload
def resolve_precision(precision: Precision | Auto) -> Precision: ...
@overload
def resolve_precision(precision: Dtype | Auto) -> Dtype: ...
def resolve_precision(precision: Dtype | Auto) -> Dtype:
    return best_precision() if precision == "auto" else precision


def best_precision() -> Precision:
    """By the GPUs' generation, which can be read without taking any of their memory."""
    import torch

    generations = [torch.cuda.get_device_capability(number)[0] for number in range(gpu_count())]
    return "bf16" if min(generations, default=0) >= _FIRST_WITH_BF16 else "fp32"
