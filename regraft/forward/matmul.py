"""Matrix products by the faster of torch's two CPU libraries. Its default, MKL, can run at half speed on AMD's."""

import math
import os
from contextlib import ExitStack
from functools import reduce
from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from regraft.models.loading import replace_classes
from regraft.system.hardware import is_amd, main_memory

_PREFERS_ONEDNN = is_amd() and torch.backends.mkl.is_available() and torch.backends.mkldnn.is_available()
# oneDNN writes code for each new shape, which takes longer than a smaller product does.
_FEWEST_PRODUCTS = 2**22
# MKL leaves AMD's AVX-512 unused. Where there is none, it is the faster by a tenth or more on this many rows.
_ROWS_FOR_MKL = math.inf if torch.backends.cpu.get_cpu_capability() == "AVX512" else 512
_MOST_MEMORY_FOR_COPIES, _USUAL_ROWS = 0.1, 512
# torch and oneDNN each keep that code for 1,024 shapes. Few packs are equally long, so it is seldom used again, and it
# lies all over the heap, which then grows by gigabytes. One pass has a few dozen shapes.
for _cache in ("LRU_CACHE_CAPACITY", "ONEDNN_PRIMITIVE_CACHE_CAPACITY") if _PREFERS_ONEDNN else ():
    os.environ.setdefault(_cache, "64")


def matmul(left: Tensor, right: Tensor, bias: Tensor | None = None) -> Tensor:
    """`left @ right + bias`, without a gradient."""
    if _suits_onednn(left) and left.numel():
        if torch.compiler.is_compiling():
            return _opaque(left, right, bias)  # type: ignore[no-any-return]
        if left.numel() * right.shape[1] >= _FEWEST_PRODUCTS and len(left) < _ROWS_FOR_MKL:
            return _by_onednn(left, right, bias)
    return left @ right if bias is None else torch.addmm(bias, left, right)


def _suits_onednn(tensor: Tensor) -> bool:
    return _PREFERS_ONEDNN and tensor.is_cpu and tensor.dtype == torch.float32


def _by_onednn(left: Tensor, right: Tensor, bias: Tensor | None) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise.default(left, right.t(), bias, "none", [], "")  # type: ignore[no-any-return]


# The compiler takes oneDNN's own operator only with constant weights.
_opaque = torch.library.custom_op("regraft::matmul", _by_onednn, mutates_args=())
_opaque.register_fake(lambda left, right, _: left.new_empty((left.shape[0], right.shape[1])))


def updated_matmul(
    lefts: list[Tensor], rights: list[Tensor], narrow: Tensor, wide: Tensor, bias: Tensor | None = None
) -> Tensor:
    """The sum of each `left @ right`, the low-rank `narrow @ wide` and the bias, without a gradient."""
    return (_opaque_update if torch.compiler.is_compiling() else _updated)(lefts, rights, narrow, wide, bias)


def _updated(lefts: list[Tensor], rights: list[Tensor], narrow: Tensor, wide: Tensor, bias: Tensor | None) -> Tensor:
    if narrow.is_cpu:
        total = reduce(Tensor.add_, map(matmul, lefts[1:], rights[1:]), matmul(lefts[0], rights[0], bias))
        return total.addmm_(narrow, wide.contiguous())  # The copy costs less than a thin transposed product.
    # A GPU's large product waits for arithmetic and not for memory, so it reads the sum so far at little cost.
    total = matmul(narrow, wide, bias)
    for left, right in zip(lefts, rights, strict=True):
        total.addmm_(left, right)
    return total


# The compiler would copy the first product and add to the copy, and torch 2.11's would lose the gradient.
_opaque_update = torch.library.custom_op("regraft::updated_matmul", _updated, mutates_args=())
_opaque_update.register_fake(lambda _, __, narrow, wide, ___: narrow.new_empty((narrow.shape[0], wide.shape[1])))


def use_fast_matmul(model: nn.Module) -> ExitStack:
    """Has the model's frozen linear layers use `matmul`, until the result is closed."""
    return replace_classes(filter(_suits_fast_matmul, model.modules()), _FAST_CLASSES.__getitem__)


def reorder_weights(model: nn.Module) -> None:
    """For inference: copies in oneDNN's own layout, into which it would otherwise put each weight at each call."""
    layers: list[Any] = [layer for layer in model.modules() if isinstance(layer, _FastMatmul)]
    layers = [layer for layer in layers if layer.weight.numel() * _USUAL_ROWS >= _FEWEST_PRODUCTS]
    if sum(layer.weight.nbytes for layer in layers) <= main_memory() * _MOST_MEMORY_FOR_COPIES:
        for layer in layers:
            weight = (layer.weight.T if isinstance(layer, Conv1D) else layer.weight).detach().contiguous()
            layer.reordered = torch.ops.mkldnn._reorder_linear_weight(weight, _USUAL_ROWS)


def _suits_fast_matmul(layer: Any) -> bool:
    return type(layer) in _FAST_CLASSES and _suits_onednn(layer.weight)


class _FastMatmul(nn.Module):
    def forward(self: Any, x: Tensor) -> Tensor:
        if not torch.is_grad_enabled() and "reordered" in vars(self) and 0 < x.shape[:-1].numel() < _ROWS_FOR_MKL:
            return torch.ops.mkldnn._linear_pointwise.default(x, self.reordered, self.bias, "none", [], "")  # type: ignore[no-any-return]
        if torch.is_grad_enabled() and self.weight.requires_grad:
            return super().forward(x)  # type: ignore[no-any-return]
        flat = x.reshape(-1, x.shape[-1])
        output: Tensor = _Frozen.apply(flat, self.weight, self.bias, isinstance(self, Conv1D))  # type: ignore[no-untyped-call]
        return output.view(*x.shape[:-1], output.shape[-1])


class _FastLinear(_FastMatmul, nn.Linear):
    pass


class _FastConv1D(_FastMatmul, Conv1D):
    pass


_FAST_CLASSES: dict[type, type] = {nn.Linear: _FastLinear, Conv1D: _FastConv1D}


class _Frozen(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, inputs: Tensor, weight: Tensor, bias: Tensor | None, is_transposed: bool) -> Tensor:
        ctx.save_for_backward(weight)
        ctx.is_transposed = is_transposed
        return matmul(inputs, weight if is_transposed else weight.T, bias)

    @staticmethod
    def backward(ctx: Any, of_output: Tensor) -> tuple[Tensor | None, ...]:
        (weight,) = ctx.saved_tensors
        return matmul(of_output, weight.T if ctx.is_transposed else weight), None, None, None
