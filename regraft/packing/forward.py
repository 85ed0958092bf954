"""Runs an unchanged transformers model on a pack, by giving it another attention function."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from transformers import AttentionInterface

from regraft.data.examples import UNTRAINED, Example
from regraft.models.loading import Model, without_peft
from regraft.packing.both_ways import BothWays
from regraft.packing.layouts import Layout, OnDevice, UnpackableError, lay_out
from regraft.packing.tree import Row, Tree, grow_tree

_NAME = "regraft_packed"
_UNSUPPORTED = {"softcap": "caps its attention scores", "s_aux": "has attention sinks", "position_bias": "has a bias"}


@dataclass(frozen=True)
class Pack(OnDevice):
    input_ids: Tensor
    positions: Tensor
    layout: Layout

    @classmethod
    def of(cls, tree: Tree, model: Model, both_ways: bool = False) -> "Pack":
        positions = tree.positions + (_first_position(model) if both_ways else 0)
        tensors = torch.from_numpy(tree.input_ids)[None], torch.from_numpy(positions)[None]
        return cls(*tensors, (BothWays.of if both_ways else lay_out)(tree, model.device, model.dtype))

    @property
    def inputs(self) -> dict[str, Any]:
        return {"input_ids": self.input_ids, "position_ids": self.positions, "layout": self.layout, "use_cache": False}


@dataclass(frozen=True)
class LabelledPack(OnDevice):
    pack: Pack
    places: Tensor
    """Where each label is predicted, example after example. A shared place appears once for each."""
    targets: Tensor

    @classmethod
    def of(cls, examples: Sequence[Example], model: Model, share: bool = True) -> "LabelledPack":
        tree = grow_tree(list(map(context_of, examples)), share)
        targets = np.concatenate(
            [example.labels[1 : len(path) + 1] for example, path in zip(examples, tree.paths, strict=True)]
        )
        labelled = targets != UNTRAINED
        tensors = torch.from_numpy(np.concatenate(tree.paths)[labelled]), torch.from_numpy(targets[labelled])
        return cls(Pack.of(tree, model), *tensors).to(model.device)


def _first_position(model: Model) -> int:
    """RoBERTa and its kin count on from the padding token's id."""
    table = getattr(getattr(without_peft(model), "embeddings", None), "position_embeddings", None)
    padding = getattr(table, "padding_idx", None)
    return 0 if padding is None else int(padding) + 1


def context_of(example: Example) -> Row:
    """The tokens before the last label. Nothing is predicted from any later one."""
    labelled = (at for at in range(len(example) - 1, 0, -1) if example.labels[at] != UNTRAINED)
    return example.input_ids[: next(labelled, 1)]


def hidden_states(model: Model, pack: Pack) -> Tensor:
    hidden: Tensor = without_peft(model).base_model(**pack.inputs).last_hidden_state[0]
    return hidden


@contextmanager
def taking_packs(model: Model) -> Iterator[None]:
    """Inside, the model takes nothing else. With activation checkpointing, the backward pass belongs inside too."""
    config = model.config.get_text_config()
    own, config._attn_implementation = config._attn_implementation, _NAME
    try:
        yield
    finally:
        config._attn_implementation = own


def _attention(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: Tensor | None, **options: Any
) -> tuple[Tensor, None]:
    """transformers builds no mask for a function that it does not know, and passes extra inputs on to it."""
    for option, problem in _UNSUPPORTED.items():
        if options.get(option) is not None:
            raise UnpackableError(problem)
    if attention_mask is not None or "layout" not in options:
        raise UnpackableError("masks its attention in a way of its own")
    by_token = query[0].transpose(0, 1), key[0].transpose(0, 1), value[0].transpose(0, 1)
    return options["layout"].attend(*by_token, options.get("scaling"), options.get("sliding_window"))[None], None


AttentionInterface.register(_NAME, _attention)
