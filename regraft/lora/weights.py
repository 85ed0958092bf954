"""A layer's weight as LoRA sees it."""

from typing import Any

from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D


def is_transposed(layer: Any) -> bool:
    return isinstance(layer, Conv1D | nn.Embedding)


def as_outputs_by_inputs(weight: Tensor, layer: Any) -> Tensor:
    """A view, and its own inverse."""
    return weight.T if is_transposed(layer) else weight


def widths(layer: Any) -> tuple[int, ...]:
    return tuple(as_outputs_by_inputs(layer.weight, layer).shape)
