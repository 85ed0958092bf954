"""The loss by the model's own forward pass on padded rows. It is right for every architecture."""

from collections.abc import Sequence

import torch
from torch.nn import functional

from regraft.data.examples import UNTRAINED, Example
from regraft.models.loading import Model


def row_losses(model: Model, examples: Sequence[Example]) -> torch.Tensor:
    """Each example's loss, summed over its label tokens."""
    width = max(map(len, examples))

    def padded(rows: list[list[int]], filler: int) -> torch.Tensor:
        return torch.tensor([row + [filler] * (width - len(row)) for row in rows], device=model.device)

    # Padding is known by position, never by id: the pad token is often the stop token, which must be trained.
    input_ids = padded([example.input_ids for example in examples], 0)
    mask = padded([[1] * len(example) for example in examples], 0)
    targets = padded([example.labels[1:] for example in examples], UNTRAINED)
    logits = model(input_ids=input_ids, attention_mask=mask, use_cache=False).logits
    labelled = targets != UNTRAINED
    losses = functional.cross_entropy(logits[labelled].float(), targets[labelled], reduction="none")
    return losses.new_zeros(targets.shape).masked_scatter(labelled, losses).sum(dim=1)
