"""Keeps evaluation going on a GPU that is too small for its batches."""

import logging
from collections.abc import Callable
from typing import TypeVar

import torch

from regraft.errors import RegraftError

log = logging.getLogger(__name__)

FORWARD_TOKENS = {"cpu": 1024, "cuda": 4096}
"""In a batch whose logits are all kept."""

Item = TypeVar("Item")
Outcome = TypeVar("Outcome")


def within_memory(work: Callable[[list[Item]], list[Outcome]], batch: list[Item]) -> list[Outcome]:
    """`work(batch)`, in halves if the whole does not fit."""
    try:
        return work(batch)
    except torch.OutOfMemoryError:
        if len(batch) == 1:
            raise RegraftError(
                "Out of GPU memory on one evaluation row. Allow fewer new tokens, or use bf16 (merge.dtype, --dtype)."
            ) from None
    # Only out here has the traceback let go of the failed attempt's tensors.
    log.debug("A batch of %d rows does not fit the GPU, and is halved.", len(batch))
    middle = len(batch) // 2
    return within_memory(work, batch[:middle]) + within_memory(work, batch[middle:])
