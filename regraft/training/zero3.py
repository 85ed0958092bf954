"""ZeRO-3 for the frozen base: each process keeps a slice of every weight, and gathers one block at a time.

The base has an engine of its own, without an optimizer. The adapter is hidden from it, and so is trained by the same
code at every stage. Full fine-tuning partitions its model in the same way.
"""

import logging
import math
from collections.abc import Callable
from typing import Any

import deepspeed
import torch
from torch import nn

from regraft.models.loading import MappedModel, find_blocks, move_buffers
from regraft.models.multimodal import towers
from regraft.training.deepspeed import initialize
from regraft.training.distributed import World

log = logging.getLogger(__name__)

_BLOCKS_IN_FLIGHT, _TABLES = 2, 2


def shard_base(mapped: MappedModel, config: dict[str, Any], dtype: torch.dtype, world: World) -> Callable[[], None]:
    """Returns a function that releases whatever a pass has left gathered."""
    zero = {key: value for key, value in config["zero_optimization"].items() if key != "offload_optimizer"}
    _hide_trainable(mapped.model)
    config = partition(mapped, config | {"zero_optimization": zero}, dtype, world)
    engine = initialize_with_own_buffers(mapped.model, None, config)
    return engine.optimizer.partition_all_parameters  # type: ignore[no-any-return]


def keep_towers_whole(mapped: MappedModel, device: torch.device) -> None:
    """Hides them from DeepSpeed. Processes encode different numbers of images, so they cannot gather together."""
    for outer, _, name in (tower.rpartition(".") for tower in towers(mapped.model)):
        parent = mapped.model.get_submodule(outer)
        tower = vars(parent)[name] = parent._modules.pop(name)
        mapped.fetch((weight for weight in tower.parameters() if not weight.requires_grad), device)
        move_buffers(tower, device)


def partition(mapped: MappedModel, config: dict[str, Any], dtype: torch.dtype, world: World) -> dict[str, Any]:
    """Returns the config for the model's engine."""
    model, zero = mapped.model, dict(config["zero_optimization"])
    if zero.get("offload_param", {}).get("device") == "nvme":
        zero["offload_param"] = _with_enough_buffers(zero["offload_param"], model, world.size)
        # A weight that stays gathered, for reuse or ahead of its turn, holds on to its buffer.
        zero |= {"stage3_max_reuse_distance": 0, "stage3_prefetch_bucket_size": 0}
    config = config | {"zero_optimization": zero, "bf16": {"enabled": dtype == torch.bfloat16}}
    for block in find_blocks(model):
        # Gathered whole: processes choose different experts, and some layers' weights are read without a call.
        deepspeed.utils.set_z3_leaf_module(block, True)
    deepspeed.init_distributed()
    _partition(mapped, config, dtype, world)
    move_buffers(model, world.device)
    return config


def initialize_with_own_buffers(model: nn.Module, adam: torch.optim.Optimizer | None, config: dict[str, Any]) -> Any:
    buffers = [(module, dict(module._buffers)) for module in model.modules()]
    engine = initialize(model, adam, config)
    for module, own in buffers:  # DeepSpeed may round them to bf16, rotary frequencies included.
        module._buffers.update(own)
    return engine


def _with_enough_buffers(offload: dict[str, Any], model: nn.Module, ranks: int) -> dict[str, Any]:
    """A buffer holds one weight's slice. A block is read whole, and may be before the last one is released."""
    blocks = [list(block.parameters()) for block in find_blocks(model)]
    needed = {
        "buffer_size": math.ceil(max(weight.numel() for weight in model.parameters()) / ranks),
        "buffer_count": _BLOCKS_IN_FLIGHT * max(sum(weight.ndim > 1 for weight in block) for block in blocks) + _TABLES,
    }
    buffers = {key: max(least, int(offload.get(key, 0))) for key, least in needed.items()}
    log.info("The base is read from NVMe through %(buffer_count)d buffers of %(buffer_size)d weights.", buffers)
    return offload | buffers


def _hide_trainable(model: nn.Module) -> None:
    """They stay attributes of their modules, but are no longer listed among the parameters."""
    for module in model.modules():
        for name, parameter in list(module._parameters.items()):
            if parameter is not None and parameter.requires_grad:
                module.__dict__[name] = module._parameters.pop(name)


def _partition(mapped: MappedModel, config: dict[str, Any], dtype: torch.dtype, world: World) -> None:
    """One weight at a time, so that no process ever holds more than its slices and that one."""
    first, *others = mapped.model.parameters()
    mapped.fetch([first], world.device)
    deepspeed.zero.Init(module=nn.ParameterList([first]), config_dict_or_path=config, dtype=dtype)
    for weight in others:
        mapped.fetch([weight], world.device)
        first.convert_to_zero_parameters(param_list=[weight])
