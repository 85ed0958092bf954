"""How a plan is carried out. These settings change speed, never the experiment."""

import logging
from pathlib import Path
from typing import Any

from regraft.config.schema import TrainConfig
from regraft.config.types import Auto
from regraft.errors import InputError
from regraft.home import home
from regraft.models.machine import gpu_count
from regraft.models.optional import require_bitsandbytes
from regraft.processes.allocation import Allocation, current_allocation, unused_nodes
from regraft.processes.hostfile import read_hostfile
from regraft.records import Record
from regraft.training.deepspeed_config import deepspeed_config, is_stage_open
from regraft.training.plan import Plan

log = logging.getLogger(__name__)


class Setup(Record):
    """What is "auto" here depends on the device's memory, and is left to the ranks."""

    ranks: int
    hosts: dict[str, int]
    """The hostfile's slots by host. Empty without one."""
    micro_batch_tokens: int | Auto
    activation_checkpointing: bool | Auto
    compile: bool | Auto
    compile_cache: Path
    fast_path: bool
    deepspeed: dict[str, Any]
    may_shard: bool
    """Whether the ranks may go over to stage 3 if the base does not fit."""
    save_every: int
    save_every_minutes: float
    keep_checkpoints: int
    stall_minutes: float

    @property
    def zero(self) -> int:
        return int(self.deepspeed["zero_optimization"]["stage"])

    def sharded(self, offload: bool) -> "Setup":
        """At stage 3. With `offload`, the base's shards wait in main memory."""
        offloading = {"offload_param": {"device": "cpu", "pin_memory": True}} if offload else {}
        zero = offloading | self.deepspeed["zero_optimization"] | {"stage": 3}
        return self.model_copy(update={"deepspeed": self.deepspeed | {"zero_optimization": zero}, "may_shard": False})


class Settled(Record):
    """What the ranks settled on."""

    zero: int = 0
    fast_path: bool = False
    plain_because: str | None = None
    compiled: bool = False
    micro_batch_tokens: int | None = None
    activation_checkpointing: bool = False

    def in_words(self) -> str:
        extras = {"compiled": self.compiled, "activation checkpointing": self.activation_checkpointing}
        sizes = [f"ZeRO stage {self.zero}", f"micro-batches of {self.micro_batch_tokens:,} tokens"]
        return ", ".join(["the fast path" if self.fast_path else "the plain path", *sizes, *filter(extras.get, extras)])


def make_setup(train: TrainConfig, plan: Plan, is_quantized: bool) -> Setup:
    hosts = read_hostfile(train.hostfile) if train.hostfile else {}
    ranks = _count_ranks(train, hosts)
    setup = Setup(
        **train.model_dump(include=set(Setup.model_fields) - {"ranks", "deepspeed"}),
        ranks=ranks,
        hosts=hosts,
        compile_cache=home("cache", "compiled") / "inductor",
        deepspeed=deepspeed_config(train, plan, ranks),
        may_shard=is_stage_open(train) and not is_quantized,
    )
    if is_quantized:
        require_bitsandbytes()
    _refuse_under_stage_3(setup, is_quantized)
    return setup


def _count_ranks(train: TrainConfig, hosts: dict[str, int]) -> int:
    allocation = current_allocation()
    if allocation and hosts:
        raise InputError(f"train.hostfile is set, but {allocation.launcher} has placed the ranks. Use one of the two.")
    if placed := allocation.size if allocation else sum(hosts.values()):
        if train.ranks not in ("auto", placed):
            origin = allocation.launcher if allocation else "train.hostfile"
            raise InputError(f"train.ranks is {train.ranks}, but {origin} gives {placed}. Leave it on auto.")
        if allocation:
            _require_a_gpu_each(allocation, gpu_count())
        return placed
    if idle := unused_nodes():
        log.warning("Training leaves %d of the Slurm job's machines idle. Start it with srun, one task a GPU.", idle)
    gpus = gpu_count()
    ranks = (gpus or 1) if train.ranks == "auto" else train.ranks
    if 0 < gpus < ranks:
        raise InputError(f"train.ranks is {ranks}, but the number of visible GPUs is {gpus}. Lower it, or use auto.")
    return ranks


def _require_a_gpu_each(allocation: Allocation, gpus: int) -> None:
    """Slurm can show each task only some of the GPUs. That case, and other machines, are left to the ranks."""
    launcher, tasks = allocation.launcher, allocation.local_size
    if tasks < gpus:
        log.warning("Training leaves GPUs idle. Have %s start one task for each.", launcher)
    elif 0 < gpus < tasks and launcher != "srun":
        raise InputError(
            f"{launcher} started {tasks} tasks on this machine, but the number of visible GPUs is {gpus}. "
            "Start one task for each GPU."
        )


def _refuse_under_stage_3(setup: Setup, is_quantized: bool) -> None:
    if setup.zero == 3 and is_quantized:
        raise InputError("model.quantization: ZeRO stage 3 cannot shard a 4-bit base. Use stage 0 to 2, or remove it.")
    if setup.zero == 3 and setup.compile is True:
        raise InputError("train.compile: blocks cannot be compiled under ZeRO stage 3. Leave it on auto.")
