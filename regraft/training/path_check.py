"""Tests a way of computing against the model's own forward pass, on the run's own rows."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from regraft.packing.check import TOLERANCES
from regraft.packing.paths import ForwardPath
from regraft.training.trainee import Trainee

AnyPath = ForwardPath[Any]


class Reference:
    """The loss and the gradient of some rows, computed one by one on the plain path."""

    def __init__(
        self, trainee: Trainee, plain: AnyPath, examples: Sequence[Any], as_loss: Callable[[Tensor], Tensor]
    ) -> None:
        self._trainee, self._examples, self._as_loss = trainee, examples, as_loss
        self._loss, self._gradient = self._compute(plain, [[example] for example in examples])

    def objection_to(self, path: AnyPath) -> str | None:
        loss, gradient = self._compute(path, [self._examples])
        tolerance = TOLERANCES[self._trainee.model.dtype]
        loss_gap = abs(loss - self._loss) / max(abs(self._loss), 1.0)
        gradient_gap = ((gradient - self._gradient).norm() / self._gradient.norm()).item()
        if loss_gap <= tolerance and gradient_gap <= tolerance:
            return None
        return f"on packed rows its loss is off by {loss_gap:.2%}, and the gradient by {gradient_gap:.2%}"

    def _compute(self, path: AnyPath, micro_batches: list[Sequence[Any]]) -> tuple[float, torch.Tensor]:
        adapter, total = self._trainee.adapter, 0.0
        with _active_lora(self._trainee), path.in_use():
            for examples in micro_batches:
                loss = self._as_loss(path.stage(examples)())
                adapter.accumulate(loss)
                self._trainee.release()
                total += loss.item()
        return total, adapter.take_gradient()


@contextmanager
def _active_lora(trainee: Trainee) -> Iterator[None]:
    """A new adapter's B is zero, which makes A's gradient zero on either path."""
    matrices = trainee.adapter.tensors_named("lora_B")
    originals = [matrix.clone() for matrix in matrices]
    random = torch.Generator(trainee.model.device).manual_seed(0)
    try:
        for matrix in matrices:
            matrix.normal_(std=0.01, generator=random)
        yield
    finally:
        for matrix, original in zip(matrices, originals, strict=True):
            matrix.copy_(original)
