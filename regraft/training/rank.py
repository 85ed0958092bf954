"""What each rank's process does: load, resume, loop and save."""

import logging
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import islice

from peft.tuners.lora import LoraLayer
from safetensors.torch import load_file
from torch import nn

from regraft.errors import StoppedError
from regraft.lora.files import ADAPTER_WEIGHTS
from regraft.models.card import CARD, Card
from regraft.models.loading import Model
from regraft.models.machine import keep_freed_memory, resolve_precision
from regraft.training.checkpoints import OPTIMIZER, STATE, TrainingState
from regraft.training.engine import Engine
from regraft.training.history import Step, append_step, rewind_history
from regraft.training.launch import TrainJob
from regraft.training.loop import train_steps
from regraft.training.saving import Saver
from regraft.training.setup import Settled
from regraft.training.task import TrainingTask
from regraft.training.trainee import Trainee, load_trainee
from regraft.training.world import World

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Rank:
    world: World
    trainee: Trainee
    engine: Engine
    task: TrainingTask
    state: TrainingState
    card: Card


def train_rank(job: TrainJob) -> Iterator[Settled | Step]:
    """Trains to the last step. The first rank yields what was settled on, and then each step's record."""
    with started_rank(job) as rank:
        world, task, state = rank.world, rank.task, rank.state
        path, settled = task.choose_path()
        log.info("Training in %s on %d %s: %s.", rank.card.precision, world.size, _devices(world), settled.in_words())
        if world.is_first:
            yield settled
        keep_freed_memory()
        enable_lora_dropout(rank.trainee.model)
        steps = train_steps(rank.engine, task.loss(path, settled), task.batch, job.plan, world, state.steps)
        saver = Saver(job, rank.card, rank.engine, world)
        due = islice(steps, job.last_step - state.steps)
        yield from _record(due, job, state.model_copy(update=settled.model_dump()), saver, world)


@contextmanager
def started_rank(job: TrainJob) -> Iterator[Rank]:
    world = World.join(job.setup.stall_minutes)
    precision = resolve_precision(job.plan.precision)
    trainee = load_trainee(job, precision, world)
    engine, state = _start_engine(job, trainee, world)
    card = Card.load(job.initial_adapter / CARD).model_copy(update={"precision": precision})
    with job.objective.training_task(trainee, job, world) as task:
        yield Rank(world, trainee, engine, task, state, card)


def _record(steps: Iterator[Step], job: TrainJob, state: TrainingState, saver: Saver, world: World) -> Iterator[Step]:
    with _stop_requests() as stop_requested:
        for step in steps:
            state = _advanced(state, step)
            if world.is_first:
                append_step(job.history, step)
            stopping = world.any(stop_requested.is_set()) and step.step < job.plan.steps
            if saver.is_due(step.step) or stopping:
                saver.save(state)
            if world.is_first:
                yield step
            if stopping:
                raise StoppedError(f"Training was asked to stop, and saved step {step.step}. Run again to resume.")


def _devices(world: World) -> str:
    return ("GPU" if world.device.type == "cuda" else "CPU rank") + "s" * (world.size > 1)


def enable_lora_dropout(model: Model) -> None:
    for layer in model.modules():
        if isinstance(layer, LoraLayer) and isinstance(layer, nn.Module):
            layer.lora_dropout.train()
            layer.training = True  # DoRA asks the layer. Its `train` would reach the base's layer too.


def _start_engine(job: TrainJob, trainee: Trainee, world: World) -> tuple[Engine, TrainingState]:
    weights = load_file((job.resume_from or job.initial_adapter) / ADAPTER_WEIGHTS)
    engine, state = Engine(trainee, weights, job.plan, world, job.lr_ratio), TrainingState()
    if job.resume_from:
        state = TrainingState.load(job.resume_from / STATE)
        engine.restore_moments(load_file(job.resume_from / OPTIMIZER), state.steps)
    if world.is_first:
        rewind_history(job.history, state.steps)
    return engine, state.model_copy(update={"resumed_from_step": state.steps, "ranks": world.size})


def _advanced(state: TrainingState, step: Step) -> TrainingState:
    totals = {"tokens": state.tokens + step.tokens, "seconds": state.seconds + step.seconds}
    return state.model_copy(update={"steps": step.step, "final_loss": step.loss, **totals})


@contextmanager
def _stop_requests() -> Iterator[threading.Event]:
    """Turns SIGTERM and Ctrl-C into a request, so that the step can finish and be saved."""
    requested = threading.Event()
    previous = {number: signal.signal(number, lambda *_: requested.set()) for number in (signal.SIGTERM, signal.SIGINT)}
    try:
        yield requested
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
