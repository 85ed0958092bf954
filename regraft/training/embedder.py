"""What a rank does for an embedder: its paths through the model, its batches and its objective."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from regraft.data.embedding.drawing import Drawer, Drawn, TrainingSettings
from regraft.data.embedding.formats import embedding_format_of
from regraft.data.embedding.groups import GroupStore
from regraft.data.embedding.texts import TextEncoder, Tokens
from regraft.models.embedding_format import EmbeddingFormat
from regraft.models.tokenizer import load_tokenizer
from regraft.packing.check import objection_to_packing
from regraft.packing.embedding_paths import PackedTexts, PaddedTexts, texts_to_compare
from regraft.training.contrast import ContrastiveLoss
from regraft.training.contrastive import Contrastive
from regraft.training.launch import TrainJob
from regraft.training.plan import BatchOrder
from regraft.training.setup import Settled
from regraft.training.sizing import fitting_tokens
from regraft.training.task import TrainingTask
from regraft.training.trainee import Trainee
from regraft.training.world import World


class EmbedderTask(TrainingTask):
    def __init__(self, trainee: Trainee, job: TrainJob, world: World) -> None:
        store, settings = GroupStore(job.data), TrainingSettings(**job.settings)
        embedding = embedding_format_of(job.initial_adapter)
        assert embedding
        encoder = TextEncoder(load_tokenizer(job.initial_adapter, job.base.trust_remote_code), embedding)
        self._drawer = Drawer(
            store, encoder, settings.config, np.load(settings.negatives) if settings.negatives else None
        )
        self._order, self._plan = BatchOrder(store, job.plan.seed, job.plan.batch_size), job.plan
        self._loss, self._pooling = ContrastiveLoss.of(settings.config, embedding), embedding.pooling
        examples = texts_to_compare(self.batch(1)[0].query, _longest_text(store, embedding))
        super().__init__(trainee, PaddedTexts(trainee.model, embedding.pooling), examples, world)

    def batch(self, step: int) -> Sequence[Drawn]:
        return self._drawer.draw(self._order.positions(step), self._plan.seed, step)

    def loss(self, path: Any, settled: Settled) -> Contrastive:
        assert settled.micro_batch_tokens
        is_auto = self._trainee.setup.micro_batch_tokens == "auto"
        # A size that the user has set, or that followed a lack of memory, is all that may be held at once.
        kept = fitting_tokens(self._appetite, self._free_memory, settled.activation_checkpointing) if is_auto else 0
        return Contrastive(path, self._loss, self._world, settled.micro_batch_tokens, kept, self._trainee.is_sharded)

    def _as_loss(self, output: Tensor) -> Tensor:
        """The vectors' distance from a fixed point."""
        point = torch.randn(output.shape[1], generator=torch.Generator().manual_seed(0))
        return (output - point.to(output.device)).square().sum()

    def _row(self, input_ids: list[int]) -> Tokens:
        return Tokens(input_ids)

    def _packing_test(self) -> str | None:
        return objection_to_packing(self._trainee.model, self._examples, self._fast_path().both_ways)

    def _fast_path(self) -> PackedTexts:
        return PackedTexts.of(self._trainee.model, self._pooling, may_share=not self._has_dropout)

    def _computed_tokens(self, path: Any) -> float:
        return sum(map(len, self.batch(1))) * self._plan.steps


def _longest_text(store: GroupStore, embedding: EmbeddingFormat) -> int:
    """No text has more tokens than it has bytes."""
    prompts = len(embedding.before_query().encode()) + len(embedding.passage_prompt.encode())
    examples = embedding.max_length // 2 if embedding.in_context else 0
    return min(
        embedding.max_length, max(store.passages.most_bytes, int(store.index["size"].max())) + prompts + examples
    )
