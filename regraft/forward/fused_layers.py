"""LoRA layers and RMS normalisation that pass over memory less often than PEFT's and autograd's do."""

from contextlib import AbstractContextManager, ExitStack
from typing import Any

import torch
from peft.tuners import lora
from torch import Tensor, nn
from torch.nn import functional
from transformers.pytorch_utils import Conv1D

from regraft.forward.matmul import matmul, updated_matmul
from regraft.models.loading import Forward, Model, replace_classes, replaced_forwards, text_blocks


def fused_lora(model: Model) -> ExitStack:
    return replace_classes(filter(_can_fuse, model.modules()), lambda own: _FusedLinear)


def fuses_every_matrix(model: Model) -> bool:
    """Of a sharded model's blocks. Autograd keeps views of any other, which ZeRO-3 then cannot release."""
    fused = {layer.base_layer.weight for layer in filter(_can_fuse, model.modules())}
    weights: list[Any] = [weight for block in text_blocks(model) for weight in block.parameters()]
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
        narrow = matmul(inputs, down.T)
        ctx.save_for_backward(inputs, narrow, down, up, weight)
        ctx.scale, ctx.is_transposed = scale, is_transposed
        return updated_matmul(inputs, weight if is_transposed else weight.T, narrow, up.T, scale, bias)

    @staticmethod
    def backward(ctx: Any, of_output: Tensor) -> tuple[Tensor | None, ...]:
        inputs, narrow, down, up, weight = ctx.saved_tensors
        of_narrow, of_inputs = matmul(of_output, up), None
        if ctx.needs_input_grad[0]:
            of_inputs = updated_matmul(of_output, weight.T if ctx.is_transposed else weight, of_narrow, down, ctx.scale)
        of_down, of_up = matmul(of_narrow.T, inputs), matmul(narrow.T, of_output).T
        return of_inputs, of_down.mul_(ctx.scale), of_up.mul_(ctx.scale), None, None, None, None


def fused_norms(model: Model) -> AbstractContextManager[None]:
    return replaced_forwards(filter(_can_fuse_norm, model.modules()), _fused)


def _can_fuse_norm(layer: Any) -> bool:
    """Llama's layer and its copies. Gemma's adds one to its weight, and has another name for its epsilon."""
    if not type(layer).__name__.endswith("RMSNorm") or not hasattr(layer, "variance_epsilon"):
        return False
    weight = getattr(layer, "weight", None)
    return weight is not None and weight.dtype != torch.float16 and not weight.requires_grad


def _fused(layer: Any) -> Forward:
    if layer.weight.is_cuda:  # Only there does torch have one kernel for it.
        return lambda inputs: functional.rms_norm(inputs, inputs.shape[-1:], layer.weight, layer.variance_epsilon)
    return lambda inputs: _Norm.apply(inputs, layer.weight, layer.variance_epsilon)  # type: ignore[no-untyped-call]


class _Norm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, inputs: Tensor, weight: Tensor, epsilon: float) -> Tensor:
        lengths: Tensor = torch.linalg.vector_norm(exact := inputs.float(), dim=-1, keepdim=True)
        factors = lengths.square_().div_(inputs.shape[-1]).add_(epsilon).rsqrt_()
        ctx.save_for_backward(inputs, factors, weight)
        return (exact * factors).to(inputs.dtype).mul_(weight)

    @staticmethod
    def backward(ctx: Any, of_output: Tensor) -> tuple[Tensor | None, ...]:
        inputs, factors, weight = ctx.saved_tensors
        of_normed, exact = (of_output * weight).float(), inputs.float()
        along_inputs = (of_normed * exact).mean(-1, keepdim=True).mul_(factors.square())
        return of_normed.addcmul_(exact, along_inputs, value=-1).mul_(factors).to(inputs.dtype), None, None
