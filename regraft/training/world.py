"""A rank's place among the others."""

import os
import resource
from dataclasses import dataclass

import torch
from torch import distributed

from regraft.training.launch import RENDEZVOUS
from regraft.training.setup import Device


@dataclass(frozen=True)
class World:
    rank: int
    size: int
    device: torch.device

    @classmethod
    def join(cls, kind: Device) -> "World":
        rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"])) if kind == "cuda" else torch.device("cpu")
        if kind == "cuda":
            torch.cuda.set_device(device)
        if not distributed.is_initialized():
            # A file, because torch's TCP store listens on every interface.
            meeting = f"file://{os.environ[RENDEZVOUS]}"
            distributed.init_process_group("nccl" if kind == "cuda" else "gloo", meeting, rank=rank, world_size=size)
        return cls(rank, size, device)

    @property
    def is_first(self) -> bool:
        return self.rank == 0

    def total(self, value: torch.Tensor | float) -> float:
        """The sum over all ranks."""
        summed = torch.as_tensor(value, dtype=torch.float64, device=self.device).clone()
        distributed.all_reduce(summed)
        return summed.item()

    def any(self, condition: bool) -> bool:
        return self.total(float(condition)) > 0

    def peak_memory(self) -> int:
        if self.device.type == "cuda":
            return torch.cuda.max_memory_allocated(self.device)
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
