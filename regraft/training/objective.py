"""What the loop minimises."""

from collections.abc import Callable, Sequence
from typing import Protocol, TypeVar

import torch

Term = Callable[[], torch.Tensor]
Row_contra = TypeVar("Row_contra", contravariant=True)


class StepLoss(Protocol[Row_contra]):
    def terms(self, batch: Sequence[Row_contra]) -> list[Term]:
        """This rank's micro-batches. Over all ranks, what they return adds up to the step's loss.

        It is called ahead of the step and in another thread, so it must not run the model.
        """
        ...
