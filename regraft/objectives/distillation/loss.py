"""The KL divergence from a teacher of which only the likeliest tokens are known, mixed with the cross-entropy.

All other tokens count as one more token, for both models. That is a lower bound on the whole divergence, is least
where the student equals the teacher, and is exact when no token is left out.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from regraft.data.tokenize import Example
from regraft.forward.attention import moved
from regraft.forward.paths import ModelPath, targets_of
from regraft.objectives.distillation.store import StudentExample
from regraft.objectives.distillation.top_tokens import TopTokens

_TINY = 1e-30


class SoftTargets(NamedTuple):
    """Each has a line for each label of a micro-batch."""

    ids: Tensor
    chances: Tensor
    rest: Tensor
    labels: Tensor
    answer_weights: Tensor

    def loss_with_gradient(self, logits: Tensor, numbers: Tensor) -> tuple[Tensor, Tensor]:
        ids, chances, rest, labels, weights = (part[numbers] for part in self)
        log_ours, ids = logits.log_softmax(-1, dtype=torch.float32), ids.long()
        of_top, of_label = log_ours.gather(1, ids), log_ours.gather(1, labels)
        # Summed by themselves, since 1 less the top tokens' share would be mostly rounding.
        others = log_ours.exp_().scatter_(1, ids, 0)
        our_rest = others.sum(1, keepdim=True).clamp_(min=_TINY)
        divergence = (chances.xlogy(chances) - chances * of_top).sum(1, keepdim=True) + rest.xlogy(rest / our_rest)
        gradient = others.mul_(1 - (1 - weights) * rest / our_rest)
        gradient.scatter_(1, ids, of_top.exp() - (1 - weights) * chances).scatter_add_(1, labels, -weights)
        return ((1 - weights) * divergence - weights * of_label)[:, 0], gradient.to(logits.dtype)


class DistillationLoss:
    def __init__(self, top_tokens: TopTokens, answer_weight: float) -> None:
        self._top_tokens, self._answer_weight = top_tokens, answer_weight

    def __call__(self, path: ModelPath, examples: Sequence[Example], batch: Sequence[Example]) -> Callable[[], Tensor]:
        """One micro-batch's part of the mean over all label tokens of `batch`."""
        summed = path.stage_other_loss(examples, self._targets(examples, path.model.device).loss_with_gradient)
        weight = 1 / sum(example.label_count for example in batch)
        return lambda: summed() * weight

    def _targets(self, examples: Sequence[Example], device: torch.device) -> SoftTargets:
        found, weights = zip(*map(self._of_example, examples), strict=True)
        lines, counts = np.concatenate(found), [example.label_count for example in examples]
        ids, chances, rest = (torch.from_numpy(lines[name].copy()) for name in ("ids", "chances", "rest"))
        columns = rest, targets_of(examples), torch.from_numpy(np.repeat(weights, counts).astype(np.float32))
        return SoftTargets(*(moved(part, device) for part in (ids, chances, *(one[:, None] for one in columns))))

    def _of_example(self, example: Example) -> tuple[np.ndarray, float]:
        if isinstance(example, StudentExample) and example.sequences:
            return self._top_tokens.of(example.sequences), self._answer_weight
        return np.zeros(example.label_count, self._top_tokens.table.dtype), 1.0
