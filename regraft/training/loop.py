"""The one training loop."""

import math
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Sized
from typing import Any, NamedTuple, Protocol, TypeVar

import numpy as np
import torch

from regraft.errors import RegraftError
from regraft.training.checkpoints import Step
from regraft.training.deepspeed import Engine
from regraft.training.distributed import World
from regraft.training.schedule import Plan
from regraft.training.whole_model import WholeModelEngine

AnyEngine = Engine | WholeModelEngine
Row_contra = TypeVar("Row_contra", contravariant=True)


class Measured(NamedTuple):
    """A micro-batch's part of the loss, and of some named metrics. Every process must give the same names in a step."""

    loss: torch.Tensor
    metrics: Mapping[str, torch.Tensor]

    @classmethod
    def of(cls, result: "torch.Tensor | Measured") -> "Measured":
        return result if isinstance(result, Measured) else cls(result, {})


Term = Callable[[], torch.Tensor | Measured]


class StepLoss(Protocol[Row_contra]):
    def terms(self, batch: Sequence[Row_contra]) -> Iterable[Term]:
        """This process's micro-batches. Over all processes, what they return adds up to the step's loss.

        It is called before the previous step's update, so it must not run the model. A generator may, since its body
        runs only after that update. So a step can sample before its loss.
        """
        ...


def train_steps(
    engine: AnyEngine,
    loss: StepLoss[Any],
    batch_of: Callable[[int], Sequence[Sized]],
    plan: Plan,
    world: World,
    steps_done: int,
) -> Iterator[Step]:
    """Yields after each update. A step depends only on its number and the engine's state, so resuming is exact."""

    def prepare(step: int) -> tuple[Sequence[Sized], Iterable[Term]]:
        return (batch := batch_of(step)), loss.terms(batch)

    started, coming = time.perf_counter(), None
    for step in range(steps_done + 1, plan.steps + 1):
        batch, terms = coming or prepare(step)
        _seed_dropout([plan.seed, step, world.rank], world.device)
        own_loss, own_metrics = _backward(engine, terms, world.device)
        # The host has only queued that work, and has time until a GPU is done. In a thread, this would hold up the
        # queueing, since both need the interpreter.
        coming = prepare(step + 1) if step < plan.steps else None
        grad_norm = engine.step(plan.lr_at(step))
        yield Step(
            step=step,
            loss=_finite(world.total(own_loss), "loss", step),
            lr=plan.lr_at(step),
            grad_norm=_finite(grad_norm, "gradient", step),
            tokens=sum(map(len, batch)),
            seconds=time.perf_counter() - started,
            peak_memory=world.peak_memory(),
            metrics={name: world.total(part) for name, part in own_metrics.items()} or None,
        )
        started = time.perf_counter()


def _backward(engine: AnyEngine, terms: Iterable[Term], device: torch.device) -> Measured:
    """Returns this process's sums."""
    loss, metrics = torch.zeros((), device=device), dict[str, torch.Tensor]()
    for term in terms:
        measured = Measured.of(term())
        loss += engine.backward(measured.loss)
        metrics |= {name: metrics.get(name, 0) + part.detach() for name, part in measured.metrics.items()}
        del measured  # Its graph holds gathered weights and a chunk's gradient.
    return Measured(loss, metrics)


def _seed_dropout(entropy: list[int], device: torch.device) -> None:
    """`torch.manual_seed` would record a stack trace for each kind of device that is not in use."""
    seed = int(np.random.SeedSequence(entropy).generate_state(1)[0])
    torch.default_generator.manual_seed(seed)
    if device.type == "cuda":
        torch.cuda.manual_seed(seed)


def _finite(value: float, name: str, step: int) -> float:
    """Left to DeepSpeed, such a step would be skipped in silence or would spoil the weights, depending on the stage."""
    if not math.isfinite(value):
        raise RegraftError(
            f"Training stopped at step {step}: the {name} is not finite ({value}). Earlier checkpoints are kept. "
            "Lower train.lr, or check the base's weights."
        )
    return value
