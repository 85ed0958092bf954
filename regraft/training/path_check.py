"""Tests the fast path against the model's own forward pass, on the run's own rows."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch

from regraft.data.examples import Example
from regraft.data.plain_loss import row_losses
from regraft.errors import first_line
from regraft.models.loading import Model
from regraft.training.flat import FlatAdapter
from regraft.training.packed_loss import packed_hidden_states, packed_loss

# bf16's rounding hides much, which is why the faults that are known have exact tests of their own.
_TOLERANCES = {torch.float32: 1e-3, torch.bfloat16: 0.15}
_LARGE_LOGIT = 64.0


def objection_to_fast_path(model: Model, adapter: FlatAdapter, examples: Sequence[Example]) -> str | None:
    """Why this model needs the plain path, or None. Give the longest example first, and at least two."""
    try:
        if _changes_logits(model, examples[-1]):
            return "the model scales or caps its logits"
        if _rows_leak(model, examples[-2:]):
            return "packed rows would see each other in this model"
        with _active_lora(model):
            return _compare(model, adapter, examples)
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # An architecture can refuse packed rows in any way.
        adapter.take_gradient()
        return f"the model does not take packed rows ({first_line(error)})"


@torch.no_grad()
def _changes_logits(model: Model, example: Example) -> bool:
    """A cap barely touches small logits, so a large one is planted in the head's output."""
    head = model.get_output_embeddings()
    with head.register_forward_hook(lambda _, __, logits: torch.full_like(logits, _LARGE_LOGIT)):
        logits = model(input_ids=torch.tensor([example.input_ids[:2]], device=model.device), use_cache=False).logits
    return bool((logits != _LARGE_LOGIT).any())


def _rows_leak(model: Model, pair: Sequence[Example]) -> bool:
    """When rows are isolated, the second has a gradient of exactly zero in the first, in any precision."""
    embedded: list[torch.Tensor] = []

    def watch(_: object, __: object, output: torch.Tensor) -> torch.Tensor:
        embedded.append(output.detach().requires_grad_())
        return embedded[-1].clone()

    first, second = (Example(example.input_ids[:8], example.labels[:8]) for example in pair)
    with model.get_input_embeddings().register_forward_hook(watch):
        hidden = packed_hidden_states(model, [first, second])[len(first) :]
    (gradient,) = torch.autograd.grad((hidden * torch.randn_like(hidden)).sum(), embedded[0])
    return bool(gradient[0, : len(first)].any())


@contextmanager
def _active_lora(model: Model) -> Iterator[None]:
    """A new adapter's B is zero, which makes A's gradient zero on either path."""
    matrices = [parameter.data for name, parameter in model.named_parameters() if "lora_B" in name]
    originals = [matrix.clone() for matrix in matrices]
    try:
        for matrix in matrices:
            matrix.normal_(std=0.01)
        yield
    finally:
        for matrix, original in zip(matrices, originals, strict=True):
            matrix.copy_(original)


def _compare(model: Model, adapter: FlatAdapter, examples: Sequence[Example]) -> str | None:
    fast_loss = packed_loss(model, examples)
    adapter.accumulate(fast_loss)
    fast_gradient, plain_loss = adapter.take_gradient(), 0.0
    for example in examples:
        loss = row_losses(model, [example]).sum()
        adapter.accumulate(loss)
        plain_loss += loss.item()
    plain_gradient = adapter.take_gradient()
    tolerance = _TOLERANCES[model.dtype]
    loss_gap = abs(fast_loss.item() - plain_loss) / max(plain_loss, 1.0)
    gradient_gap = ((fast_gradient - plain_gradient).norm() / plain_gradient.norm()).item()
    if loss_gap <= tolerance and gradient_gap <= tolerance:
        return None
    return f"on packed rows its loss is off by {loss_gap:.2%}, and the gradient by {gradient_gap:.2%}"
