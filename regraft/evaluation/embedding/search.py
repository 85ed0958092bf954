"""Exact search in bounded memory: a block of queries meets the corpus a block at a time."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from regraft.data.embedding.layouts import Judged
from regraft.data.embedding.passages import Passages
from regraft.evaluation.outcomes import Ranking

QUERIES_AT_ONCE, PASSAGES_AT_ONCE = 1024, 4096
DEPTH = 100

Blocks = Iterable[tuple[int, Tensor]]
"""Scores as [queries, passages], each with the position of its first passage. -inf rules a passage out."""

_LAST_POSITION = 2**32 - 1


class Best:
    """Of equal scores the earlier passage wins. A corpus is in the order of its hashes, which favours none."""

    def __init__(self, count: int) -> None:
        self._count = count
        self._keys: Tensor | None = None

    def add(self, start: int, scores: Tensor) -> None:
        positions = torch.arange(start, start + scores.shape[1], device=scores.device)
        keys = _in_order(scores) << 32 | (_LAST_POSITION - positions)
        keys = keys if self._keys is None else torch.cat([self._keys, keys], dim=1)
        self._keys = keys.topk(min(self._count, keys.shape[1])).values

    def positions(self) -> list[list[int]]:
        assert self._keys is not None
        keys = self._keys.cpu()
        is_found = keys >> 32 > _in_order(torch.tensor(-torch.inf))
        return [
            (_LAST_POSITION - (own[found] & _LAST_POSITION)).tolist() for own, found in zip(keys, is_found, strict=True)
        ]


def _in_order(scores: Tensor) -> Tensor:
    """Whole numbers that sort as the floats do."""
    bits = scores.float().view(torch.int32).long()
    return torch.where(bits < 0, -(bits & 0x7FFFFFFF), bits)


def dot_products(queries: Tensor, vectors: NDArray[np.float32]) -> Iterator[tuple[int, Tensor]]:
    for start in range(0, len(vectors), PASSAGES_AT_ONCE):
        yield start, queries @ torch.tensor(vectors[start : start + PASSAGES_AT_ONCE], device=queries.device).T


@dataclass(frozen=True)
class Found:
    ranking: Ranking
    first: int | None
    """The position of the passage that came first."""
    loss: float
    """InfoNCE against all that is not relevant, as the mean over the query's positives."""


def search(queries: Sequence[Judged], corpus: Passages, blocks: Blocks, temperature: float) -> list[Found]:
    """A passage that is the query itself is no result, unless it is given as one."""
    positives = [corpus.positions([text.id for text in query.positives]) for query in queries]
    itself = corpus.positions([query.query_as_passage.id for query in queries])
    relevant = _Cells(positives)
    barred = _Cells([np.setdiff1d([own], relevant_ones) for own, relevant_ones in zip(itself, positives, strict=True)])
    best, of_positives, of_others = (
        Best(DEPTH),
        torch.empty(len(relevant.rows)),
        torch.full((len(queries),), -torch.inf),
    )
    for start, scores in blocks:
        scores[barred.within(start, scores)[1]] = -torch.inf
        best.add(start, scores)
        chosen, cells = relevant.within(start, scores)
        of_positives[chosen], scores[cells] = scores[cells].cpu() / temperature, -torch.inf
        of_others = of_others.logaddexp((scores / temperature).logsumexp(1).cpu())
    losses = torch.nn.functional.softplus(of_others[relevant.rows] - of_positives).split(list(map(len, positives)))
    return [
        Found(
            _ranking(ranked, dict(zip(own.tolist(), query.grades, strict=True))),
            next(iter(ranked), None),
            loss.mean().item(),
        )
        for query, own, ranked, loss in zip(queries, positives, best.positions(), losses, strict=True)
    ]


class _Cells:
    """Some passages of each query."""

    def __init__(self, positions: Sequence[NDArray[np.intp]]) -> None:
        self.rows = torch.from_numpy(np.repeat(np.arange(len(positions)), list(map(len, positions))))
        self._columns = torch.from_numpy(np.concatenate(positions))

    def within(self, start: int, scores: Tensor) -> tuple[Tensor, tuple[Tensor, Tensor]]:
        """Which of them a block has, and where."""
        chosen = (start <= self._columns) & (self._columns < start + scores.shape[1])
        return chosen, (self.rows[chosen], self._columns[chosen] - start)


def _ranking(ranked: list[int], grades: dict[int, int]) -> Ranking:
    hits = [(rank, grades[position]) for rank, position in enumerate(ranked, 1) if position in grades]
    return Ranking(hits=hits, grades=sorted(grades.values(), reverse=True))
