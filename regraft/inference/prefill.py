"""The keys and values of rows that were read as packs, and the padded cache that generation goes on from."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor
from transformers import DynamicCache
from transformers.generation.utils import GenerateDecoderOnlyOutput

from regraft.forward.packing import Ids, build_prefix_tree
from regraft.forward.packs import Pack, hidden_states, taking_packs
from regraft.models.loading import Model

# transformers renamed it between the versions that are supported.
CACHE = "cache" if "cache" in GenerateDecoderOnlyOutput.__dataclass_fields__ else "past_key_values"


@dataclass(frozen=True)
class PackedCache:
    tensors: list[Tensor]
    """Each layer's keys and then its values, as [heads, tokens, width]."""
    paths: list[Ids]
    """Where each row's tokens lie."""

    @classmethod
    def of(cls, cache: Any, paths: list[Ids]) -> Self:
        return cls([part[0] for layer in cache.layers for part in (layer.keys, layer.values)], paths)

    @classmethod
    def joined(cls, caches: Sequence[Self]) -> Self:
        starts = accumulate((one.tensors[0].shape[1] for one in caches), initial=0)
        paths = [path + start for one, start in zip(caches, starts, strict=False) for path in one.paths]
        return cls([torch.cat(own, dim=1) for own in zip(*(one.tensors for one in caches), strict=True)], paths)

    def compacted(self) -> Self:
        """Without the tokens that no row has."""
        used = np.unique(np.concatenate(self.paths))
        return type(self)([one[:, used] for one in self.tensors], [used.searchsorted(path) for path in self.paths])

    def padded(self, model: Model) -> Any:
        """On the left."""
        width, cache = max(map(len, self.paths)), DynamicCache(config=model.config)
        places = torch.from_numpy(np.stack([np.pad(path, (width - len(path), 0)) for path in self.paths]))
        for number, parts in enumerate(zip(self.tensors[::2], self.tensors[1::2], strict=True)):
            keys, values = (part[:, places].transpose(0, 1) for part in parts)
            cache.update(keys, values, number)
        return cache


def keeping_keys(cache: DynamicCache) -> dict[str, Any]:
    """The inputs with which a pass on a pack fills `cache`."""
    return {"use_cache": True, CACHE: cache}


@torch.no_grad()
def prefill(model: Model, prompts: Sequence[Sequence[int]]) -> Any:
    """The cache of all but the last token of each prompt. None if there is nothing to read."""
    tree, cache = build_prefix_tree([list(prompt[:-1]) for prompt in prompts]), DynamicCache()
    if not len(tree):
        return None
    with taking_packs(model):
        hidden_states(model, Pack.of(tree, model).to(model.device).inputs | keeping_keys(cache))
    return PackedCache.of(cache, tree.paths).padded(model)
