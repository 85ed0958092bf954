"""What this machine offers. torch is imported late: it takes seconds, and a config error should not wait for it."""

from contextlib import suppress
from pathlib import Path

import psutil

from regraft.config.schema import Precision

_GROUP = Path("/sys/fs/cgroup")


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


def is_amd() -> bool:
    with suppress(OSError):
        return "AuthenticAMD" in Path("/proc/cpuinfo").read_text()
    return False


def best_precision() -> Precision:
    """This may open the GPU, so it is not for the flow's own process."""
    import torch

    return "bf16" if torch.cuda.is_available() and torch.cuda.is_bf16_supported(including_emulation=False) else "fp32"
