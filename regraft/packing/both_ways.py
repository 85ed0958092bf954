"""Attention over an encoder's pack, in which a token sees the whole of its own row."""

from dataclasses import dataclass
from itertools import groupby
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.attention import varlen

from regraft.packing.layouts import Layout, UnpackableError, has_varlen_kernel
from regraft.packing.tree import Tree


@dataclass(frozen=True)
class BothWays(Layout):
    runs: list[tuple[int, int]]
    """Neighbours of one length, which are one batch without any copy: how many, and that length."""
    starts: Tensor | None
    """For the flash kernel, where there is one."""

    @classmethod
    def of(cls, tree: Tree, device: torch.device, dtype: torch.dtype) -> Self:
        lengths = [length for _, length in tree.branches]
        starts = torch.tensor(np.cumsum([0, *lengths]), dtype=torch.int32) if has_varlen_kernel(device, dtype) else None
        return cls([(len(list(run)), length) for length, run in groupby(lengths)], starts)

    @torch.compiler.disable  # type: ignore[untyped-decorator]  # Each pack has its own runs.
    def attend(self, query: Tensor, key: Tensor, value: Tensor, scale: float | None, window: int | None) -> Tensor:
        longest = max(length for _, length in self.runs)
        if window and window < longest:
            raise UnpackableError("attends within a window in both directions")
        if key.shape != query.shape:
            key, value = (part.repeat_interleave(query.shape[1] // key.shape[1], dim=1) for part in (key, value))
        if self.starts is not None:
            output: Any = varlen.varlen_attn(query, key, value, self.starts, self.starts, longest, longest, scale=scale)
            return output  # type: ignore[no-any-return]
        if len(self.runs) == 1:
            return _within_rows(query, key, value, longest, scale)
        parts = (part.split([count * length for count, length in self.runs]) for part in (query, key, value))
        runs = zip(*parts, self.runs, strict=True)
        return torch.cat([_within_rows(query, key, value, length, scale) for query, key, value, (_, length) in runs])


def _within_rows(query: Tensor, key: Tensor, value: Tensor, length: int, scale: float | None) -> Tensor:
    query, key, value = (part.unflatten(0, (-1, length)).transpose(1, 2) for part in (query, key, value))
    return functional.scaled_dot_product_attention(query, key, value, scale=scale).transpose(1, 2).flatten(0, 1)
