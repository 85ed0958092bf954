"""Makes one vector of each text's states, wherever in a pack or a padded batch they lie."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from regraft.config.embedding import Pooling
from regraft.data.embedding.texts import Tokens
from regraft.packing.layouts import OnDevice
from regraft.packing.tree import Ids


@dataclass(frozen=True)
class Pooler(OnDevice):
    places: Tensor
    owners: Tensor
    weights: Tensor
    texts: int
    takes_maximum: bool

    @classmethod
    def of(cls, texts: Sequence[Tokens], paths: Sequence[Ids], pooling: Pooling) -> Self:
        """`paths` says for each text where its tokens lie."""
        pooled = [_pooled_positions(text, pooling) for text in texts]
        places = np.concatenate([path[own] for path, own in zip(paths, pooled, strict=True)])
        owners = np.repeat(np.arange(len(texts)), list(map(len, pooled)))
        weights = np.concatenate([_weights(own, pooling) for own in pooled]).astype(np.float32)
        tensors = torch.from_numpy(places), torch.from_numpy(owners), torch.from_numpy(weights)
        return cls(*tensors, len(texts), pooling == "max")

    def __call__(self, states: Tensor) -> Tensor:
        """In fp32, from [tokens, width]."""
        own = self.to(states.device)  # In evaluation the last layer may be on another GPU.
        chosen = states.index_select(0, own.places).float()
        vectors = chosen.new_zeros((self.texts, chosen.shape[1]))
        if self.takes_maximum:
            return vectors.scatter_reduce(0, own.owners[:, None].expand_as(chosen), chosen, "amax", include_self=False)
        return vectors.index_add(0, own.owners, chosen * own.weights[:, None])


def _pooled_positions(text: Tokens, pooling: Pooling) -> Ids:
    positions = np.arange(text.unpooled, len(text))
    return positions[:1] if pooling == "cls" else positions[-1:] if pooling == "lasttoken" else positions


def _weights(positions: Ids, pooling: Pooling) -> NDArray[np.float64]:
    weights = positions + 1.0 if pooling == "weightedmean" else np.ones(len(positions))
    return weights / (np.sqrt(weights.sum()) if pooling == "mean_sqrt_len_tokens" else weights.sum())  # type: ignore[no-any-return]
