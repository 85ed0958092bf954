"""A classifier's loss: the cross-entropy of a fixed linear layer on each text's unit vector, and the anchors' pull.

The layer is a logistic regression on the base's frozen vectors, so training starts from a good classifier. It is not
trained, which lets an adapter be continued whatever has happened to the labels.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from regraft.objectives.classification import fitting
from regraft.objectives.classification.anchors import Anchors
from regraft.objectives.classification.classifier import CLASSIFIER, Classifier
from regraft.objectives.classification.fitting import Layer
from regraft.objectives.classification.steps import ANCHORS, TRAINING_LAYER
from regraft.objectives.classification.store import LabelStore
from regraft.objectives.embedding.embedding_tokenizer import Tokens, embedding_format_of
from regraft.objectives.embedding.forward import EmbeddingPath
from regraft.objectives.embedding.training import VectorTask
from regraft.objectives.sft.training import ExampleLoss
from regraft.training.distributed import World
from regraft.training.engine_setup import EngineSettings
from regraft.training.launch import TrainJob
from regraft.training.loop import Term
from regraft.training.trainable_model import TrainableModel


@dataclass(frozen=True)
class TrainingRow(Tokens):
    position: int = 0


class ClassifierTask(VectorTask):
    def __init__(self, trainable: TrainableModel, job: TrainJob, world: World) -> None:
        self._store, embedding = LabelStore(job.data), embedding_format_of(job.initial_adapter)
        assert embedding
        baseline = Path(job.settings["baseline"])
        self._anchors = Anchors.load(baseline / ANCHORS, world.device)
        # Fitted again on another machine, it could end at another point.
        self._classifier = Classifier.load(
            job.resume_from / CLASSIFIER if job.resume_from else baseline / TRAINING_LAYER
        )
        self._layer = Layer.of(self._classifier, world.device)
        self._order, self._plan = job.plan.batch_order(self._store), job.plan
        order = self._store.canonical_order()
        longest = self._store.tokens(order[self._store.index["length"][order].argmax()])
        super().__init__(trainable, embedding.pooling, longest, len(longest), world)

    def batch(self, step: int) -> list[TrainingRow]:
        return [TrainingRow(self._store[at].input_ids, position=at) for at in self._order.positions(step)]

    def loss(self, path: Any, engine_settings: EngineSettings) -> ExampleLoss:
        assert engine_settings.micro_batch_tokens
        place = self._world.rank, self._world.size, self._trainable.in_lockstep
        return ExampleLoss(self._of_micro_batch, path, engine_settings.micro_batch_tokens, *place, TrainingRow([0]))

    def save(self, checkpoint: Path) -> None:
        self._classifier.save(checkpoint / CLASSIFIER)

    def _of_micro_batch(self, path: EmbeddingPath, rows: Sequence[TrainingRow], batch: Sequence[TrainingRow]) -> Term:
        vectors, positions = path.stage(rows), np.array([row.position for row in rows])
        targets, groups = (
            torch.from_numpy(one).to(self._world.device)
            for one in (self._store.targets(positions), self._store.groups[positions])
        )

        def part() -> Tensor:
            units = functional.normalize(vectors())
            losses = fitting.row_losses(self._layer(units), targets)
            if not self._store.labels.is_multi_label:
                losses = losses + self._anchors.neighbour_losses(units, targets, groups)
            return losses.sum() / len(batch)

        return part

    def _computed_tokens(self, path: Any) -> float:
        return float(self._store.index["length"].mean() * self._plan.batch_size * self._plan.steps)
