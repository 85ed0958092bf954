"""The cross-entropy of a language model's head, in chunks, so that all the logits never exist at once."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from regraft.models.loading import Model

# With 128,000 tokens, the fp32 logits of so many positions take half a gigabyte.
CHUNK = 1024
LossWithGradient = Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]


class Head(nn.Module):
    """The output layer, and what the model's config says is then done to the logits."""

    def __init__(self, model: Model, temperature: float = 1.0) -> None:
        super().__init__()
        self._temperature = temperature
        self.layer, config = model.get_output_embeddings(), model.config.get_text_config()
        self._cap: float | None = getattr(config, "final_logit_softcapping", None)
        multiplier, divisor = (getattr(config, name, None) or 1.0 for name in ("logit_scale", "logits_scaling"))
        self._factor: float = multiplier / divisor

    def forward(self, states: Tensor) -> Tensor:
        return tempered(self.finished(self.layer(states)), self._temperature)

    def finished(self, logits: Tensor) -> Tensor:
        logits = logits if self._factor == 1 else logits * self._factor
        return (logits / self._cap).tanh() * self._cap if self._cap else logits


def tempered(logits: Tensor, temperature: float) -> Tensor:
    return logits if temperature == 1 else logits / temperature


def loss_with_gradient(logits: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
    """Each token's loss and its gradient in the logits, in fewer passes over them than autograd would make."""
    log_probabilities, places = logits.log_softmax(-1, dtype=torch.float32), targets[:, None]
    wanted = log_probabilities.gather(1, places)
    # Rounded before the scatter, so that the compiler never stores the probabilities in fp32.
    probabilities = log_probabilities.exp_().to(logits.dtype)
    return -wanted[:, 0], probabilities.scatter_(1, places, wanted.expm1().to(logits.dtype))


def chunked_loss(head: nn.Module, hidden: Tensor, targets: Tensor, kernel: LossWithGradient) -> Tensor:
    trained = [parameter for parameter in head.parameters() if parameter.requires_grad]
    return _ChunkedLoss.apply(head, kernel, targets, hidden, *trained)  # type: ignore[no-any-return, no-untyped-call]


def numbered_loss(head: nn.Module, hidden: Tensor, kernel: LossWithGradient) -> Tensor:
    """For a kernel that looks its targets up by the positions' numbers."""
    return chunked_loss(head, hidden, torch.arange(len(hidden), device=hidden.device), kernel)


class _ChunkedLoss(torch.autograd.Function):
    """Makes each chunk's gradient in the forward pass, so its logits are neither kept nor computed twice."""

    @staticmethod
    def forward(
        ctx: Any, head: nn.Module, kernel: LossWithGradient, targets: Tensor, hidden: Tensor, *trained: Tensor
    ) -> Tensor:
        total = hidden.new_zeros((), dtype=torch.float32)
        of_hidden, of_trained = [], [torch.zeros_like(parameter, dtype=torch.float32) for parameter in trained]
        for states, wanted in zip(hidden.detach().split(CHUNK), targets.split(CHUNK), strict=True):
            with torch.enable_grad():
                logits = head(states.requires_grad_())
            loss, of_logits = kernel(logits.detach(), wanted)
            of_states, *of_head = torch.autograd.grad(logits, [states, *trained], of_logits, materialize_grads=True)
            total += loss.sum()
            of_hidden.append(of_states)
            for summed, gradient in zip(of_trained, of_head, strict=True):
                summed += gradient
        ctx.save_for_backward(torch.cat(of_hidden), *of_trained)
        return total

    @staticmethod
    def backward(ctx: Any, of_total: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, None, *(gradient * of_total for gradient in ctx.saved_tensors)


def token_losses(logits: Tensor, targets: Tensor) -> Tensor:
    return functional.cross_entropy(logits.float(), targets.to(logits.device), reduction="none")


def chunked_token_losses(head: nn.Module, hidden: Tensor, targets: Tensor, kernel: LossWithGradient) -> Tensor:
    """For a loss whose weight for each token is known only afterwards."""

    def of_chunk(states: Tensor, wanted: Tensor) -> Tensor:
        return token_losses(head(states), wanted)

    chunks = zip(hidden.split(CHUNK), targets.split(CHUNK), strict=True)
    if not torch.is_grad_enabled():
        return torch.cat([of_chunk(*chunk) for chunk in chunks])
    if any(parameter.requires_grad for parameter in head.parameters()):  # Their gradient needs those weights.
        return torch.cat([checkpoint(of_chunk, *chunk, use_reentrant=False) for chunk in chunks])
    return _TokenLosses.apply(head, kernel, targets, hidden)  # type: ignore[no-any-return, no-untyped-call]


class _TokenLosses(torch.autograd.Function):
    """A token's state bears on no other's loss. So its gradient can be made at once, and weighted later."""

    @staticmethod
    def forward(ctx: Any, head: nn.Module, kernel: LossWithGradient, targets: Tensor, hidden: Tensor) -> Tensor:
        losses, of_hidden = [], list[Tensor]()
        for states, wanted in zip(hidden.detach().split(CHUNK), targets.split(CHUNK), strict=True):
            with torch.enable_grad():
                logits = head(states.requires_grad_())
            own, of_logits = kernel(logits.detach(), wanted)
            losses.append(own)
            of_hidden += torch.autograd.grad(logits, states, of_logits)
        ctx.save_for_backward(torch.cat(of_hidden))
        return torch.cat(losses)

    @staticmethod
    def backward(ctx: Any, of_losses: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, None, ctx.saved_tensors[0] * of_losses[:, None]
