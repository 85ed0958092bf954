"""What each rank's process does: load, resume, loop and save."""

import logging
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from safetensors.torch import load_file

from regraft.config.schema import Precision
from regraft.data.examples import Example
from regraft.data.store import TokenStore
from regraft.errors import RegraftError
from regraft.models.card import CARD, Card
from regraft.models.jobs import ADAPTER_WEIGHTS
from regraft.models.loading import TORCH_DTYPES, Model, attach_adapter, load_model
from regraft.models.precision import best_precision
from regraft.models.tokenizer import load_tokenizer
from regraft.training.checkpoints import OPTIMIZER, STATE, TrainingState
from regraft.training.engine import Engine
from regraft.training.flat import FlatAdapter
from regraft.training.history import Step, append_step, rewind_history
from regraft.training.launch import TrainJob
from regraft.training.loop import train_steps
from regraft.training.objective import LanguageModelling
from regraft.training.path_check import objection_to_fast_path
from regraft.training.saving import Saver
from regraft.training.world import World

log = logging.getLogger(__name__)


def train_rank(job: TrainJob) -> Iterator[Step]:
    """Trains to the last step. The first rank yields each step's record."""
    try:
        yield from _train(job)
    except torch.OutOfMemoryError:
        raise RegraftError(
            f"The GPU ran out of memory. Lower train.micro_batch_tokens (now {job.setup.micro_batch_tokens}) and run "
            "again, which resumes. If one row is too much, lower data.max_length."
        ) from None


def _train(job: TrainJob) -> Iterator[Step]:
    world, store = World.join(job.setup.device), TokenStore(job.data)
    precision = best_precision() if job.plan.precision == "auto" else job.plan.precision
    model = _load(job, precision, world)
    adapter = FlatAdapter(model, TORCH_DTYPES[precision])
    fast_path = job.setup.fast_path and _fast_path_is_sound(model, adapter, store, world)
    _enable_lora_dropout(model)
    engine, state = _start_engine(job, adapter, world, fast_path)
    objective = LanguageModelling(model, fast_path, job.setup.micro_batch_tokens, world.rank, world.size)
    card = Card.load(job.initial_adapter / CARD).model_copy(update={"precision": precision})
    saver = Saver(job, card, engine, world)
    with _stop_requests() as stop_requested:
        for step in train_steps(engine, objective, store, job.plan, world, state.steps):
            state = _advanced(state, step)
            if world.is_first:
                append_step(job.history, step)
            stopping = world.any(stop_requested.is_set()) and step.step < job.plan.steps
            if saver.is_due(step.step) or stopping:
                saver.save(state)
            if world.is_first:
                yield step
            if stopping:
                raise RegraftError(f"Training was asked to stop, and saved step {step.step}. Run again to resume.")


def _load(job: TrainJob, precision: Precision, world: World) -> Model:
    """In evaluation mode, which keeps the base's own dropout off."""
    model = load_model(job.base.folder, precision, job.base.trust_remote_code, world.device)
    tokenizer = load_tokenizer(job.initial_adapter, job.base.trust_remote_code)
    return attach_adapter(model, job.initial_adapter, len(tokenizer), trainable=True)


def _enable_lora_dropout(model: Model) -> None:
    for name, module in model.named_modules():
        if name.endswith("lora_dropout"):
            module.train()


def _fast_path_is_sound(model: Model, adapter: FlatAdapter, store: TokenStore, world: World) -> bool:
    order = store.canonical_order()
    by_length = order[store.index["length"][order].argsort(kind="stable")]
    longest, *others = (store[position] for position in by_length[[-1, len(store) // 4, 0]])
    # The others are cut short, so that the check needs little more memory than the longest row's step will.
    examples = [longest, *(Example(other.input_ids[-32:], other.labels[-32:]) for other in others)]
    torch.manual_seed(0)
    objection = objection_to_fast_path(model, adapter, examples)
    if world.any(objection is not None):
        log.warning("Training takes the plain path, because %s.", objection or "another rank's check failed")
        return False
    return True


def _start_engine(job: TrainJob, adapter: FlatAdapter, world: World, fast_path: bool) -> tuple[Engine, TrainingState]:
    weights = load_file((job.resume_from or job.initial_adapter) / ADAPTER_WEIGHTS)
    engine, state = Engine(adapter, weights, job.plan, job.setup.deepspeed, world), TrainingState()
    if job.resume_from:
        state = TrainingState.load(job.resume_from / STATE)
        engine.restore_moments(load_file(job.resume_from / OPTIMIZER), state.steps)
    if world.is_first:
        rewind_history(job.history, state.steps)
    now = {"resumed_from_step": state.steps, "ranks": world.size, "zero": job.setup.zero, "fast_path": fast_path}
    return engine, state.model_copy(update=now)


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
