"""Attention over a pack, in which a token sees only its own row: by the flash kernel, in tiles, or by branch.

Queries, keys and values are [tokens, heads, width].
"""

import inspect
import math
from dataclasses import dataclass, fields, replace
from functools import partial
from itertools import groupby
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.attention import varlen

from regraft.forward import tree_attention
from regraft.forward.packing import PrefixTree
from regraft.forward.scores import Scoring, attend_densely

_WIDEST_HEAD, _WIDTH_STEP = 256, 8
# torch 2.11 groups heads without being asked.
_GROUPED_HEADS = {"enable_gqa": True} if "enable_gqa" in inspect.signature(varlen.varlen_attn).parameters else {}
_TILE = 32
_LANES = 16  # of a vector register: the kernel is slow on a remainder
# A tile holds a copy of all the keys that it sees, which costs the square of a row's length.
_LONGEST_TILED = 512


def has_kernel(device: torch.device, dtype: torch.dtype) -> bool:
    return device.type == "cuda" and dtype != torch.float32 and torch.cuda.get_device_capability(device) >= (8, 0)


def takes_heads(query: Tensor, value: Tensor) -> bool:
    """Gemma 4's global layers have wider ones."""
    return max(query.shape[-1], value.shape[-1]) <= _WIDEST_HEAD


def attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    starts: tuple[Tensor, Tensor],
    longest: int,
    scale: float,
    window: tuple[int, int],
) -> Tensor:
    """`starts` are those of each row's queries and keys. `window` is how far a query sees back and ahead, or -1."""
    value_width = value.shape[-1]
    options: dict[str, Any] = {"scale": scale, "window_size": window, **_GROUPED_HEADS}
    query, key, value = _equally_wide(query, key, value)
    output: Any = varlen.varlen_attn(query, key, value, *starts, longest, longest, **options)
    return output if output.shape[-1] == value_width else output[..., :value_width]  # type: ignore[no-any-return]


