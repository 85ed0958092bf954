"""ZeRO-3 for the frozen base: each rank keeps a slice of every weight, and gathers one block at a time.

The base has an engine of its own, without an optimizer. The adapter is hidden from it, and so is trained by the same
code at every stage.
"""

from collections.abc import Callable
from typing import Any

import deepspeed
import torch
from torch import nn

from regraft.models.blocks import find_blocks
from regraft.models.mapped import MappedModel, move_buffers
from regraft.training.startup import initialize
from regraft.training.world import World


def shard_base(mapped: MappedModel, config: dict[str, Any], dtype: torch.dtype, world: World) -> Callable[[], None]:
    """Returns a function that releases whatever a pass has left gathered."""
    model = mapped.model
    zero = {key: value for key, value in config["zero_optimization"].items() if key != "offload_optimizer"}
    config = config | {"zero_optimization": zero, "bf16": {"enabled": dtype == torch.bfloat16}}
    _hide_trainable(model)
    for block in find_blocks(model):
        # Gathered whole: ranks choose different experts, and some layers' weights are read without a call.
        deepspeed.utils.set_z3_leaf_module(block, True)
    deepspeed.init_distributed()
    _partition(mapped, config, dtype, world)
    move_buffers(model, world.device)
    buffers = [(module, dict(module._buffers)) for module in model.modules()]
    engine = initialize(model, None, config)
    for module, own in buffers:  # DeepSpeed may round them to bf16, rotary frequencies included.
        module._buffers.update(own)
    return engine.optimizer.partition_all_parameters  # type: ignore[no-any-return]


def _hide_trainable(model: nn.Module) -> None:
    """They stay attributes of their modules, but are no longer listed among the parameters."""
    for module in model.modules():
        for name, parameter in list(module._parameters.items()):
            if parameter is not None and parameter.requires_grad:
                module.__dict__[name] = module._parameters.pop(name)


def _partition(mapped: MappedModel, config: dict[str, Any], dtype: torch.dtype, world: World) -> None:
    """One weight at a time, so that no rank ever holds more than its slices and that one."""
    first, *others = mapped.model.parameters()
    mapped.fetch([first], world.device)
    deepspeed.zero.Init(module=nn.ParameterList([first]), config_dict_or_path=config, dtype=dtype)
    for weight in others:
        mapped.fetch([weight], world.device)
        first.convert_to_zero_parameters(param_list=[weight])
