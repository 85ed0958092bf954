"""A process's place among the others."""

import os
import socket
from dataclasses import dataclass
from datetime import timedelta
from typing import TypeVar

import psutil
import torch
from torch import distributed
from torch.distributed import FileStore  # type: ignore[attr-defined]

from regraft.errors import InputError
from regraft.system.hardware import free_under_limits, gpu_count, main_memory, peak_resident
from regraft.training.launch import RENDEZVOUS

Item = TypeVar("Item")


@dataclass(frozen=True)
class World:
    rank: int
    size: int
    device: torch.device

    @classmethod
    def join(cls, stall_minutes: float) -> "World":
        rank, size, device = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"]), torch.device("cpu")
        if gpus := gpu_count():
            # Slurm can show each task its own GPU alone. DeepSpeed, too, takes the device from this variable.
            os.environ["LOCAL_RANK"] = str(int(os.environ["LOCAL_RANK"]) % gpus)
            device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
            torch.cuda.set_device(device)
        if not distributed.is_initialized():
            # A file, because torch's TCP store listens on every interface.
            meeting = f"file://{os.environ[RENDEZVOUS]}"
            # The flow is to notice a hang first: it can say where each process stands, and it tries again.
            timeout = timedelta(minutes=2 * stall_minutes)
            if gpus and size > 1:
                _require_own_gpu(rank, size, str(torch.cuda.get_device_properties(device).uuid), timeout)
            distributed.init_process_group("nccl" if gpus else "gloo", meeting, timeout, size, rank)
        return cls(rank, size, device)

    @property
    def is_first(self) -> bool:
        return self.rank == 0

    def total(self, value: torch.Tensor | float) -> float:
        """The sum over all processes."""
        return self._reduced(value, distributed.ReduceOp.SUM)

    def sum_in_place(self, tensor: torch.Tensor) -> torch.Tensor:
        if self.size > 1:
            distributed.all_reduce(tensor)
        return tensor

    def gathered(self, own: Item) -> list[Item]:
        """Each process's, in their order."""
        found = [own] * self.size
        if self.size > 1:
            distributed.all_gather_object(found, own)
        return found

    def least(self, value: float) -> float:
        return self._reduced(value, distributed.ReduceOp.MIN)

    def any(self, condition: bool) -> bool:
        return self.total(float(condition)) > 0

    def device_memory(self) -> float:
        """In bytes, for the process that has least. Processes on one CPU divide its memory."""
        if self.device.type == "cuda":
            return self.least(torch.cuda.get_device_properties(self.device).total_memory)
        return self.least(main_memory() / _processes_on_this_machine())

    def free_memory(self) -> float:
        if self.device.type == "cuda":
            torch.cuda.empty_cache()
            return self.least(torch.cuda.mem_get_info(self.device)[0])
        ranks = _processes_on_this_machine()
        own_share = main_memory() / ranks - self.memory_in_use()
        return self.least(min(own_share, psutil.virtual_memory().available / ranks, free_under_limits()))

    def memory_in_use(self) -> int:
        if self.device.type == "cuda":
            return torch.cuda.memory_allocated(self.device)
        return int(psutil.Process().memory_info().rss)

    def peak_memory(self) -> int:
        if self.device.type == "cuda":
            return torch.cuda.max_memory_allocated(self.device)
        return peak_resident()

    def _reduced(self, value: torch.Tensor | float, operation: distributed.ReduceOp.RedOpType) -> float:
        if self.size == 1:
            return float(value)
        reduced = torch.as_tensor(value, dtype=torch.float64, device=self.device).clone()
        distributed.all_reduce(reduced, operation)
        return reduced.item()


def _require_own_gpu(rank: int, size: int, gpu: str, timeout: timedelta) -> None:
    """By identity, since each process numbers the GPUs that it sees from 0. NCCL would fail later, and obscurely."""
    store = FileStore(f"{os.environ[RENDEZVOUS]}-gpus")
    store.set_timeout(timeout)
    store.set(str(rank), gpu)
    sharing = [other for other in range(size) if store.get(str(other)).decode() == gpu]
    if len(sharing) > 1:
        raise InputError(
            f"{socket.gethostname()} has more training processes than GPUs: numbers {sharing[0]} and {sharing[1]} "
            "would share one. Lower the hostfile's slots, or the launcher's tasks per machine, to the number of GPUs."
        )


def _processes_on_this_machine() -> int:
    return int(os.environ["LOCAL_SIZE"])
