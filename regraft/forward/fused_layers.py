"""LoRA layers and RMS normalisation that pass over memory less often than PEFT's and autograd's do."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, ExitStack
from itertools import product
from typing import Any

import torch
from peft.tuners import lora
from torch import Tensor, nn
from torch.nn import functional
from transformers.pytorch_utils import Conv1D

from regraft.forward.matmul import matmul, updated_matmul
from regraft.models.loading import Forward, Model, replace_classes, replaced_forwards, text_blocks

_SHARE_AN_INPUT = ("q_proj", "k_proj", "v_proj"), ("query", "key", "value"), ("gate_proj", "up_proj")


def fused_lora(model: Model) -> ExitStack:
    layers = list(filter(can_fuse, model.modules()))
    for layer in layers:
        _join([layer])
    for parent, names in product(model.modules(), _SHARE_AN_INPUT):
        _join([layer for name, layer in parent.named_children() if name in names and can_fuse(layer)])
    return replace_classes(layers, lambda own: _FusedLinear)


def _join(layers: list[nn.Module]) -> None:
    siblings = _Siblings(layers)
    for place, layer in enumerate(layers):
        vars(layer).update(siblings=siblings, place=place)


def fuses_every_matrix(model: Model) -> bool:
    """Of a sharded model's blocks. Autograd keeps views of any other, which ZeRO-3 then cannot release."""
    fused = {layer.base_layer.weight for layer in filter(can_fuse, model.modules())}
    weights: list[Any] = [weight for block in text_blocks(model) for weight in block.parameters()]
    return all(weight in fused for weight in weights if len(weight.ds_shape) > 1)


def can_fuse(layer: Any) -> bool:
    if type(layer) is not lora.Linear or type(layer.base_layer) not in (nn.Linear, Conv1D):
        return False
    return not layer.lora_variant and isinstance(layer.lora_dropout["default"], nn.Identity)


def scaled_a(layer: Any) -> Tensor:
    scaled: Tensor = layer.lora_A["default"].weight * layer.scaling["default"]
    return scaled


class _FusedLinear(lora.Linear):
    def forward(self: Any, x: Tensor, *_: Any, **__: Any) -> Tensor:
        output: Tensor = self.siblings.output_of(self.place, x)
        return output.view(*x.shape[:-1], output.shape[-1])


class _Siblings:
    """Layers that read one input. The first to be called computes all their outputs, with one product for the As."""

    def __init__(self, layers: Sequence[Any]) -> None:
        self._layers = list(layers)
        self._inputs: Tensor | None = None
        self._outputs: dict[int, Tensor] = {}

    def output_of(self, place: int, inputs: Tensor) -> Tensor:
        if place not in self._outputs or inputs is not self._inputs:
            self._inputs, self._outputs = inputs, dict(enumerate(self._compute(inputs.reshape(-1, inputs.shape[-1]))))
        if len(self._outputs) == 1:
            self._inputs = None
        return self._outputs.pop(place)

    def _compute(self, inputs: Tensor) -> Any:
        bases = [layer.base_layer for layer in self._layers]
        down = _joined([scaled_a(layer) for layer in self._layers], dim=0)
        ups = [layer.lora_B["default"].weight for layer in self._layers]
        frozen = [base.weight for base in bases] + [base.bias for base in bases]
        return _Lora.apply(inputs, isinstance(bases[0], Conv1D), down, *ups, *frozen)  # type: ignore[no-untyped-call]


class _Lora(torch.autograd.Function):
    """It saves the base's parameters and no views of them, so that ZeRO-3 can release them between the passes."""

    @staticmethod
    def forward(ctx: Any, inputs: Tensor, is_transposed: bool, down: Tensor, *others: Tensor) -> tuple[Tensor, ...]:
        """`down` is the scaled As, stacked. The others are the Bs, then the weights, then the biases."""
        count, narrow = len(others) // 3, matmul(inputs, down.T)
        ups, weights, biases = others[:count], others[count:-count], others[-count:]
        ctx.save_for_backward(inputs, narrow, down, *ups, *weights)
        ctx.is_transposed = is_transposed
        return tuple(
            updated_matmul([inputs], [weight if is_transposed else weight.T], own, up.T, bias)
            for own, up, weight, bias in zip(_by_layer(narrow, ups), ups, weights, biases, strict=True)
        )

    @staticmethod
    def backward(ctx: Any, *of_outputs: Tensor) -> tuple[Tensor | None, ...]:
        inputs, narrow, down, *others = ctx.saved_tensors
        ups, weights = others[: len(of_outputs)], others[len(of_outputs) :]
        of_narrow, of_inputs = _joined([matmul(*pair) for pair in zip(of_outputs, ups, strict=True)], dim=1), None
        if ctx.needs_input_grad[0]:
            rights = [weight.T if ctx.is_transposed else weight for weight in weights]
            of_inputs = updated_matmul(list(of_outputs), rights, of_narrow, down)
        of_ups = [_of_up(*pair) for pair in zip(_by_layer(narrow, ups), of_outputs, strict=True)]
        return of_inputs, None, matmul(of_narrow.T, inputs), *of_ups, *[None] * (2 * len(ups))


def _joined(parts: list[Tensor], dim: int) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(parts, dim)


def _by_layer(narrow: Tensor, ups: Sequence[Tensor]) -> Sequence[Tensor]:
    return narrow.split([up.shape[1] for up in ups], dim=1)  # type: ignore[no-any-return]


def _of_up(narrow: Tensor, of_output: Tensor) -> Tensor:
    """A CPU is faster at the transposed product, even with the copy that then follows."""
    return matmul(narrow.T, of_output).T if narrow.is_cpu else matmul(of_output.T, narrow)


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
