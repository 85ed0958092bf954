"""What the loop minimises."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Protocol

import torch

from regraft.data import batching
from regraft.data.examples import Example
from regraft.data.plain_loss import row_losses
from regraft.models.loading import Model
from regraft.training.packed_loss import packed_loss


class Objective(Protocol):
    def losses(self, batch: Sequence[Example]) -> Iterator[torch.Tensor]:
        """This rank's terms of the step's loss, one for each micro-batch. Over all ranks they add up to that loss."""
        ...


@dataclass(frozen=True)
class LanguageModelling:
    """The mean over all label tokens of the step, however its rows fall among ranks and micro-batches."""

    model: Model
    fast_path: bool
    micro_batch_tokens: int
    rank: int = 0
    ranks: int = 1

    def losses(self, batch: Sequence[Example]) -> Iterator[torch.Tensor]:
        label_count = sum(example.label_count for example in batch)
        mine = [batch[position] for position in batching.deal(list(map(len, batch)), self.ranks)[self.rank]]
        group = batching.pack if self.fast_path else batching.group_by_length
        summed_loss = packed_loss if self.fast_path else row_losses
        for positions in group(list(map(len, mine)), self.micro_batch_tokens):
            yield summed_loss(self.model, [mine[position] for position in positions]).sum() / label_count
