"""A reward model's loss: Bradley and Terry's, on the scores of a pair. An answer with a thumb is compared with 0."""

from collections.abc import Sequence
from typing import Any

import torch
from torch.nn.functional import logsigmoid

from regraft.data.tokenize import EMPTY
from regraft.forward.attention import moved
from regraft.objectives.embedding.embedding_tokenizer import Tokens
from regraft.objectives.embedding.training import VectorTask
from regraft.objectives.preference.layout import BAD, GOOD
from regraft.objectives.preference.store import PreferenceStore
from regraft.objectives.preference.training import JudgedRow, WholeRows, places_of_answers
from regraft.objectives.reward_model.scoring import POOLING, scores_of
from regraft.objectives.sft.training import FILLER, ExampleLoss
from regraft.training.distributed import World
from regraft.training.engine_setup import EngineSettings
from regraft.training.launch import TrainJob
from regraft.training.loop import Measured, Term
from regraft.training.trainable_model import TrainableModel


class RewardModelTask(VectorTask):
    def __init__(self, trainable: TrainableModel, job: TrainJob, world: World) -> None:
        self._store, self._plan = PreferenceStore(job.data), job.plan
        self._order, sequences = job.plan.batch_order(self._store), self._store.sequences
        order = sequences.canonical_order()
        longest = Tokens(sequences[order[sequences.index["length"][order].argmax()]].input_ids)
        super().__init__(trainable, POOLING, longest, len(longest), world)
        self.longest_row = int(self._store.lengths.sum(axis=1).max())

    def batch(self, step: int) -> list[JudgedRow]:
        sequence = self._store.sequence
        return [JudgedRow((sequence(row, GOOD), sequence(row, BAD))) for row in self._order.positions(step)]

    def loss(self, path: Any, engine_settings: EngineSettings) -> ExampleLoss:
        assert engine_settings.micro_batch_tokens
        place = self._world.rank, self._world.size, self._trainable.in_lockstep
        sizes = engine_settings.micro_batch_tokens, *place
        return ExampleLoss(self._part, WholeRows(path), *sizes, JudgedRow((FILLER, EMPTY)), fewest_passes=1)

    def _part(self, whole: WholeRows, rows: Sequence[JudgedRow], batch: Sequence[JudgedRow]) -> Term:
        path: Any = whole.path
        vectors = path.stage([Tokens(one.input_ids) for row in rows for one in row.sequences])
        places = moved(torch.tensor(places_of_answers(rows)), self._world.device)

        def term() -> Measured:
            own = scores_of(self._trainable.model, vectors())
            good, bad = own.new_zeros(2 * len(rows)).index_copy(0, places, own).view(-1, 2).unbind(1)
            metrics = {"accuracy": (good > bad).sum() / len(batch), "margin": (good - bad).sum() / len(batch)}
            return Measured(-logsigmoid(good - bad).sum() / len(batch), metrics)

        return term

    def _computed_tokens(self, path: Any) -> float:
        return float(self._store.lengths.sum(axis=1).mean() * self._plan.batch_size * self._plan.steps)
