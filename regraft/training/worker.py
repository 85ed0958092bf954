"""What each training process does: load, resume, train and save, or for `regraft tune` measure memory and speed."""

import logging
import signal
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import islice

from safetensors.torch import load_file, save_file

from regraft.errors import StoppedError
from regraft.forward.losses import CHUNK
from regraft.lora.adapter import trained_part
from regraft.lora.files import ADAPTER_WEIGHTS
from regraft.models.metadata import METADATA_FILE, ModelMetadata
from regraft.runs.folder import checkpoint_path
from regraft.system import folders
from regraft.system.hardware import keep_freed_memory, offer_to_the_oom_killer, resolve_precision
from regraft.training import checkpoints
from regraft.training.checkpoints import OPTIMIZER, STATE, Step, TrainingState, append_step, rewind_history
from regraft.training.deepspeed import Engine, Tensors
from regraft.training.distributed import World
from regraft.training.engine_setup import EngineSettings
from regraft.training.launch import MemorySurvey, Timing, TimingJob, TrainJob
from regraft.training.loop import AnyEngine, train_steps
from regraft.training.task import TrainingTask
from regraft.training.trainable_model import TrainableModel, load_trainable

log = logging.getLogger(__name__)

# The heaviest step is looked for among so many.
_STEPS_SEEN = 100


class Saver:
    """Every process must call each method."""

    def __init__(self, job: TrainJob, worker: "TrainingWorker") -> None:
        self._job, self._metadata, self._task = job, worker.metadata, worker.task
        self._engine, self._world = worker.engine, worker.world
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
                self._task.save(out)
                self._metadata.at_step(state.steps, job.plan.steps).save(out / METADATA_FILE)
            checkpoints.prune(job.checkpoints, state.steps, job.setup.keep_checkpoints)
        self._world.total(0)  # Nobody leaves until the checkpoint is on disk.
        self._saved_at = time.monotonic()


def _folded(initial: Tensors, trained: Tensors) -> Tensors:
    """In fp32, whatever an earlier release stored the start in."""
    weights = initial | trained
    for name, tensor in trained.items():
        if tensor.shape != initial[name].shape:
            weights[name] = initial[name].float().clone()
            trained_part(weights[name], tensor).copy_(tensor)
    return weights


@dataclass(frozen=True)
class TrainingWorker:
    world: World
    trainable: TrainableModel
    engine: AnyEngine
    task: TrainingTask
    state: TrainingState
    metadata: ModelMetadata


def train_worker(job: TrainJob) -> Iterator[EngineSettings | Step]:
    """Trains to the last step. The first process yields what was settled on, and then each step's record."""
    with started_worker(job) as worker:
        world, task, state = worker.world, worker.task, worker.state
        path, engine_settings = task.choose_path()
        log.info(
            "Training in %s on %d %s: %s.",
            worker.metadata.precision,
            world.size,
            _devices(world),
            engine_settings.in_words(),
        )
        if world.is_first:
            yield engine_settings
        keep_freed_memory()
        worker.trainable.switch_dropout(True)
        steps = train_steps(worker.engine, task.loss(path, engine_settings), task.batch, job.plan, world, state.steps)
        saver = Saver(job, worker)
        due = islice(steps, job.last_step - state.steps)
        yield from _record(due, job, state.model_copy(update=engine_settings.model_dump()), saver, world)


@contextmanager
def started_worker(job: TrainJob) -> Iterator[TrainingWorker]:
    world = World.join(job.setup.stall_minutes)
    precision = resolve_precision(job.plan.precision)
    trainable = load_trainable(job, precision, world)
    engine, state = _start_engine(job, trainable, world)
    metadata = ModelMetadata.load(job.initial_adapter / METADATA_FILE).model_copy(update={"precision": precision})
    with job.objective.training_task(trainable, job, world) as task:
        yield TrainingWorker(world, trainable, engine, task, state, metadata)


