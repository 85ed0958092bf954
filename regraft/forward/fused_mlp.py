"""Llama's gated MLP with LoRA on its three layers, as one function around the kernels of kernels/swiglu.py."""

from contextlib import ExitStack
from functools import cache
from importlib import import_module
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from regraft.forward import kernels
from regraft.forward.fused_layers import can_fuse, scaled_a
from regraft.forward.matmul import updated_matmul
from regraft.models.loading import Model, replace_classes

_LAYERS = ("gate_proj", "up_proj", "down_proj")
# With more, the kernels' sums no longer fit in the registers.
_HIGHEST_RANK = 32


def fused_mlps(model: Model) -> ExitStack:
    """Until the result is closed. The kernels need what compiling needs."""
    modules = model.modules() if kernels.are_tuned_for(model.device, model.dtype) else []
    return replace_classes(filter(_is_plain_swiglu, modules), _fused_class)


def _is_plain_swiglu(mlp: Any) -> bool:
    layers: list[Any] = [getattr(mlp, name, None) for name in _LAYERS]
    if not all(can_fuse(one) and type(one.base_layer) is nn.Linear and one.bias is None for one in layers):
        return False
    ranks = {layer.r["default"] for layer in layers}
    return len(ranks) == 1 and max(ranks) <= _HIGHEST_RANK and _computes_swiglu(mlp)


@torch.no_grad()
def _computes_swiglu(mlp: Any) -> bool:
    """By trying it, on values large enough to meet a limit. Others have another activation, or scale its result."""
    weight = mlp.gate_proj.weight
    random = torch.Generator(weight.device).manual_seed(0)
    inputs = torch.randn((1, 4, weight.shape[1]), generator=random, device=weight.device, dtype=weight.dtype)
    inputs *= inputs.new_tensor([0.1, 1, 10, 1000])[:, None]
    try:
        return torch.equal(mlp(inputs), mlp.down_proj(functional.silu(mlp.gate_proj(inputs)) * mlp.up_proj(inputs)))
    except TypeError:  # It takes or gives something more.
        return False


@cache
def _fused_class(own: type) -> type:
    return type(own.__name__, (own,), {"forward": _forward})


def _forward(mlp: Any, x: Tensor) -> Tensor:
    gate, up, down = mlp.gate_proj, mlp.up_proj, mlp.down_proj
    first = torch.cat([scaled_a(gate), scaled_a(up)]), torch.stack([one.lora_B["default"].weight for one in (gate, up)])
    second = scaled_a(down), down.lora_B["default"].weight
    frozen = [one.base_layer.weight for one in (gate, up, down)]
    output: Tensor = _Mlp.apply(x.reshape(-1, x.shape[-1]), *first, *second, *frozen)  # type: ignore[no-untyped-call]
    return output.view(*x.shape[:-1], output.shape[-1])


class _Mlp(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, inputs: Tensor, *parameters: Tensor) -> Tensor:
        first_as, bs, a, b, w_gate, w_up, w_down = parameters
        gate, up, narrow = inputs @ w_gate.T, inputs @ w_up.T, inputs @ first_as.T
        hidden, next_narrow = _activate(gate, up, narrow, bs, a)
        ctx.save_for_backward(inputs, gate, up, narrow, next_narrow, *parameters)
        return updated_matmul([hidden], [w_down.T], next_narrow, b.T)

    @staticmethod
    def backward(ctx: Any, of_output: Tensor) -> tuple[Tensor | None, ...]:
        inputs, gate, up, narrow, next_narrow, first_as, bs, a, b, w_gate, w_up, w_down = ctx.saved_tensors
        of_gate, of_up, of_narrow, of_factors = _gradients(gate, up, narrow, bs, a, of_output @ w_down, of_output @ b)
        of_inputs = updated_matmul([of_gate, of_up], [w_gate, w_up], of_narrow, first_as)
        of_trained = of_narrow.T @ inputs, of_factors[:2], of_factors[2].T, of_output.T @ next_narrow
        return of_inputs, *of_trained, None, None, None


def _kernels() -> Any:
    return import_module("regraft.forward.kernels.swiglu")


@torch.library.custom_op("regraft::swiglu", mutates_args=())
def _activate(gate: Tensor, up: Tensor, narrow: Tensor, bs: Tensor, a: Tensor) -> tuple[Tensor, Tensor]:
    return _kernels().activate(*map(Tensor.contiguous, (gate, up, narrow, bs, a)))  # type: ignore[no-any-return]


@torch.library.custom_op("regraft::swiglu_backward", mutates_args=())
def _gradients(
    gate: Tensor, up: Tensor, narrow: Tensor, bs: Tensor, a: Tensor, of_hidden: Tensor, of_next: Tensor
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    parts = gate, up, narrow, bs, a, of_hidden, of_next
    return _kernels().gradients(*map(Tensor.contiguous, parts))  # type: ignore[no-any-return]


@_activate.register_fake
def _shapes_of_outputs(gate: Tensor, _: Tensor, __: Tensor, ___: Tensor, a: Tensor) -> tuple[Tensor, Tensor]:
    return gate.new_empty(gate.shape), gate.new_empty((gate.shape[0], a.shape[0]))


@_gradients.register_fake
def _shapes_of_gradients(gate: Tensor, up: Tensor, narrow: Tensor, bs: Tensor, *_: Tensor) -> tuple[Tensor, ...]:
    return tuple(gate.new_empty(shape) for shape in (gate.shape, up.shape, narrow.shape, (3, *bs.shape[1:])))
