"""Writes an adapter, or a part of one, into the weights of a model that has no adapter."""

from collections.abc import Callable, Mapping

import torch
from torch import Tensor, nn

from regraft.lora.adapter import Rows
from regraft.lora.update import Update
from regraft.lora.weights import as_outputs_by_inputs
from regraft.models.loading import Model


@torch.no_grad()
def add_updates(model: Model, updates: Mapping[str, Update], keep: Callable[[Tensor], Tensor]) -> None:
    """Each sum is made in fp32 and handed to `keep`. It is a new parameter, so that a tied weight stays as it is."""
    for module, update in updates.items():
        layer = model.get_submodule(module)
        change = as_outputs_by_inputs(update.to(layer.weight.device).dense(), layer)
        weight = layer.weight.to(torch.float32, copy=True)
        weight[: len(change)] += change  # A table may have gained rows since.
        layer.weight = nn.Parameter(keep(weight), requires_grad=False)


@torch.no_grad()
def write_rows(model: Model, rows: Mapping[str, Rows]) -> None:
    for table, own in rows.items():
        weight = model.get_submodule(table).weight
        weight[list(own)] = torch.stack(list(own.values())).to(weight)


@torch.no_grad()
def write_whole(model: Model, tensors: Mapping[str, Tensor]) -> None:
    """In fp32, and likewise as new tensors. A table keeps the rows that it has gained since."""
    for name, tensor in tensors.items():
        module, _, attribute = name.rpartition(".")
        layer = model.get_submodule(module)
        old = getattr(layer, attribute)
        new = old.to(torch.float32 if old.is_floating_point() else old.dtype, copy=True)
        new[tuple(map(slice, tensor.shape))] = tensor
        setattr(layer, attribute, nn.Parameter(new, requires_grad=False) if isinstance(old, nn.Parameter) else new)
