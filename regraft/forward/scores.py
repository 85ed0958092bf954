"""How a layer scores its keys (in a window or a chunk, with a cap, beside sinks), and attention on dense batches."""

from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Self

import torch
from torch import Tensor
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

# The scores of more queries than this are not kept for the backward pass, but computed again.
_QUERIES_AT_ONCE = 512
_FEW_QUERIES = 32


@dataclass(frozen=True)
class Scoring:
    scale: float | None = None
    window: int | None = None
    """It counts the token itself."""
    chunk: int | None = None
    """Llama 4's: a token sees only its own stretch of so many positions."""
    softcap: float | None = None
    """Gemma 2's limit on a score."""
    sinks: Tensor | None = None
    """gpt-oss's: for each head, the score of one more key, whose value is zero."""

    @property
    def changes_scores(self) -> bool:
        """In a way that torch's kernels do not know."""
        return self.softcap is not None or self.sinks is not None

    def scale_for(self, query: Tensor) -> float:
        return float(query.shape[-1] ** -0.5) if self.scale is None else self.scale

    def within(self, length: int) -> Self:
        """Without the limits that rows of this length never reach."""
        window, chunk = (reach if reach and reach < length else None for reach in (self.window, self.chunk))
        return replace(self, window=window, chunk=chunk)

    def reach(self, positions: Tensor) -> Tensor:
        """How far back the queries at `positions` see."""
        reach = positions % self.chunk if self.chunk else positions
        return reach.clamp(max=self.window - 1) if self.window else reach


def attend_densely(query: Tensor, key: Tensor, value: Tensor, is_seen: Tensor | None, scoring: Scoring) -> Tensor:
    """On [batch, tokens, heads, width]. Without `is_seen` it is causal."""
    # On a CPU, torch's kernel is the slower way for few queries: by a tenth in fp32, and four times in bf16.
    if is_seen is not None and (scoring.changes_scores or (query.is_cpu and query.shape[1] <= _FEW_QUERIES)):
        return _in_blocks(query, key, value, is_seen, scoring)
    if query.is_cuda:  # There, grouped heads would rule out the memory-efficient kernel.
        key, value = (part.repeat_interleave(query.shape[2] // key.shape[2], dim=2) for part in (key, value))
    by_head = query.transpose(1, 2), key.transpose(1, 2), value.transpose(1, 2)
    options: dict[str, Any] = {"is_causal": is_seen is None, "scale": scoring.scale, "enable_gqa": not query.is_cuda}
    return functional.scaled_dot_product_attention(*by_head, is_seen, **options).transpose(1, 2)


def _in_blocks(query: Tensor, key: Tensor, value: Tensor, is_seen: Tensor, scoring: Scoring) -> Tensor:
    if query.shape[1] <= _QUERIES_AT_ONCE:
        return _by_scores(query, key, value, is_seen, scoring)
    attend = partial(checkpoint, _by_scores, use_reentrant=False)
    blocks = zip(query.split(_QUERIES_AT_ONCE, dim=1), is_seen.split(_QUERIES_AT_ONCE, dim=-2), strict=True)
    return torch.cat([attend(queries, key, value, seen, scoring) for queries, seen in blocks], dim=1)


def _by_scores(query: Tensor, key: Tensor, value: Tensor, is_seen: Tensor, scoring: Scoring) -> Tensor:
    """The heads that share their keys are one matrix, so scores are [batch, key heads, queries, group, keys]."""
    grouped = query.unflatten(2, (key.shape[2], -1)).transpose(1, 2)
    scores = (grouped.flatten(2, 3) @ key.permute(0, 2, 3, 1)).unflatten(2, grouped.shape[2:4]).float()
    scale = scoring.scale_for(query)
    if scoring.softcap is not None:
        scores, scale = (scores * (scale / scoring.softcap)).tanh(), scoring.softcap
    scores = torch.where(is_seen, 0.0, -torch.inf).unsqueeze(-2).add(scores, alpha=scale)
    if scoring.sinks is None:
        weights = scores.softmax(-1)
    else:
        sinks = scoring.sinks.float().view(key.shape[2], 1, -1, 1).expand(*scores.shape[:-1], 1)
        weights = torch.cat([scores, sinks], dim=-1).softmax(-1)[..., :-1]
    output: Tensor = weights.to(value.dtype).flatten(2, 3) @ value.transpose(1, 2)
    return torch.unflatten(output, 2, grouped.shape[2:4]).transpose(1, 2).flatten(2, 3)
