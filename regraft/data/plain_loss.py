"""The loss by the model's own forward pass on padded rows. It is right for every architecture."""

import inspect
from collections.abc import Sequence

import torch
from torch.nn import functional

from regraft.data.examples import UNTRAINED, Example
from regraft.models.loading import Model, without_peft


def row_losses(model: Model, examples: Sequence[Example]) -> torch.Tensor:
    """Each example's loss, summed over its label tokens."""
    logits = label_logits(model, examples)
    targets = [label for example in examples for label in example.labels[1:] if label != UNTRAINED]
    losses = functional.cross_entropy(logits.float(), torch.tensor(targets, device=logits.device), reduction="none")
    return torch.stack([own.sum() for own in losses.split([example.label_count for example in examples])])


def label_logits(model: Model, examples: Sequence[Example]) -> torch.Tensor:
    """The logits that predict each label, example after example."""
    width = max(map(len, examples))

    def padded(rows: list[list[int]], filler: int) -> torch.Tensor:
        return torch.tensor([row + [filler] * (width - len(row)) for row in rows])

    # Padding is known by position, never by id: the pad token is often the stop token, which must be trained.
    input_ids = padded([example.input_ids for example in examples], 0).to(model.device)
    mask = padded([[1] * len(example) for example in examples], 0).to(model.device)
    labelled = padded([example.labels[1:] for example in examples], UNTRAINED) != UNTRAINED
    can_skip = "logits_to_keep" in inspect.signature(without_peft(model).forward).parameters
    skipping = {"logits_to_keep": width - int(labelled.any(dim=0).int().argmax())} if can_skip else {}
    logits: torch.Tensor = model(input_ids=input_ids, attention_mask=mask, use_cache=False, **skipping).logits
    return logits[labelled[:, -logits.shape[1] :]]
