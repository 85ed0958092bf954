"""Reads a batch of prompts as one pack, so that generation, too, computes a shared prefix once."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from transformers import DynamicCache
from transformers.generation.utils import GenerateDecoderOnlyOutput

from regraft.models.loading import Model
from regraft.packing.forward import Pack, taking_packs
from regraft.packing.tree import grow_tree

# transformers renamed it between the versions that are supported.
CACHE = "cache" if "cache" in GenerateDecoderOnlyOutput.__dataclass_fields__ else "past_key_values"


@torch.no_grad()
def prefill(model: Model, prompts: Sequence[Sequence[int]]) -> Any:
    """The cache of all but the last token of each prompt, padded on the left. None if there is nothing to read."""
    tree, packed = grow_tree([list(prompt[:-1]) for prompt in prompts]), DynamicCache()
    if not len(tree):
        return None
    with taking_packs(model):
        model.base_model(**Pack.of(tree, model).to(model.device).inputs | {"use_cache": True, CACHE: packed})
    width = max(map(len, tree.paths))
    places = torch.from_numpy(np.stack([np.pad(path, (width - len(path), 0)) for path in tree.paths]))
    padded = DynamicCache(config=model.config)
    layers: list[Any] = packed.layers
    for number, layer in enumerate(layers):
        keys, values = (part[0][:, places].transpose(0, 1) for part in (layer.keys, layer.values))
        padded.update(keys, values, number)
    return padded