def _record(steps: Iterator[Step], job: TrainJob, state: TrainingState, saver: Saver, world: World) -> Iterator[Step]:
    with _stop_requests() as stop_requests:
        for step in steps:
            state = _advanced(state, step)
            if world.is_first:
                append_step(job.history, step)
            stopping = world.any(bool(stop_requests)) and step.step < job.plan.steps
            if saver.is_due(step.step) or stopping:
                saver.save(state)
            if world.is_first:
                yield step
            if stopping:
                raise StoppedError(f"Training was asked to stop, and saved step {step.step}. Run again to resume.")


def _devices(world: World) -> str:
    return "GPU" + "s" * (world.size > 1) if world.device.type == "cuda" else "CPU process" + "es" * (world.size > 1)


def _start_engine(job: TrainJob, trainable: TrainableModel, world: World) -> tuple[AnyEngine, TrainingState]:
    weights = load_file((job.resume_from or job.initial_adapter) / ADAPTER_WEIGHTS)
    if trainable.engine:
        trainable.engine.assign(weights)
    engine, state = trainable.engine or Engine(trainable, weights, job.plan, world, job.lr_ratio), TrainingState()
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
def _stop_requests() -> Iterator[list[int]]:
    """Turns SIGTERM and Ctrl-C into a request, so that the step can finish and be saved."""
    # An Event has a lock, on which a second signal's handler could wait for ever inside the first's.
    received: list[int] = []
    stops = signal.SIGTERM, signal.SIGINT
    previous = {stop: signal.signal(stop, lambda number, _: received.append(number)) for stop in stops}
    try:
        yield received
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)


def survey_worker(job: TrainJob) -> Iterator[MemorySurvey]:
    offer_to_the_oom_killer()
    with started_worker(job) as worker:
        world, trainable, task = worker.world, worker.trainable, worker.task
        activation_memory, path = task.activation_memory_in_training()
        heaviest = _heaviest_step(task, job.plan.steps)
        survey = MemorySurvey(
            device_type=world.device.type,
            setup=trainable.setup,
            in_use=world.memory_in_use(),
            free=world.free_memory(),
            weight_bytes=trainable.model.dtype.itemsize,
            frozen=trainable.weights - trainable.adapter.size,
            trained=trainable.adapter.size,
            trains_all=job.trains_all,
            embedding_matrix=trainable.model.config.get_text_config().vocab_size * (job.base.shape.hidden_size or 0),
            activation_memory=activation_memory,
            chunked_logits=task.chunks_logits(path),
            chunk=CHUNK,
            longest_row=task.longest_row,
            heaviest_step=heaviest,
            step_tokens=task.computed_tokens_of(task.batch(heaviest), path),
            step_labels=task.label_count(task.batch(heaviest)),
        )
        if world.is_first:
            yield survey


def time_worker(job: TimingJob) -> Iterator[Timing]:
    """Real steps with real updates, of which nothing is saved."""
    offer_to_the_oom_killer()
    with started_worker(job.training) as worker:
        path, engine_settings = worker.task.choose_path()
        keep_freed_memory()
        worker.trainable.switch_dropout(True)
        # A run captures the graph of each length only once, so that time is left out.
        order = [*job.warm_up, *job.timed * (2 if engine_settings.cuda_graphs else 1)]
        plan, loss = job.training.plan.model_copy(update={"steps": len(order)}), worker.task.loss(path, engine_settings)
        steps = train_steps(
            worker.engine, loss, lambda step: worker.task.batch(order[(step - 1) % len(order)]), plan, worker.world, 0
        )
        timed = list(steps)[-len(job.timed) :]
        timing = Timing(
            engine_settings=engine_settings,
            tokens_per_second=sum(step.tokens for step in timed) / sum(step.seconds for step in timed),
            peak_memory=int(-worker.world.least(-worker.world.peak_memory())),
            loss=timed[-1].loss,
        )
        if worker.world.is_first:
            yield timing


def _heaviest_step(task: TrainingTask, steps: int) -> int:
    return max(range(1, min(steps, _STEPS_SEEN) + 1), key=lambda step: sum(map(len, task.batch(step))))
