"""What the ranks do for `regraft tune`: survey the memory that a run needs, or time a few of its steps."""

from collections.abc import Iterator

from regraft.models.machine import keep_freed_memory
from regraft.models.memory_limits import offer_to_the_oom_killer
from regraft.packing.chunked_loss import CHUNK
from regraft.training.launch import TrainJob
from regraft.training.loop import train_steps
from regraft.training.measures import Survey, Timing, TimingJob
from regraft.training.rank import enable_lora_dropout, started_rank
from regraft.training.task import TrainingTask

# The heaviest step is looked for among so many.
_STEPS_SEEN = 100


def survey_rank(job: TrainJob) -> Iterator[Survey]:
    offer_to_the_oom_killer()
    with started_rank(job) as rank:
        world, trainee, task = rank.world, rank.trainee, rank.task
        appetite, path = task.appetite_in_training()
        heaviest = _heaviest_step(task, job.plan.steps)
        survey = Survey(
            device_type=world.device.type,
            setup=trainee.setup,
            in_use=world.memory_in_use(),
            free=world.free_memory(),
            weight_bytes=trainee.model.dtype.itemsize,
            frozen=trainee.weights - trainee.adapter.size,
            trained=trainee.adapter.size,
            table=trainee.model.config.get_text_config().vocab_size * (job.base.shape.hidden_size or 0),
            appetite=appetite,
            chunked_logits=task.chunks_logits(path),
            chunk=CHUNK,
            longest_row=task.longest_row,
            heaviest_step=heaviest,
            step_tokens=task.computed_tokens_of(task.batch(heaviest), path),
            step_labels=task.label_count(task.batch(heaviest)),
        )
        if world.is_first:
            yield survey


def time_rank(job: TimingJob) -> Iterator[Timing]:
    """Real steps with real updates, of which nothing is saved."""
    offer_to_the_oom_killer()
    order = [*job.warm_up, *job.timed]
    with started_rank(job.training) as rank:
        path, settled = rank.task.choose_path()
        keep_freed_memory()
        enable_lora_dropout(rank.trainee.model)
        plan, loss = job.training.plan.model_copy(update={"steps": len(order)}), rank.task.loss(path, settled)
        steps = train_steps(
            rank.engine, loss, lambda step: rank.task.batch(order[(step - 1) % len(order)]), plan, rank.world, 0
        )
        timed = list(steps)[len(job.warm_up) :]
        timing = Timing(
            settled=settled,
            tokens_per_second=sum(step.tokens for step in timed) / sum(step.seconds for step in timed),
            peak_memory=int(-rank.world.least(-rank.world.peak_memory())),
            loss=timed[-1].loss,
        )
        if rank.world.is_first:
            yield timing


def _heaviest_step(task: TrainingTask, steps: int) -> int:
    return max(range(1, min(steps, _STEPS_SEEN) + 1), key=lambda step: sum(map(len, task.batch(step))))
