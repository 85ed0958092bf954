"""DPO, IPO, SimPO, ORPO and KTO, from the answers' summed log-probabilities. Tensors are [rows, 2]: good, then bad."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

from regraft.config.schema.preference import PreferenceConfig

# KTO's authors advise that the good answers' total weight be 1 to 4/3 of the bad ones'.
_LEAST_BALANCE, _MOST_BALANCE = 1, 4 / 3
_BELOW_CERTAINTY = -1e-6


class Answers(NamedTuple):
    log_probs: Tensor
    reference: Tensor
    """The same under the model at step 0."""
    tokens: Tensor
    """0 for an answer that the row lacks."""

    @property
    def log_ratios(self) -> Tensor:
        return self.log_probs - self.reference

    def per_token(self, sums: Tensor) -> Tensor:
        return sums / self.tokens.clamp(min=1)


def pair_rewards(answers: Answers, loss: str) -> Tensor:
    """What the loss wants to be higher for the good answer."""
    if loss in ("dpo", "ipo"):
        return answers.per_token(answers.log_ratios) if loss == "ipo" else answers.log_ratios
    means = answers.per_token(answers.log_probs)
    return means if loss == "simpo" else means - means.clamp(max=_BELOW_CERTAINTY).expm1().neg().log()


def pair_losses(rewards: Tensor, settings: PreferenceConfig) -> Tensor:
    """[rows]"""
    lead, beta = rewards[:, 0] - rewards[:, 1], settings.beta
    if settings.loss == "ipo":
        return (lead - 1 / (2 * beta)) ** 2
    if settings.loss == "orpo":
        return -beta * logsigmoid(lead)
    return -logsigmoid(beta * lead - (settings.margin if settings.loss == "simpo" else 0))


def kto_losses(log_ratios: Tensor, baseline: Tensor | float, beta: float, weights: tuple[float, float]) -> Tensor:
    good, bad = (beta * (log_ratios - baseline)).unbind(1)
    return torch.stack([weights[0] * (-good).sigmoid(), weights[1] * bad.sigmoid()], dim=1)


def kto_weights(good: float, bad: float) -> tuple[float, float]:
    """For so many answers of each kind. The rarer kind's is raised."""
    if not (good and bad):
        return 1.0, 1.0
    return max(1.0, _LEAST_BALANCE * bad / good), max(1.0, good / (_MOST_BALANCE * bad))
