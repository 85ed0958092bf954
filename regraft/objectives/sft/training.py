"""What a process does for a language model: its paths through the model, its batches and its loss."""

from abc import ABC
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import cycle, islice
from typing import Any

import numpy as np

from regraft.data.store import TokenStore
from regraft.data.tokenize import EMPTY, Example
from regraft.forward.compiling import compiled_loss
from regraft.forward.cuda_graphs import GraphedBlocks
from regraft.forward.image_check import image_fallback_reason, require_own_image_logits
from regraft.forward.packing import build_prefix_tree
from regraft.forward.packs import changes_scores
from regraft.forward.paths import Dividing, FastPath, LabelsOnlyPath, ModelPath, PaddedPath, PlainPath
from regraft.forward.startup_check import changes_logits, packing_fallback_reason, rows_to_compare
from regraft.images.inputs import image_inputs_of
from regraft.training.distributed import World
from regraft.training.engine_setup import EngineSettings
from regraft.training.loop import Measured, StepLoss, Term
from regraft.training.schedule import Plan
from regraft.training.task import TrainingTask
from regraft.training.trainable_model import TrainableModel

FILLER = EMPTY.followed_by([0], [0])

MicroBatchLoss = Callable[[Any, Sequence[Any], Sequence[Any]], Term]
"""Takes the path, a micro-batch's examples, and the step's."""


@dataclass(frozen=True)
class ExampleLoss:
    """A sum over a step's examples, however they fall among processes and micro-batches."""

    of_micro_batch: MicroBatchLoss
    path: Dividing[Any]
    micro_batch_tokens: int
    rank: int = 0
    ranks: int = 1
    in_lockstep: bool = False
    """Under ZeRO-3 a pass needs every process's shards, so one with fewer micro-batches runs weightless ones."""
    filler: Any = FILLER
    fewest_passes: int = 0
    """1 if a process with no rows must still take part in the step's sums."""

    def terms(self, batch: Sequence[Any]) -> list[Term]:
        shards = [[batch[number] for number in shard] for shard in self.path.shard(batch, self.ranks)]
        own = [self.of_micro_batch(self.path, examples, batch) for examples in self._micro_batches(shards[self.rank])]
        passes = max(len(self._micro_batches(shard)) for shard in shards) if self.in_lockstep else len(own)
        fillers = (
            self.of_micro_batch(self.path, [self.filler], batch)
            for _ in range(max(passes, self.fewest_passes) - len(own))
        )
        return own + [partial(_weightless, filler) for filler in fillers]

    def _micro_batches(self, shard: list[Any]) -> list[list[Any]]:
        return [[shard[number] for number in group] for group in self.path.split(shard, self.micro_batch_tokens)]


def _weightless(term: Term) -> Measured:
    loss, metrics = Measured.of(term())
    return Measured(loss * 0.0, {name: part * 0.0 for name, part in metrics.items()})


class SequenceTask(TrainingTask, ABC):
    """The paths through a language model, whatever the loss on its sequences is."""

    def __init__(
        self, trainable: TrainableModel, sequences: TokenStore, plan: Plan, world: World, longest: int = 0
    ) -> None:
        """`longest` is for sequences that grow beyond those in the store."""
        self._sequences, self._plan = sequences, plan
        require_own_image_logits(trainable.model)
        trainable.release()
        super().__init__(trainable, PlainPath(trainable.model), _examples_to_check(sequences, longest), world)

    def sequences_in(self, batch: Sequence[Any]) -> Sequence[Example]:
        return batch

    def label_count(self, batch: Sequence[Any]) -> int:
        return sum(example.label_count for example in self.sequences_in(batch))

    def chunks_logits(self, path: ModelPath) -> bool:
        return isinstance(path, LabelsOnlyPath) and path.in_chunks

    def _with_compiled_loss(self, path: FastPath) -> FastPath:
        return replace(path, loss_kernel=compiled_loss(path.loss_kernel))

    def _with_cuda_graphs(self, path: FastPath, most_tokens: int) -> FastPath | None:
        if not path.in_chunks or changes_scores(path.model) or image_inputs_of(path.model):  # The host fetches images.
            return None
        return replace(path, graphs=GraphedBlocks(path.model, most_tokens))

    def _row(self, input_ids: list[int]) -> Example:
        return EMPTY.followed_by(input_ids[:-1], input_ids[-1:])

    def _packing_test(self) -> str | None:
        model = self._trainable.model
        return packing_fallback_reason(model, self._examples) or image_fallback_reason(FastPath(model, in_chunks=False))

    def _padding_test(self, path: PaddedPath) -> str | None:
        return image_fallback_reason(path)

    def _fast_path(self) -> FastPath:
        return FastPath(self._trainable.model, self._may_chunk(), shares_prefixes=not self._has_dropout)

    def _padded_path(self) -> PaddedPath:
        return PaddedPath(self._trainable.model, self._may_chunk())

    def _may_chunk(self) -> bool:
        """Under ZeRO-3 each call of the head gathers it, and processes with more chunks would call it more often."""
        return not (self._trainable.is_sharded or changes_logits(self._trainable.model, self._examples[-1]))

    def computed_tokens_of(self, batch: Sequence[Any], path: ModelPath) -> int:
        sequences = self.sequences_in(batch)
        if not isinstance(path, FastPath):
            return len(sequences) * max(map(len, sequences))
        return len(build_prefix_tree([example.input_ids for example in sequences], path.shares_prefixes))

    def _computed_tokens(self, path: FastPath) -> float:
        first, lengths = self.sequences_in(batch := self.batch(1)), self._sequences.index["length"]
        computed_share = self.computed_tokens_of(batch, path) / sum(map(len, first))
        return float(computed_share * lengths[lengths > 0].mean() * len(first) * self._plan.steps)


class LanguageModelTask(SequenceTask):
    def __init__(
        self, trainable: TrainableModel, store: TokenStore, plan: Plan, world: World, loss: MicroBatchLoss
    ) -> None:
        self._of_micro_batch, self._order = loss, plan.batch_order(store)
        super().__init__(trainable, store, plan, world)

    def batch(self, step: int) -> list[Example]:
        return [self._sequences[position] for position in self._order.positions(step)]

    def loss(self, path: ModelPath, engine_settings: EngineSettings) -> StepLoss[Example]:
        assert engine_settings.micro_batch_tokens
        place = self._world.rank, self._world.size, self._trainable.in_lockstep
        return ExampleLoss(self._of_micro_batch, path, engine_settings.micro_batch_tokens, *place)


def _examples_to_check(store: TokenStore, longest: int) -> list[Example]:
    order, lengths = store.canonical_order(), store.index["length"]
    by_length = order[lengths[order].argsort(kind="stable")][np.count_nonzero(lengths == 0) :]
    long, short = store[by_length[-1]].input_ids, store[by_length[len(by_length) // 4]].input_ids
    return rows_to_compare(
        *(list(islice(cycle(row), max(len(row), least))) for row, least in ((long, longest), (short, 2)))
    )
