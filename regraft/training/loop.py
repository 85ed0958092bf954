"""The training loop."""

import math
import time
from collections.abc import Iterator

import numpy as np
import torch

from regraft.data.store import TokenStore
from regraft.errors import RegraftError
from regraft.training.engine import Engine
from regraft.training.history import Step
from regraft.training.objective import Objective
from regraft.training.plan import BatchOrder, Plan
from regraft.training.world import World


def train_steps(
    engine: Engine, objective: Objective, store: TokenStore, plan: Plan, world: World, steps_done: int
) -> Iterator[Step]:
    """Yields after each update. A step depends only on its number and the engine's state, so resuming is exact."""
    order = BatchOrder(store, plan.seed, plan.batch_size)
    for step in range(steps_done + 1, plan.steps + 1):
        started = time.perf_counter()
        torch.manual_seed(int(np.random.SeedSequence([plan.seed, step, world.rank]).generate_state(1)[0]))  # dropout
        batch = [store[position] for position in order.positions(step)]
        own_loss = torch.zeros((), device=world.device)
        for term in objective.losses(batch):
            engine.backward(term)
            own_loss += term.detach()
        loss = _finite(world.total(own_loss), "loss", step)
        grad_norm = _finite(engine.step(plan.lr_at(step)), "gradient", step)
        yield Step(
            step=step,
            loss=loss,
            lr=plan.lr_at(step),
            grad_norm=grad_norm,
            tokens=sum(map(len, batch)),
            seconds=time.perf_counter() - started,
            peak_memory=world.peak_memory(),
        )


def _finite(value: float, name: str, step: int) -> float:
    """Left to DeepSpeed, such a step would be skipped in silence or would spoil the weights, depending on the stage."""
    if not math.isfinite(value):
        raise RegraftError(
            f"Training stopped at step {step}: the {name} is not finite ({value}). Earlier checkpoints are kept. "
            "Lower train.lr, or check the base's weights."
        )
    return value
