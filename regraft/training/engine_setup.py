"""How a plan is carried out: processes, engine settings and DeepSpeed's JSON. These change speed, never results."""

import difflib
import logging
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any

from regraft.config.schema.training import TrainConfig
from regraft.config.schema.types import Auto
from regraft.config.search_space import refuse_lists
from regraft.errors import InputError, suggest
from regraft.records import ABSENT_IF_NONE, Record
from regraft.system.folders import home
from regraft.system.hardware import gpu_count, require_bitsandbytes
from regraft.system.launchers import Allocation, current_allocation, read_hostfile, unused_nodes
from regraft.training.schedule import Plan

log = logging.getLogger(__name__)

# regraft does these jobs itself, the same way on every engine. The user's JSON may repeat a value, not change it.
_TAKEN_OVER = {
    "optimizer": "train.lr, train.betas, train.eps and train.weight_decay",
    "scheduler": "train.schedule and train.warmup_steps",
    "bf16": "train.precision",
    "bfloat16": "train.precision",
    "fp16": "train.precision",
    "amp": "train.precision",
    "torch_autocast": "train.precision",
    "gradient_clipping": "train.max_grad_norm",
    "train_batch_size": "train.batch_size",
    "train_micro_batch_size_per_gpu": "train.micro_batch_tokens",
    "gradient_accumulation_steps": "train.micro_batch_tokens",
    "managed_gradient_accumulation": "train.micro_batch_tokens",
}


class EngineSetup(Record):
    """What is "auto" here depends on the device's memory, and is left to the processes."""

    ranks: int
    hosts: dict[str, int]
    """The hostfile's slots by host. Empty without one."""
    micro_batch_tokens: int | Auto
    activation_checkpointing: bool | Auto
    compile: bool | Auto
    compile_cache: Path
    cuda_graphs: bool
    fast_path: bool
    deepspeed: dict[str, Any]
    may_shard: bool
    """Whether the processes may go over to stage 3 if the base does not fit."""
    save_every: int
    save_every_minutes: float
    keep_checkpoints: int
    stall_minutes: float

    @property
    def zero(self) -> int:
        return int(self.deepspeed["zero_optimization"]["stage"])

    def sharded(self, offload: bool, offload_optimizer: bool = False) -> "EngineSetup":
        """At stage 3. With `offload`, the base's shards wait in main memory."""
        wanted = {"offload_param": offload, "offload_optimizer": offload_optimizer}
        offloading = {part: {"device": "cpu", "pin_memory": True} for part in wanted if wanted[part]}
        zero = offloading | self.deepspeed["zero_optimization"] | {"stage": 3}
        return self.model_copy(update={"deepspeed": self.deepspeed | {"zero_optimization": zero}, "may_shard": False})


class EngineSettings(Record):
    """What the processes settled on."""

    zero: int = 0
    fast_path: bool = False
    plain_because: str | None = None
    padded_because: Annotated[str | None, ABSENT_IF_NONE] = None
    """Why the fast path takes no packs."""
    compiled: bool = False
    cuda_graphs: bool = False
    micro_batch_tokens: int | None = None
    activation_checkpointing: bool = False

    @property
    def takes_packs(self) -> bool:
        return self.fast_path and not self.padded_because

    def in_words(self) -> str:
        extras = {
            "padded rows": self.padded_because,
            "compiled": self.compiled,
            "CUDA graphs": self.cuda_graphs,
            "activation checkpointing": self.activation_checkpointing,
        }
        sizes = [f"ZeRO stage {self.zero}", f"micro-batches of {self.micro_batch_tokens:,} tokens"]
        return ", ".join(["the fast path" if self.fast_path else "the plain path", *sizes, *filter(extras.get, extras)])


