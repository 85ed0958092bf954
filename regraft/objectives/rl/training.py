"""What a process does in reinforcement learning: a step samples and rewards groups of answers before its loss."""

import logging
from collections.abc import Sequence
from functools import partial
from pathlib import Path

from safetensors.torch import load_file
from torch import Tensor

from regraft.data.codec import TextCodec
from regraft.data.tokenize import EMPTY, Example
from regraft.forward.paths import FastPath, ModelPath, PlainPath
from regraft.images.marks import count_image_tokens
from regraft.inference.generation import choose_path
from regraft.lora.files import ADAPTER_WEIGHTS
from regraft.models.loading import without_peft
from regraft.models.metadata import METADATA_FILE, ModelMetadata
from regraft.models.tokenizer import load_tokenizer
from regraft.objectives.rl.findings import SampleLog, why_nothing_is_learnt
from regraft.objectives.rl.loss import GrpoLoss
from regraft.objectives.rl.metrics import step_metrics
from regraft.objectives.rl.sampling import Group, GroupRewarder, Sampler
from regraft.objectives.rl.store import PromptStore, Settings
from regraft.objectives.sft.training import SequenceTask
from regraft.training.checkpoints import read_history
from regraft.training.deepspeed import FlatAdapter
from regraft.training.distributed import World
from regraft.training.engine_setup import EngineSettings
from regraft.training.launch import TrainJob
from regraft.training.trainable_model import TrainableModel

log = logging.getLogger(__name__)

_STEPS_BEFORE_A_WARNING = 10


class GrpoTask(SequenceTask):
    def __init__(self, trainable: TrainableModel, job: TrainJob, world: World) -> None:
        self._store, self._settings = PromptStore(job.data), Settings.model_validate(job.settings)
        self._order = job.plan.batch_order(self._store)
        codec = TextCodec(load_tokenizer(job.initial_adapter, job.base.trust_remote_code))
        self._rewarder, self._samples = GroupRewarder(self._settings, codec, job.plan.steps), SampleLog(job)
        self._history = [step.metrics or {} for step in read_history(job.history)] if world.is_first else []
        self._start = _weights_at_the_start(trainable, job)
        super().__init__(trainable, self._store, job.plan, world, job.objective.row_sizes(job).longest)
        stop_ids = ModelMetadata.load(job.initial_adapter / METADATA_FILE).vocabulary.stop_ids
        self._sampler = Sampler(
            self._settings, job.plan.seed, self._path_to_sample_on(), stop_ids, world, trainable.is_sharded
        )

    def _path_to_sample_on(self) -> ModelPath:
        """Prompts are read as a pack if that gives the model's own logits. Sharded, all passes must be alike."""
        model, trainable = without_peft(self._trainable.model), self._trainable
        if trainable.is_sharded or not trainable.setup.fast_path or self._packing_test():
            return PlainPath(model)
        longest = int(self._store.index["length"].max())
        return choose_path(model, [example.input_ids[: max(2, longest)] for example in self._examples])

    def batch(self, step: int) -> list[Group]:
        return [self._group(step, position) for position in self._order.positions(step)]

    def _group(self, step: int, position: int) -> Group:
        prompt, rl = self._store[position].input_ids, self._settings.rl
        room = min(rl.max_new_tokens, self._settings.max_length - len(prompt) + count_image_tokens(prompt))
        return Group(step, self._store.row(position), prompt, room, rl.group_size)

    def sequences_in(self, batch: Sequence[Group]) -> list[Example]:
        return [EMPTY.followed_by(group.prompt, answer) for group in batch for answer in group.answers]

    def loss(self, path: ModelPath, engine_settings: EngineSettings) -> GrpoLoss:
        assert engine_settings.micro_batch_tokens
        passes = path, engine_settings.micro_batch_tokens, self._trainable, self._world
        return GrpoLoss(self._settings.rl, partial(self._roll_out, path), *passes, self._start, self._plan.steps)

    def save(self, checkpoint: Path) -> None:
        self._samples.save()

    def _roll_out(self, path: ModelPath, batch: Sequence[Group]) -> dict[str, float]:
        own = batch[self._world.rank :: self._world.size]
        with self.off_the_path(path), self._trainable.without_dropout():
            drafts = self._sampler.draw(own)
        self._trainable.release()
        for rank, found in enumerate(self._world.gathered(self._rewarder.rewarded(own, drafts))):
            for group, (question, rollouts) in zip(batch[rank :: self._world.size], found, strict=True):
                group.question, group.rollouts = question, rollouts
        self._samples.add(batch)
        self._history.append(metrics := step_metrics(batch, self._settings.scorers.rewards))
        is_time = batch[0].step in (_STEPS_BEFORE_A_WARNING, self._plan.steps)
        if is_time and (reason := why_nothing_is_learnt(self._history)):
            log.warning("%s", reason)
        return metrics

    def _with_cuda_graphs(self, path: FastPath, most_tokens: int) -> None:
        """Their memory would never be free for the keys and values of sampling."""

    def _computed_tokens(self, path: FastPath) -> float:
        return float(self.computed_tokens_of(self.batch(1), path) * self._plan.steps)


def _weights_at_the_start(trainable: TrainableModel, job: TrainJob) -> Tensor | None:
    """In full fine-tuning they would be a second model."""
    if job.trains_all or not isinstance(trainable.adapter, FlatAdapter):
        return None
    return trainable.adapter.joined(load_file(job.initial_adapter / ADAPTER_WEIGHTS))