def _equally_wide(*parts: Tensor) -> list[Tensor]:
    """The kernel has one width for all, but DeepSeek's values are narrower than its queries. Zeros change no score."""
    width = -(-max(part.shape[-1] for part in parts) // _WIDTH_STEP) * _WIDTH_STEP
    return [part if part.shape[-1] == width else functional.pad(part, (0, width - part.shape[-1])) for part in parts]


class UnpackableError(Exception):
    """Its message completes "the model …"."""


@dataclass(frozen=True)
class OnDevice:
    def to(self, device: torch.device, non_blocking: bool = True) -> Self:
        values = {field.name: getattr(self, field.name) for field in fields(self)}
        return replace(self, **{name: moved(value, device) for name, value in values.items() if hasattr(value, "to")})


def moved(value: Any, device: torch.device) -> Any:
    """Only a copy from pinned memory leaves the host free to go on."""
    is_upload = isinstance(value, Tensor) and value.is_cpu and torch.device(device).type == "cuda"
    return (value.pin_memory() if is_upload else value).to(device, non_blocking=is_upload)


class AttentionLayout(OnDevice):
    def attend(self, query: Tensor, key: Tensor, value: Tensor, scoring: Scoring) -> Tensor:
        raise NotImplementedError


def lay_out(tree: PrefixTree, device: torch.device, dtype: torch.dtype, suits_kernel: bool = True) -> AttentionLayout:
    if suits_kernel and has_kernel(device, dtype):
        return Varlen.of(tree)
    return Tiles.of(tree) if tree.positions.max() < _LONGEST_TILED else Branches.of(tree)


@dataclass(frozen=True)
class Tiles(AttentionLayout):
    """Equal runs of the pack, as one batch. Depth first, a tile sees only itself and its first token's ancestors."""

    keys: Tensor
    distances: Tensor
    """[tiles, 1, queries, keys]: how far back in the query's row the key lies, or -1 if it is not in that row."""
    positions: Tensor
    """[tiles, 1, queries, 1]"""

    @classmethod
    def of(cls, tree: PrefixTree) -> Self:
        paths = [path for path, added in tree.branches for _ in range(added)]
        starts = range(0, len(tree), _TILE)
        queries = np.minimum(np.add.outer(starts, np.arange(_TILE)), len(tree) - 1)
        keys = np.full((len(starts), _TILE + math.ceil(tree.positions[starts].max() / _LANES) * _LANES), -1)
        for tile, start in enumerate(starts):
            seen = [*paths[start][: tree.positions[start]], *range(start, min(start + _TILE, len(tree)))]
            keys[tile, : len(seen)] = seen
        query, key = queries[:, None, :, None], keys[:, None, None, :]
        is_seen = (key >= 0) & (key <= query) & (query <= tree.last_descendants()[key])
        distances = np.where(is_seen, tree.positions[query] - tree.positions[key], -1).astype(np.int16)
        return cls(*map(torch.from_numpy, (keys.clip(min=0).ravel(), distances, tree.positions[query])))

    def attend(self, query: Tensor, key: Tensor, value: Tensor, scoring: Scoring) -> Tensor:
        tiles, tokens = len(self.distances), len(query)
        is_seen = (self.distances >= 0) & (self.distances <= scoring.reach(self.positions))
        padded = functional.pad(query, (0, 0, 0, 0, 0, tiles * _TILE - tokens))
        parts = padded, _Gather.of(key, self.keys), _Gather.of(value, self.keys)
        query, key, value = (part.unflatten(0, (tiles, -1)) for part in parts)
        return attend_densely(query, key, value, is_seen, scoring).flatten(0, 1)[:tokens]


@dataclass(frozen=True)
class Varlen(AttentionLayout):
    """For the flash kernel: each branch's own queries against its whole row's keys, with the ends aligned."""

    keys: Tensor
    """They are gathered even when nothing is shared, so that the compiled graph that was checked serves every pack."""
    query_starts: Tensor
    key_starts: Tensor
    longest: int
    lineage: Tensor
    """[3, tokens], for `tree_attention`: each one's start in `keys`, number of ancestors and last descendant."""
    counts: tuple[list[int], list[int]] | None = None
    """Each branch's queries and keys, for the layers that the kernel does not take. A CUDA graph cannot read them."""

    @classmethod
    def of(cls, tree: PrefixTree) -> Self:
        branches = Branches.of(tree)
        counts = branches.query_counts, branches.key_counts
        query_starts, key_starts = (np.cumsum([0, *own]) for own in counts)
        branch = np.repeat(np.arange(len(tree.branches)), branches.query_counts)
        depths = np.arange(len(tree)) - query_starts[branch + 1] + np.diff(key_starts)[branch]
        lineage = np.stack([key_starts[branch], depths, tree.last_descendants()])
        as_int32 = partial(torch.tensor, dtype=torch.int32)
        starts = as_int32(query_starts), as_int32(key_starts)
        return cls(branches.keys, *starts, max(branches.key_counts), as_int32(lineage), counts)

    def attend(self, query: Tensor, key: Tensor, value: Tensor, scoring: Scoring) -> Tensor:
        if scoring.changes_scores or (scoring.chunk and scoring.chunk < self.longest) or not takes_heads(query, value):
            if self.counts is None:
                raise UnpackableError("has layers that the flash kernel does not take")
            return Branches(self.keys, *self.counts).attend(query, key, value, scoring)  # type: ignore[no-any-return]
        if not scoring.window and tree_attention.takes(query, value):
            return tree_attention.attend(query, key, value, self.keys, self.lineage, scoring.scale_for(query))
        key, value = (_Gather.of(part, self.keys, has_unused=True) for part in (key, value))
        starts, back = (self.query_starts, self.key_starts), scoring.window - 1 if scoring.window else -1
        return attend(query, key, value, starts, self.longest, scoring.scale_for(query), window=(back, 0))


@dataclass(frozen=True)
class Branches(AttentionLayout):
    """The same as `Varlen`, with one ordinary call for each branch."""

    keys: Tensor
    query_counts: list[int]
    key_counts: list[int]

    @classmethod
    def of(cls, tree: PrefixTree) -> Self:
        paths, added = zip(*tree.branches, strict=True)
        return cls(torch.from_numpy(np.concatenate(paths)), list(added), list(map(len, paths)))

    @torch.compiler.disable  # type: ignore[untyped-decorator]  # Each pack has its own number of branches.
    def attend(self, query: Tensor, key: Tensor, value: Tensor, scoring: Scoring) -> Tensor:
        keys, values = (_Gather.of(part, self.keys).split(self.key_counts) for part in (key, value))
        branches = zip(query.split(self.query_counts), keys, values, strict=True)
        return torch.cat([_attend_to_row(*branch, scoring.within(len(branch[1]))) for branch in branches])


def _attend_to_row(query: Tensor, key: Tensor, value: Tensor, scoring: Scoring) -> Tensor:
    """The queries are the row's last."""
    shared = len(key) - len(query)
    if shared < len(query) and not (scoring.window or scoring.chunk or scoring.changes_scores):
        # Without a mask the kernel skips half its work, which more than pays for blank queries.
        blank = functional.pad(query, (0, 0, 0, 0, shared, 0))
        return attend_densely(blank[None], key[None], value[None], None, scoring)[0, shared:]
    keys = torch.arange(len(key), device=query.device)
    queries = keys[shared:, None]
    is_seen = (keys <= queries) & (keys >= queries - scoring.reach(queries))
    return attend_densely(query[None], key[None], value[None], is_seen, scoring)[0]


class _Gather(torch.autograd.Function):
    """Sums a shared key's gradients in fp32: in bf16, the sum over a hundred rows is off by a percent."""

    @classmethod
    def of(cls, source: Tensor, index: Tensor, has_unused: bool = False) -> Tensor:
        """An unused key has the index just past the last token. The flash kernel leaves its gradient unwritten."""
        return _Gather.apply(source, index, has_unused)  # type: ignore[no-any-return, no-untyped-call]

    @staticmethod
    def forward(ctx: Any, source: Tensor, index: Tensor, has_unused: bool) -> Tensor:
        ctx.save_for_backward(index)
        ctx.tokens, ctx.spare = source.shape[0], int(has_unused)
        return source.index_select(0, index.clamp(max=ctx.tokens - 1) if has_unused else index)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        summed = gradient.new_zeros((ctx.tokens + ctx.spare, *gradient.shape[1:]), dtype=torch.float32)
        return summed.index_add_(0, ctx.saved_tensors[0], gradient.float())[: ctx.tokens].to(gradient.dtype), None, None


@dataclass(frozen=True)
class Bidirectional(AttentionLayout):
    runs: list[tuple[int, int]]
    """Neighbours of one length, which are one batch without any copy: how many, and that length."""
    longest: int
    starts: Tensor | None
    """For the flash kernel, where there is one."""

    @classmethod
    def of(cls, tree: PrefixTree, device: torch.device, dtype: torch.dtype) -> Self:
        lengths = [length for _, length in tree.branches]
        starts = torch.tensor(np.cumsum([0, *lengths]), dtype=torch.int32) if has_kernel(device, dtype) else None
        return cls([(len(list(run)), length) for length, run in groupby(lengths)], max(lengths), starts)

    def attend(self, query: Tensor, key: Tensor, value: Tensor, scoring: Scoring) -> Tensor:
        if scoring.changes_scores or scoring.chunk:
            raise UnpackableError("changes the scores of attention in both directions")
        if self.starts is None or not takes_heads(query, value):
            return self._run_by_run(query, key, value, scoring)  # type: ignore[no-any-return]
        # Without a window, torch 2.14 would hand the call to cuDNN, which plans anew for each pack.
        reach = scoring.window - 1 if scoring.window else self.longest
        starts = self.starts, self.starts
        return attend(query, key, value, starts, self.longest, scoring.scale_for(query), (reach, reach))

    @torch.compiler.disable  # type: ignore[untyped-decorator]  # Each pack has its own runs.
    def _run_by_run(self, query: Tensor, key: Tensor, value: Tensor, scoring: Scoring) -> Tensor:
        if key.shape != query.shape:
            key, value = (part.repeat_interleave(query.shape[1] // key.shape[1], dim=1) for part in (key, value))
        if len(self.runs) == 1:
            return _within_rows(query, key, value, self.longest, scoring)
        parts = (part.split([count * length for count, length in self.runs]) for part in (query, key, value))
        runs = zip(*parts, self.runs, strict=True)
        return torch.cat([_within_rows(query, key, value, length, scoring) for query, key, value, (_, length) in runs])


def _within_rows(query: Tensor, key: Tensor, value: Tensor, length: int, scoring: Scoring) -> Tensor:
    query, key, value = (part.unflatten(0, (-1, length)).transpose(1, 2) for part in (query, key, value))
    is_seen = None
    if window := scoring.within(length).window:
        is_seen = query.new_ones((length, length), dtype=torch.bool).tril(window - 1).triu(1 - window)
    output = functional.scaled_dot_product_attention(query, key, value, is_seen, scale=scoring.scale)
    return output.transpose(1, 2).flatten(0, 1)
