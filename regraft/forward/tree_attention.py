"""The Triton kernels for attention on a prefix tree, as one operator that torch can compile and differentiate."""

from contextlib import AbstractContextManager
from importlib import import_module
from typing import Any

import torch
from torch import Tensor

from regraft.forward import kernels
from regraft.system.environment import overridden

# With wider ones, a tile no longer fits in the registers.
_WIDEST_HEAD = 128
# They win by what the flash kernel spends on each row. At 8,192 tokens it is the faster.
_LONGEST_ROW = 2048
_SWITCH = {"is_on": False}


def in_use(device: torch.device, dtype: torch.dtype, longest_row: int) -> AbstractContextManager[None]:
    """For a whole run or not at all, so that the start-up check has seen what it uses. It needs what compiling does."""
    return overridden(_SWITCH, {"is_on": longest_row <= _LONGEST_ROW and kernels.are_tuned_for(device, dtype)})


def takes(query: Tensor, value: Tensor) -> bool:
    return _SWITCH["is_on"] and query.shape[-1] == value.shape[-1] <= _WIDEST_HEAD


def attend(query: Tensor, key: Tensor, value: Tensor, paths: Tensor, lineage: Tensor, scale: float) -> Tensor:
    output: Tensor = _attend(query.contiguous(), key.contiguous(), value.contiguous(), paths, lineage, scale)[0]
    return output


def _kernels() -> Any:
    return import_module("regraft.forward.kernels.attention")


@torch.library.custom_op("regraft::tree_attention", mutates_args=())
def _attend(
    query: Tensor, key: Tensor, value: Tensor, paths: Tensor, lineage: Tensor, scale: float
) -> tuple[Tensor, Tensor]:
    return _kernels().attend(query, key, value, paths, lineage, scale)  # type: ignore[no-any-return]


@torch.library.custom_op("regraft::tree_attention_backward", mutates_args=())
def _gradients(saved: list[Tensor], of_output: Tensor, scale: float) -> tuple[Tensor, Tensor]:
    return _kernels().gradients(*saved, of_output, scale)  # type: ignore[no-any-return]


@_attend.register_fake
def _shapes_of_outputs(query: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    return torch.empty_like(query), query.new_empty(query.shape[:2], dtype=torch.float32)


@_gradients.register_fake
def _shapes_of_gradients(saved: list[Tensor], *_: Any) -> tuple[Tensor, Tensor]:
    query, key = saved[:2]
    return torch.empty_like(query), key.new_empty((2, *key.shape), dtype=torch.float32)


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    *tensors, ctx.scale = inputs
    ctx.save_for_backward(*tensors, *output)


def _backward(ctx: Any, of_output: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
    of_query, sums = _gradients(list(ctx.saved_tensors), of_output.contiguous(), ctx.scale)
    return of_query, sums[0].to(of_query.dtype), sums[1].to(of_query.dtype), None, None, None


_attend.register_autograd(_backward, setup_context=_save)
