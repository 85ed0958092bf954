"""Running under torchrun or srun, which start the command once for each rank.

Rank 0 runs the flow. The others wait, and each lends it a child whenever it trains.
"""

import ipaddress
import os
import socket
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass, replace
from pathlib import Path

from regraft.errors import InputError
from regraft.home import home
from regraft.processes import follower
from regraft.processes.meeting import Meeting, gloo_interface, hold_meeting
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
    meeting: Meeting | None = None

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
    def invitation_file(self) -> Path:
        return home("meetings") / f"{self.job}.json"

    def follow(self) -> None:
        """Returns when the flow has ended."""
        invitation, connection = follower.await_invitation(self.invitation_file)
        with suppress(ConnectionError):
            while follower.lend_child(invitation, connection, self.place):
                connection = follower.connect(invitation)

    @contextmanager
    def ranks(self, environment: Mapping[str, str]) -> Iterator[list[Process]]:
        assert self.meeting
        with self.meeting.children(range(1, self.size), environment) as others:
            yield [
                start_child({**gloo_interface(self.meeting.invitation.address), **environment, **self.place}),
                *others,
            ]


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
    with hold_meeting(allocation.invitation_file, _own_address(allocation)) as meeting:
        token = _current.set(replace(allocation, meeting=meeting))
        try:
            yield
        finally:
            _current.reset(token)


def _read(launcher: str, job: tuple[str, ...], place: tuple[str, ...], local_size: int) -> Allocation:
    numbers = {name: os.environ[source] for name, source in zip(_PLACE, place, strict=True)}
    name = digest([os.environ.get(variable) for variable in (*job, "MASTER_ADDR")])[:16]
    return Allocation(launcher, name, numbers | {"LOCAL_SIZE": str(local_size)})


def _own_address(allocation: Allocation) -> str:
    if allocation.local_size == allocation.size:
        return "127.0.0.1"
    name = os.environ.get("MASTER_ADDR") or socket.gethostname()
    with suppress(OSError):
        if not ipaddress.ip_address(address := socket.gethostbyname(name)).is_loopback:
            return address
    raise InputError(f"Other machines cannot reach this one as '{name}'. Set MASTER_ADDR to rank 0's IP address.")
