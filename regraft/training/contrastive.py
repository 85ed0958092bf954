"""The objective of an embedder. A step's loss needs all its vectors at once, so it has two phases.

First every rank embeds its texts, and all get the loss's gradient for each vector. Then each micro-batch takes that
gradient back through the model. One whose activations found no room in memory is run again for that: gradient caching.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import accumulate

import torch
from torch import Tensor

from regraft.data.embedding.drawing import Drawn
from regraft.data.embedding.texts import Tokens
from regraft.packing.embedding_paths import EmbeddingPath
from regraft.training.contrast import Candidates, ContrastiveLoss, DistinctTexts
from regraft.training.objective import Term
from regraft.training.world import World

_FILLER = Tokens([0])


@dataclass(frozen=True)
class _MicroBatch:
    numbers: list[int]
    """Of its texts among the step's. It is empty for a filler."""
    embed: Callable[[], Tensor]
    tokens: int


@dataclass(frozen=True)
class Contrastive:
    path: EmbeddingPath
    loss: ContrastiveLoss
    world: World
    micro_batch_tokens: int
    kept_tokens: int
    """Whose activations fit in memory together. One micro-batch's always do."""
    in_lockstep: bool = False
    """Under ZeRO-3 a pass needs every rank's shards, so all ranks make the same passes."""

    def terms(self, batch: Sequence[Drawn]) -> list[Term]:
        distinct = DistinctTexts()
        candidates = Candidates.of(batch, distinct).to(self.world.device)
        micro_batches = self._micro_batches(distinct.texts)
        totals = accumulate(one.tokens for one in micro_batches)
        kept = 1 if self.in_lockstep else max(1, sum(total <= self.kept_tokens for total in totals))
        step = _Step(micro_batches, kept, len(distinct.texts), partial(self.loss, candidates=candidates), self.world)
        return [partial(step.term, number) for number in range(len(micro_batches))]

    def _micro_batches(self, texts: list[Tokens]) -> list[_MicroBatch]:
        """At least one, since every rank takes part in gathering the vectors."""
        dealt = self.path.deal(texts, self.world.size) if self.world.size > 1 else [list(range(len(texts)))]
        hands = [self._split(hand, texts) for hand in dealt]
        own = hands[self.world.rank]
        passes = max(map(len, hands)) if self.in_lockstep else max(1, len(own))
        chosen = [(numbers, [texts[n] for n in numbers] or [_FILLER]) for numbers in own + [[]] * (passes - len(own))]
        return [_MicroBatch(numbers, self.path.stage(some), sum(map(len, some))) for numbers, some in chosen]

    def _split(self, hand: list[int], texts: list[Tokens]) -> list[list[int]]:
        groups = self.path.split([texts[number] for number in hand], self.micro_batch_tokens)
        return [[hand[place] for place in group] for group in groups]


class _Step:
    def __init__(
        self, micro_batches: list[_MicroBatch], kept: int, texts: int, loss: Callable[[Tensor], Tensor], world: World
    ) -> None:
        self._micro_batches, self._kept, self._texts, self._loss, self._world = micro_batches, kept, texts, loss, world
        self._with_graphs: dict[int, Tensor] = {}

    def term(self, number: int) -> Tensor:
        """Its gradient is the micro-batch's part of the loss's. The first one's value is the rank's share of it."""
        share = self._embed_all() if number == 0 else 0.0
        vectors = self._with_graphs.pop(number) if number < self._kept else self._embed(number)
        along_gradient = (vectors * self._gradient[self._micro_batches[number].numbers]).sum()
        return along_gradient - along_gradient.detach() + share

    def _embed_all(self) -> Tensor:
        self._seeds: list[int] = torch.randint(2**62, (len(self._micro_batches),)).tolist()
        found = {}
        for number in reversed(range(len(self._micro_batches))):  # Those that are kept come last, and go first.
            with torch.set_grad_enabled(number < self._kept):
                found[number] = self._embed(number)
        self._with_graphs = {number: found[number] for number in range(self._kept)}
        vectors = found[0].new_zeros((self._texts, found[0].shape[1]))
        for number, own in found.items():
            vectors[self._micro_batches[number].numbers] = own.detach()
        loss = self._loss(self._world.sum_in_place(vectors).requires_grad_())
        (self._gradient,) = torch.autograd.grad(loss, vectors)
        return loss.detach() / self._world.size

    def _embed(self, number: int) -> Tensor:
        torch.manual_seed(self._seeds[number])  # A second pass must drop what the first one dropped.
        micro_batch = self._micro_batches[number]
        return micro_batch.embed()[: len(micro_batch.numbers)]
