"""Attention on a pack for Gemma 3, whose image tokens see all of their image and not only the earlier part."""

from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from torch import Tensor

from regraft.forward.attention import AttentionLayout
from regraft.forward.packing import PrefixTree
from regraft.forward.scores import Scoring, attend_densely


@dataclass(frozen=True)
class WholeImages(AttentionLayout):
    """Any causal layout, after which each image's own queries are attended again."""

    causal: AttentionLayout
    keys: Tensor
    """For each image, its row up to its last token."""
    key_counts: list[int]
    query_counts: list[int]

    @classmethod
    def of(cls, tree: PrefixTree, causal: AttentionLayout) -> Self:
        """Rows share an image whole or not at all, so each lies in one branch."""
        keys, query_counts = [], []
        for path, added in tree.branches:
            edges = np.flatnonzero(np.diff(tree.input_ids[path[-added:]] < 0, prepend=False, append=False))
            for start, end in edges.reshape(-1, 2).tolist():
                keys.append(path[: len(path) - added + end])
                query_counts.append(end - start)
        joined = np.concatenate([np.empty(0, np.int64), *keys])
        return cls(causal, torch.from_numpy(joined), list(map(len, keys)), query_counts)

    def attend(self, query: Tensor, key: Tensor, value: Tensor, scoring: Scoring) -> Tensor:
        return self._with_images(self.causal.attend(query, key, value, scoring), query, key, value, scoring)  # type: ignore[no-any-return]

    @torch.compiler.disable  # type: ignore[untyped-decorator]  # Each pack has its own number of images.
    def _with_images(self, output: Tensor, query: Tensor, key: Tensor, value: Tensor, scoring: Scoring) -> Tensor:
        if not self.key_counts:
            return output
        places, outputs = [], []
        for row, count in zip(self.keys.split(self.key_counts), self.query_counts, strict=True):
            positions = torch.arange(len(row), device=row.device)
            is_seen = positions >= positions[-count:, None] - scoring.reach(positions[-count:, None])
            places.append(row[-count:])
            outputs.append(
                attend_densely(query[places[-1]][None], key[row][None], value[row][None], is_seen, scoring)[0]
            )
        return output.index_copy(0, torch.cat(places), torch.cat(outputs))
