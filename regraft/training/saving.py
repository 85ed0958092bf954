"""Decides when a checkpoint is due, and writes it."""

import time

from safetensors.torch import load_file, save_file

from regraft import folders
from regraft.lora.files import ADAPTER_WEIGHTS
from regraft.lora.folding import trained_part
from regraft.models.card import CARD, Card
from regraft.runs.folder import checkpoint_path
from regraft.training import checkpoints
from regraft.training.checkpoints import OPTIMIZER, STATE, TrainingState
from regraft.training.engine import Engine
from regraft.training.flat import Tensors
from regraft.training.launch import TrainJob
from regraft.training.world import World


class Saver:
    """Every rank must call each method."""

    def __init__(self, job: TrainJob, card: Card, engine: Engine, world: World) -> None:
        self._job, self._card, self._engine, self._world = job, card, engine, world
        self._saved_at = time.monotonic()

    def is_due(self, step: int) -> bool:
        setup = self._job.setup
        if step == self._job.last_step or step % setup.save_every == 0:
            return True
        return self._world.any(time.monotonic() - self._saved_at >= setup.save_every_minutes * 60)

    def save(self, state: TrainingState) -> None:
        job, trained, moments = self._job, self._engine.weights(), self._engine.moments()
        if self._world.is_first:
            with folders.publish(checkpoint_path(job.checkpoints, state.steps)) as out:
                checkpoints.copy_adapter(job.initial_adapter, out, leave_out=(ADAPTER_WEIGHTS,))
                save_file(
                    _folded(load_file(job.initial_adapter / ADAPTER_WEIGHTS), trained),
                    out / ADAPTER_WEIGHTS,
                    metadata={"format": "pt"},
                )
                save_file(moments, out / OPTIMIZER)
                state.save(out / STATE)
                self._card.at_step(state.steps, job.plan.steps).save(out / CARD)
            checkpoints.prune(job.checkpoints, state.steps, job.setup.keep_checkpoints)
        self._world.total(0)  # Nobody leaves until the checkpoint is on disk.
        self._saved_at = time.monotonic()


def _folded(initial: Tensors, trained: Tensors) -> Tensors:
    """In fp32, whatever an earlier release stored the start in."""
    weights = initial | {name: initial[name].float().clone() for name in trained}
    for name, tensor in trained.items():
        trained_part(weights[name], tensor).copy_(tensor)
    return weights
