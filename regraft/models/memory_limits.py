"""How much main memory this process may have, and has had. A container, Slurm or `ulimit` can each set a limit."""

import math
import resource
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import psutil

_GROUPS, _OWN = Path("/sys/fs/cgroup"), Path("/proc/self")
_COUNTED_BY = {resource.RLIMIT_AS: "VmSize", resource.RLIMIT_DATA: "VmData"}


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


def room_under_limits() -> float:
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
