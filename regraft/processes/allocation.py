"""Running under torchrun or srun, which start the command once for each rank.

The first runs the flow, and the others follow its jobs.
"""

import ipaddress
import os
import socket
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from regraft.errors import InputError
from regraft.home import home
from regraft.processes.job_file import Follower, SharedFolder, gloo_interface
from regraft.processes.worker import Process, start_child
from regraft.records import digest

_PLACE = ("RANK", "LOCAL_RANK", "WORLD_SIZE")
_TORCHRUN_PLACE, _TORCHRUN_JOB = _PLACE, ("TORCHELASTIC_RUN_ID", "TORCHELASTIC_RESTART_COUNT", "MASTER_PORT")
_SLURM_PLACE, _SLURM_JOB = ("SLURM_PROCID", "SLURM_LOCALID", "SLURM_STEP_NUM_TASKS"), ("SLURM_JOB_ID", "SLURM_STEP_ID")


@dataclass(frozen=True)
class Allocation:
    launcher: str
    job: str
    place: dict[str, str]
    """This rank's variables, as torch and DeepSpeed name them."""
    folder: SharedFolder | None = None

    @property
    def size(self) -> int:
        return int(self.place["WORLD_SIZE"])

    @property
    def local_size(self) -> int:
        return int(self.place["LOCAL_SIZE"])

    @property
    def leads(self) -> bool:
        return self.place["RANK"] == "0"

    @property
    def path(self) -> Path:
        return home("jobs") / self.job

    def follow(self) -> None:
        """Returns when the flow has ended."""
        Follower(self.path, self.place).follow()

    @contextmanager
    def processes(self, request: dict[str, Any], environment: dict[str, str]) -> Iterator[list[Process]]:
        assert self.folder
        with self.folder.job(request, range(1, self.size), environment) as others:
            yield [start_child({**gloo_interface(self.folder.address), **environment, **self.place}), *others]


_current: ContextVar[Allocation | None] = ContextVar("allocation", default=None)
current_allocation = _current.get


def find_allocation() -> Allocation | None:
    """None unless this process is one of several that a launcher started."""
    if "TORCHELASTIC_RUN_ID" in os.environ:
        found = _read("torchrun", _TORCHRUN_JOB, _TORCHRUN_PLACE, int(os.environ["LOCAL_WORLD_SIZE"]))
    elif "SLURM_STEP_NUM_TASKS" in os.environ:
        on_each_node = -(-int(os.environ["SLURM_STEP_NUM_TASKS"]) // int(os.environ["SLURM_STEP_NUM_NODES"]))
        found = _read("srun", _SLURM_JOB, _SLURM_PLACE, on_each_node)
    else:
        return None
    return found if found.size > 1 else None


def unused_nodes() -> int:
    """In a Slurm batch script, a command without srun has only the first machine."""
    return int(os.environ.get("SLURM_JOB_NUM_NODES", "1")) - 1


@contextmanager
def leading(allocation: Allocation | None) -> Iterator[None]:
    if allocation is None:
        yield
        return
    with SharedFolder(allocation.path, _address_of_first_task(allocation)).beating() as folder:
        token = _current.set(replace(allocation, folder=folder))
        try:
            yield
        finally:
            _current.reset(token)


def _read(launcher: str, job: tuple[str, ...], place: tuple[str, ...], local_size: int) -> Allocation:
    numbers = {name: os.environ[source] for name, source in zip(_PLACE, place, strict=True)}
    name = digest([os.environ.get(variable) for variable in (*job, "MASTER_ADDR")])[:16]
    return Allocation(launcher, name, numbers | {"LOCAL_SIZE": str(local_size)})


def _address_of_first_task(allocation: Allocation) -> str:
    if allocation.local_size == allocation.size:
        return "127.0.0.1"
    name = os.environ.get("MASTER_ADDR") or socket.gethostname()
    with suppress(OSError):
        if not ipaddress.ip_address(address := socket.gethostbyname(name)).is_loopback:
            return address
    raise InputError(f"Other machines cannot reach this one as '{name}'. Set MASTER_ADDR to rank 0's IP address.")