def make_setup(train: TrainConfig, plan: Plan, is_quantized: bool) -> EngineSetup:
    hosts = read_hostfile(train.hostfile) if train.hostfile else {}
    ranks = _count_processes(train, hosts)
    setup = EngineSetup(
        **train.model_dump(include=set(EngineSetup.model_fields) - {"ranks", "deepspeed"}),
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


def _count_processes(train: TrainConfig, hosts: dict[str, int]) -> int:
    allocation = current_allocation()
    if allocation and hosts:
        raise InputError(
            f"train.hostfile is set, but {allocation.launcher} has placed the processes. Use one of the two."
        )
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
    """Slurm can show each task only some of the GPUs. That case, and other machines, are left to the processes."""
    launcher, tasks = allocation.launcher, allocation.local_size
    if tasks < gpus:
        log.warning("Training leaves GPUs idle. Have %s start one task for each.", launcher)
    elif 0 < gpus < tasks and launcher != "srun":
        raise InputError(
            f"{launcher} started {tasks} tasks on this machine, but the number of visible GPUs is {gpus}. "
            "Start one task for each GPU."
        )


def _refuse_under_stage_3(setup: EngineSetup, is_quantized: bool) -> None:
    if setup.zero == 3 and is_quantized:
        raise InputError("model.quantization: ZeRO stage 3 cannot shard a 4-bit base. Use stage 0 to 2, or remove it.")
    if setup.zero == 3 and setup.compile is True:
        raise InputError("train.compile: blocks cannot be compiled under ZeRO stage 3. Leave it on auto.")


def deepspeed_config(train: TrainConfig, plan: Plan, ranks: int) -> dict[str, Any]:
    given = _without_auto(train.deepspeed or {})
    refuse_lists(given)
    _refuse_misspellings(given)
    _refuse_contradictions(given, plan)
    zero = given.get("zero_optimization", {})
    if not isinstance(zero, dict):
        raise InputError("train.deepspeed: zero_optimization must be a mapping, such as {stage: 2}.")
    return {
        "steps_per_print": 2**62,
        "zero_force_ds_cpu_optimizer": False,  # DeepSpeed's own optimizers take a minute to compile
        **{key: value for key, value in given.items() if key not in _TAKEN_OVER},
        # The engine is handed one gradient a step, already summed over the micro-batches.
        "train_micro_batch_size_per_gpu": 1,
        "gradient_accumulation_steps": 1,
        "gradient_clipping": plan.max_grad_norm,
        "zero_optimization": {**zero, "stage": _stage(train, zero, ranks)},
    }


def is_stage_open(train: TrainConfig) -> bool:
    return train.zero == "auto" and "stage" not in _without_auto(train.deepspeed or {}).get("zero_optimization", {})


def idle_offload(train: TrainConfig) -> str | None:
    """What is wrong, if the settings ask for an offload that their stage would ignore."""
    zero = _without_auto(train.deepspeed or {}).get("zero_optimization", {})
    (least, offload), stage = _least_stage(zero), zero.get("stage", train.zero)
    if isinstance(stage, int) and stage < least:
        return f"{offload} has no effect at ZeRO stage {stage}. It needs stage {least}."
    return None


def offloads(zero: dict[str, Any], offload: str) -> bool:
    return _device(zero, offload) != "none"


def _stage(train: TrainConfig, zero: dict[str, Any], ranks: int) -> int:
    least, _ = _least_stage(zero)
    automatic = max(least, 2 if ranks > 1 or least else 0)
    stage = zero.get("stage", automatic if train.zero == "auto" else train.zero)
    if train.zero not in ("auto", stage):
        raise InputError(f"train.zero is {train.zero}, but train.deepspeed asks for stage {stage}. Remove one.")
    if stage not in (0, 1, 2, 3):
        raise InputError(f"train.deepspeed: there is no ZeRO stage {stage}. Use 0, 1, 2 or 3.")
    if problem := idle_offload(train):
        log.warning("train.deepspeed: %s", problem)
    elif stage == 3:
        _require_nvme_paths(zero)
    return int(stage)


def _least_stage(zero: dict[str, Any]) -> tuple[int, str]:
    """Below it DeepSpeed would ignore the offload that is asked for, which is returned too."""
    if offloads(zero, "offload_param"):
        return 3, "offload_param"
    return {"none": 0, "nvme": 3}.get(_device(zero, "offload_optimizer"), 1), "offload_optimizer"


def _require_nvme_paths(zero: dict[str, Any]) -> None:
    for offload in ("offload_param", "offload_optimizer"):
        if _device(zero, offload) == "nvme" and not zero[offload].get("nvme_path"):
            raise InputError(f"train.deepspeed: {offload} to nvme has no nvme_path. Name a folder on a fast disk.")


def _device(zero: dict[str, Any], offload: str) -> str:
    return str(dict(_leaves(zero)).get(f"{offload}.device", "none"))


def _refuse_misspellings(given: dict[str, Any]) -> None:
    """DeepSpeed ignores a top-level key that it does not know."""
    known = ["zero_optimization", *_TAKEN_OVER]
    for key in given:
        if key not in known and difflib.get_close_matches(key, known, cutoff=0.85):
            raise InputError(f"train.deepspeed: unknown key '{key}'. {suggest(key, known)}")


def _refuse_contradictions(given: dict[str, Any], plan: Plan) -> None:
    agreeing: dict[str, list[Any]] = {
        "optimizer.type": ["AdamW", "adamw", "Adam", "adam"],
        "optimizer.params.lr": [plan.lr],
        "optimizer.params.betas": [list(plan.betas)],
        "optimizer.params.eps": [plan.eps],
        "optimizer.params.weight_decay": [plan.weight_decay],
        "bf16.enabled": [plan.precision == "bf16"],
        "bfloat16.enabled": [plan.precision == "bf16"],
        "fp16.enabled": [False],
        "amp.enabled": [False],
        "torch_autocast.enabled": [False],
        "gradient_clipping": [plan.max_grad_norm],
        "train_batch_size": [plan.batch_size],
    }
    for key, value in _leaves(given):
        section = key.partition(".")[0]
        is_idle = section in ("fp16", "amp", "torch_autocast") and key != f"{section}.enabled"
        if section in _TAKEN_OVER and not is_idle and value not in agreeing.get(key, []):
            raise InputError(
                f"train.deepspeed: {key} is {value!r}, but regraft takes that from {_TAKEN_OVER[section]}. "
                'Set it there, and remove it here or make it "auto".'
            )


def _without_auto(settings: dict[str, Any]) -> dict[str, Any]:
    """Drops "auto" and null, which leaves those keys to regraft or to DeepSpeed's defaults."""
    kept = {key: value for key, value in settings.items() if value not in ("auto", None)}
    return {key: _without_auto(value) if isinstance(value, dict) else value for key, value in kept.items()}


def _leaves(settings: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in settings.items():
        yield from _leaves(value, f"{prefix}{key}.") if isinstance(value, dict) else [(prefix + key, value)]
