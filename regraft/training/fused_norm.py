"""RMS normalisation for the CPU, which passes over memory less often than autograd, and keeps less."""

from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor

from regraft.models.blocks import Forward, replaced_forwards
from regraft.models.loading import Model


def fused_norms(model: Model) -> AbstractContextManager[None]:
    return replaced_forwards(filter(_can_fuse, model.modules()), _fused)


def _can_fuse(layer: Any) -> bool:
    """Llama's layer and its copies. Gemma's adds one to its weight, and has another name for its epsilon."""
    if not type(layer).__name__.endswith("RMSNorm") or not hasattr(layer, "variance_epsilon"):
        return False
    weight = getattr(layer, "weight", None)
    return weight is not None and weight.is_cpu and weight.dtype == torch.float32 and not weight.requires_grad


def _fused(layer: Any) -> Forward:
    return lambda inputs: _Norm.apply(inputs, layer.weight, layer.variance_epsilon)  # type: ignore[no-untyped-call]


class _Norm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, inputs: Tensor, weight: Tensor, epsilon: float) -> Tensor:
        lengths: Tensor = torch.linalg.vector_norm(inputs, dim=-1, keepdim=True)
        factors = lengths.square_().div_(inputs.shape[-1]).add_(epsilon).rsqrt_()
        ctx.save_for_backward(inputs, factors, weight)
        return (inputs * factors).mul_(weight)

    @staticmethod
    def backward(ctx: Any, of_output: Tensor) -> tuple[Tensor | None, ...]:
        inputs, factors, weight = ctx.saved_tensors
        of_normed = of_output * weight
        along_inputs = (of_normed * inputs).mean(-1, keepdim=True).mul_(factors.square())
        return of_normed.addcmul_(inputs, along_inputs, value=-1).mul_(factors), None, None
