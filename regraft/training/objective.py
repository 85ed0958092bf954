"""What the loop minimises."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Protocol, TypeVar

import torch

from regraft.data.examples import EMPTY, Example
from regraft.packing.paths import ModelPath

Term = Callable[[], torch.Tensor]
Row_contra = TypeVar("Row_contra", contravariant=True)

_FILLER = EMPTY.followed_by([0], [0])


class Objective(Protocol[Row_contra]):
    def terms(self, batch: Sequence[Row_contra]) -> list[Term]:
        """This rank's micro-batches. Over all ranks, what they return adds up to the step's loss.

        It is called ahead of the step and in another thread, so it must not run the model.
        """
        ...


@dataclass(frozen=True)
class LanguageModelling:
    """The mean over all label tokens of the step, however its rows fall among ranks and micro-batches."""

    path: ModelPath
    micro_batch_tokens: int
    rank: int = 0
    ranks: int = 1
    in_lockstep: bool = False
    """Under ZeRO-3 a pass needs every rank's shards, so a rank with fewer micro-batches runs weightless ones."""

    def terms(self, batch: Sequence[Example]) -> list[Term]:
        weight = 1 / sum(example.label_count for example in batch)
        hands = [[batch[number] for number in hand] for hand in self.path.deal(batch, self.ranks)]
        own = self._micro_batches(hands[self.rank])
        passes = max(len(self._micro_batches(hand)) for hand in hands) if self.in_lockstep else len(own)
        weighted = [(examples, weight) for examples in own] + [([_FILLER], 0.0)] * (passes - len(own))
        return [partial(_times, self.path.stage(examples), factor) for examples, factor in weighted]

    def _micro_batches(self, hand: list[Example]) -> list[list[Example]]:
        return [[hand[number] for number in group] for group in self.path.split(hand, self.micro_batch_tokens)]


def _times(loss: Term, factor: float) -> torch.Tensor:
    return loss() * factor
