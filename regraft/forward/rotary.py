"""Rotary positions in three passes over the queries, where transformers takes five and autograd nine more."""

import sys
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor

from regraft.models.loading import Model, text_blocks

_NAME = "apply_rotary_pos_emb"


def fused_rotary(model: Model) -> ExitStack:
    """Until the result is closed, for the usual kind. Each architecture's module has its own copy of it."""
    undo = ExitStack()
    for module in {sys.modules[type(block).__module__] for block in text_blocks(model)}:
        if _is_the_usual_kind(own := getattr(module, _NAME, None)):
            undo.callback(setattr, module, _NAME, own)
            setattr(module, _NAME, _replacement(own))
    return undo


def _replacement(own: Any) -> Any:
    def rotate(query: Tensor, key: Tensor, cos: Tensor, sin: Tensor, *more: Any, **options: Any) -> Any:
        is_usual = (
            not (more or options) and cos.ndim == 3 and cos.shape[-1] == query.shape[-1] and not cos.requires_grad
        )
        return (_rotate if is_usual and cos.dtype == query.dtype else own)(query, key, cos, sin, *more, **options)

    return rotate


def _rotate(query: Tensor, key: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
    return _Rotation.apply(query, cos[:, None], sin[:, None]), _Rotation.apply(key, cos[:, None], sin[:, None])  # type: ignore[no-untyped-call]


def _is_the_usual_kind(own: Any) -> bool:
    """By trying it. Others pair neighbours, or take other arguments."""
    random = torch.Generator().manual_seed(0)
    parts = [torch.randn(shape, generator=random) for shape in [(1, 2, 3, 8), (1, 1, 3, 8), (1, 3, 8), (1, 3, 8)]]
    with suppress(Exception):
        return all(map(partial(torch.allclose, atol=1e-6), own(*parts), _rotate(*parts)))
    return False


class _Rotation(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, states: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        ctx.save_for_backward(cos, sin)
        return _turned(states, cos, sin.chunk(2, -1), 1)

    @staticmethod
    def backward(ctx: Any, of_output: Tensor) -> tuple[Tensor | None, ...]:
        cos, sin = ctx.saved_tensors
        return _turned(of_output, cos, sin.chunk(2, -1)[::-1], -1), None, None


def _turned(states: Tensor, cos: Tensor, sines: tuple[Tensor, ...], sign: int) -> Tensor:
    output = states * cos
    (first, second), (into_first, into_second) = states.chunk(2, -1), output.chunk(2, -1)
    into_first.addcmul_(second, sines[0], value=-sign)
    into_second.addcmul_(first, sines[1], value=sign)
    return output
