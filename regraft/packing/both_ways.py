"""Attention over an encoder's pack, in which a token sees the whole of its own row."""

from dataclasses import dataclass
from itertools import groupby
from typing import Self

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from regraft.packing import flash
from regraft.packing.layouts import Layout, UnpackableError
from regraft.packing.tree import Tree


@dataclass(frozen=True)
class BothWays(Layout):
    runs: list[tuple[int, int]]
    """Neighbours of one length, which are one batch without any copy: how many, and that length."""
    longest: int
    starts: Tensor | None
    """For the flash kernel, where there is one."""

    @classmethod
    def of(cls, tree: Tree, device: torch.device, dtype: torch.dtype) -> Self:
        lengths = [length for _, length in tree.branches]
        starts = torch.tensor(np.cumsum([0, *lengths]), dtype=torch.int32) if flash.has_kernel(device, dtype) else None
        return cls([(len(list(run)), length) for length, run in groupby(lengths)], max(lengths), starts)

    def attend(self, query: Tensor, key: Tensor, value: Tensor, scale: float | None, window: int | None) -> Tensor:
        longest = self.longest
        if window and window < longest:
            raise UnpackableError("attends within a window in both directions")
        if self.starts is None or not flash.takes_heads(query, value):
            return self._run_by_run(query, key, value, scale)  # type: ignore[no-any-return]
        # Without a window, torch 2.14 would hand the call to cuDNN, which plans anew for each pack.
        return flash.attend(query, key, value, (self.starts, self.starts), longest, scale, window=(longest, longest))

    @torch.compiler.disable  # type: ignore[untyped-decorator]  # Each pack has its own runs.
    def _run_by_run(self, query: Tensor, key: Tensor, value: Tensor, scale: float | None) -> Tensor:
        if key.shape != query.shape:
            key, value = (part.repeat_interleave(query.shape[1] // key.shape[1], dim=1) for part in (key, value))
        if len(self.runs) == 1:
            return _within_rows(query, key, value, self.longest, scale)
        parts = (part.split([count * length for count, length in self.runs]) for part in (query, key, value))
        runs = zip(*parts, self.runs, strict=True)
        return torch.cat([_within_rows(query, key, value, length, scale) for query, key, value, (_, length) in runs])


def _within_rows(query: Tensor, key: Tensor, value: Tensor, length: int, scale: float | None) -> Tensor:
    query, key, value = (part.unflatten(0, (-1, length)).transpose(1, 2) for part in (query, key, value))
    return functional.scaled_dot_product_attention(query, key, value, scale=scale).transpose(1, 2).flatten(0, 1)
