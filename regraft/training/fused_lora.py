"""A LoRA layer whose update is added inside the matrix products, where PEFT makes three more passes over memory."""

from contextlib import ExitStack
from typing import Any

import torch
from peft.tuners import lora
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from regraft.models.blocks import find_blocks, replace_classes
from regraft.models.loading import Model
from regraft.models.products import product


def fused_lora(model: Model) -> ExitStack:
    return replace_classes(filter(_can_fuse, model.modules()), lambda own: _FusedLinear)


def fuses_every_matrix(model: Model) -> bool:
    """Of a sharded model's blocks. Autograd keeps views of any other, which ZeRO-3 then cannot release."""
    fused = {layer.base_layer.weight for layer in filter(_can_fuse, model.modules())}
    weights: list[Any] = [weight for block in find_blocks(model) for weight in block.parameters()]
    return all(weight in fused for weight in weights if len(weight.ds_shape) > 1)


def _can_fuse(layer: Any) -> bool:
    if type(layer) is not lora.Linear or type(layer.base_layer) not in (nn.Linear, Conv1D):
        return False
    return not layer.lora_variant and isinstance(layer.lora_dropout["default"], nn.Identity)


class _FusedLinear(lora.Linear):
    def forward(self: Any, x: Tensor, *_: Any, **__: Any) -> Tensor:
        base, down, up = self.base_layer, self.lora_A["default"].weight, self.lora_B["default"].weight
        flat, frozen = x.reshape(-1, x.shape[-1]), (base.weight, base.bias, isinstance(base, Conv1D))
        output: Tensor = _Lora.apply(flat, down, up, self.scaling["default"], *frozen)  # type: ignore[no-untyped-call]
        return output.view(*x.shape[:-1], output.shape[-1])


class _Lora(torch.autograd.Function):
    """It saves the base's parameter and no view of it, so that ZeRO-3 can release the weights between the passes."""

    @staticmethod
    def forward(
        ctx: Any,
        inputs: Tensor,
        down: Tensor,
        up: Tensor,
        scale: float,
        weight: Tensor,
        bias: Tensor | None,
        is_transposed: bool,
    ) -> Tensor:
        narrow = product(inputs, down.T).mul_(scale)
        ctx.save_for_backward(inputs, narrow, down, up, weight)
        ctx.scale, ctx.is_transposed = scale, is_transposed
        output = product(inputs, weight if is_transposed else weight.T, bias)
        return output.addmm_(narrow, up.T.contiguous())  # The copy costs less than a thin transposed product.

    @staticmethod
    def backward(ctx: Any, of_output: Tensor) -> tuple[Tensor | None, ...]:
        inputs, narrow, down, up, weight = ctx.saved_tensors
        of_narrow, of_inputs = product(of_output, up).mul_(ctx.scale), None
        if ctx.needs_input_grad[0]:
            of_inputs = product(of_output, weight.T if ctx.is_transposed else weight).addmm_(of_narrow, down)
        return of_inputs, product(of_narrow.T, inputs), product(narrow.T, of_output).T, None, None, None, None
