"""The fast path: rows laid end to end without padding, and logits only where there is a label."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import nn
from torch.nn import functional

from regraft.data.examples import UNTRAINED, Example
from regraft.models.loading import Model

# Label positions for each pass through the head. With 128,000 tokens, their fp32 logits take half a gigabyte.
_CHUNK = 1024


def packed_loss(model: Model, examples: Sequence[Example]) -> torch.Tensor:
    """The loss summed over all the examples' label tokens."""
    targets = [label for example in examples for label in [*example.labels[1:], UNTRAINED]]
    labelled = [position for position, target in enumerate(targets) if target != UNTRAINED]
    hidden = packed_hidden_states(model, examples)[torch.tensor(labelled, device=model.device)]
    head = model.get_output_embeddings()
    trained = [parameter for parameter in head.parameters() if parameter.requires_grad]
    kept_targets = torch.tensor([targets[position] for position in labelled], device=model.device)
    loss: torch.Tensor = _ChunkedCrossEntropy.apply(head, kept_targets, hidden, *trained)  # type: ignore[no-untyped-call]
    return loss


def packed_hidden_states(model: Model, examples: Sequence[Example]) -> torch.Tensor:
    input_ids = [token for example in examples for token in example.input_ids]
    positions = [position for example in examples for position in range(len(example))]
    # transformers separates rows where the positions restart, but only if it is given neither a mask nor a cache.
    output = model.get_base_model().base_model(
        input_ids=torch.tensor([input_ids], device=model.device),
        position_ids=torch.tensor([positions], device=model.device),
        use_cache=False,
    )
    hidden: torch.Tensor = output.last_hidden_state[0]
    return hidden


class _ChunkedCrossEntropy(torch.autograd.Function):
    """Makes each chunk's gradient in the forward pass, so its logits are neither kept nor computed twice."""

    @staticmethod
    def forward(
        ctx: Any, head: nn.Module, targets: torch.Tensor, hidden: torch.Tensor, *trained: torch.Tensor
    ) -> torch.Tensor:
        total = hidden.new_zeros((), dtype=torch.float32)
        of_hidden, of_trained = [], [torch.zeros_like(parameter, dtype=torch.float32) for parameter in trained]
        for states, wanted in zip(hidden.detach().split(_CHUNK), targets.split(_CHUNK), strict=True):
            with torch.enable_grad():
                loss = functional.cross_entropy(head(states.requires_grad_()).float(), wanted, reduction="sum")
                of_states, *of_parameters = torch.autograd.grad(loss, [states, *trained], materialize_grads=True)
            total += loss
            of_hidden.append(of_states)
            for summed, gradient in zip(of_trained, of_parameters, strict=True):
                summed += gradient
        ctx.save_for_backward(torch.cat(of_hidden), *of_trained)
        return total

    @staticmethod
    def backward(ctx: Any, of_total: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        return None, None, *(gradient * of_total for gradient in ctx.saved_tensors)
