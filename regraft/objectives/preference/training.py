"""What a process does for preferences: its batches and its loss. A row's answers stay in one micro-batch."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from regraft.config.schema.preference import PreferenceConfig
from regraft.data.tokenize import EMPTY, Example
from regraft.forward.attention import moved
from regraft.forward.packing import common_length
from regraft.forward.paths import Dividing, ModelPath
from regraft.objectives.preference import losses
from regraft.objectives.preference.layout import BAD, GOOD
from regraft.objectives.preference.reference import by_kto, read_reference
from regraft.objectives.preference.store import MISMATCHED, PreferenceStore
from regraft.objectives.sft.training import FILLER, ExampleLoss, SequenceTask
from regraft.training.distributed import World
from regraft.training.engine_setup import EngineSettings
from regraft.training.launch import TrainJob
from regraft.training.loop import Measured, Term
from regraft.training.trainable_model import TrainableModel


@dataclass(frozen=True)
class JudgedRow:
    answers: tuple[Example, Example]
    reference: tuple[float, float, float] = (0.0, 0.0, 0.0)
    mismatched: Example = EMPTY
    """Only a row that is trained by KTO has one."""

    def __len__(self) -> int:
        return sum(map(len, self.answers))

    @property
    def sequences(self) -> list[Example]:
        return list(filter(None, self.answers))


def places_of_answers(rows: Sequence[JudgedRow]) -> list[int]:
    """Where their sequences lie in a flattened [rows, 2]."""
    return [2 * number + side for number, row in enumerate(rows) for side in (GOOD, BAD) if row.answers[side]]


@dataclass(frozen=True)
class WholeRows:
    """Divides rows as the path divides sequences, by a stand-in for each row that costs about what its answers do."""

    path: Dividing[Any]

    def shard(self, rows: Sequence[JudgedRow], shards: int) -> list[list[int]]:
        return self.path.shard(list(map(self._stand_in, rows)), shards)

    def split(self, rows: Sequence[JudgedRow], budget: int) -> list[list[int]]:
        return self.path.split(list(map(self._stand_in, rows)), budget)

    def _stand_in(self, row: JudgedRow) -> Example:
        first, *others = sorted(row.sequences, key=len, reverse=True)
        if not others:
            return first
        is_shared = getattr(self.path, "shares_prefixes", None)  # Only a path that takes packs has it.
        second = first if is_shared is None else others[0]  # Padded, it is as long.
        start = min(common_length(first.input_ids, second.input_ids), len(second) - 1) if is_shared else 0
        return Example(first.input_ids + second.input_ids[start:], first.labels + second.labels[start:])


@dataclass(frozen=True)
class _Counts:
    """Over a whole step, so that it does not matter how its rows are divided."""

    terms: int
    """A pair is one, and so is each answer under KTO."""
    pairs: int
    answers: tuple[int, int]
    good_tokens: int

    @classmethod
    def of(cls, batch: Sequence[JudgedRow]) -> "_Counts":
        pairs = sum(not row.mismatched for row in batch)
        good, bad = (sum(bool(row.answers[side]) for row in batch) for side in (GOOD, BAD))
        return cls(good + bad - pairs, pairs, (good, bad), sum(row.answers[GOOD].label_count for row in batch))


@dataclass(frozen=True)
class PreferenceLoss:
    settings: PreferenceConfig
    kto_weights: tuple[float, float]
    path: ModelPath
    dividing: ExampleLoss
    """For its sizes and its place among the processes."""
    trainable: TrainableModel
    world: World

    def terms(self, batch: Sequence[JudgedRow]) -> list[Term]:
        part = partial(self._part, _Counts.of(batch), self._baseline(batch))
        of_rows = replace(self.dividing, path=WholeRows(self.path), filler=JudgedRow((FILLER, EMPTY)), fewest_passes=1)
        return replace(of_rows, of_micro_batch=lambda _, own, __: part(own)).terms(batch)

    def _baseline(self, batch: Sequence[JudgedRow]) -> Callable[[], float]:
        """KTO's estimate of the KL divergence from the reference. Each process computes it in its first term."""
        judged = [row for row in batch if row.mismatched]
        terms = self.dividing.terms([row.mismatched for row in judged]) if judged else []

        @cache
        @torch.no_grad()
        def estimate() -> float:
            if not judged:
                return 0.0
            own = torch.zeros((), device=self.world.device)
            for term in terms:
                own += Measured.of(term()).loss
                self.trainable.release()
            return max(0.0, (-self.world.total(own) - sum(row.reference[MISMATCHED] for row in judged)) / len(judged))

        return estimate

    def _part(self, counts: _Counts, baseline: Callable[[], float], rows: Sequence[JudgedRow]) -> Term:
        row_losses = self.path.stage_rows([sequence for row in rows for sequence in row.sequences])
        columns = [
            [*row.reference[:2], *(one.label_count for one in row.answers), bool(row.mismatched)] for row in rows
        ]
        index, known = (moved(torch.tensor(own), self.world.device) for own in (places_of_answers(rows), columns))

        def term() -> Measured:
            kl = baseline()
            log_probs = known.new_zeros(2 * len(rows)).index_copy(0, index, -row_losses()).view(-1, 2)
            return self._measured(losses.Answers(log_probs, known[:, :2], known[:, 2:4]), known[:, 4:] > 0, kl, counts)

        return term

    def _measured(self, answers: losses.Answers, is_kto: Tensor, kl: float, counts: _Counts) -> Measured:
        settings, is_there, is_a_pair = self.settings, answers.tokens > 0, ~is_kto[:, 0]
        rewards = torch.where(is_kto, answers.log_ratios, losses.pair_rewards(answers, settings.loss))
        of_kto = losses.kto_losses(answers.log_ratios, kl, settings.beta, self.kto_weights) * (is_kto & is_there)
        loss = ((losses.pair_losses(rewards, settings) * is_a_pair).sum() + of_kto.sum()) / counts.terms
        sft_weight = float(settings.loss == "orpo") if settings.sft_weight is None else settings.sft_weight
        loss = loss - sft_weight * answers.log_probs[:, GOOD].sum() / max(1, counts.good_tokens)
        sums = zip(("good", "bad"), (settings.beta * rewards * is_there).sum(0), counts.answers, strict=True)
        metrics = {f"reward_{side}": total / count for side, total, count in sums if count}
        if counts.pairs:
            metrics["accuracy"] = ((rewards[:, GOOD] > rewards[:, BAD]) & is_a_pair).sum() / counts.pairs
        if counts.terms > counts.pairs:
            metrics["kl"] = kl * (is_kto & is_there).sum() / (counts.terms - counts.pairs)
        return Measured(loss, metrics)


def _summed_loss(path: ModelPath, examples: Sequence[Example], _: object) -> Term:
    """By way of the rows' losses, which make no gradient when none is wanted."""
    row_losses = path.stage_rows(examples)
    return lambda: row_losses().sum()


class PreferenceTask(SequenceTask):
    def __init__(self, trainable: TrainableModel, job: TrainJob, world: World) -> None:
        self._store, self._settings = PreferenceStore(job.data), PreferenceConfig(**job.settings["preference"])
        self._order, self._by_kto = job.plan.batch_order(self._store), by_kto(self._store, self._settings)
        self._log_probs = read_reference(Path(job.settings["reference"]), self._store, self._settings)
        super().__init__(trainable, self._store.sequences, job.plan, world)
        self.longest_row = int(self._store.lengths.sum(axis=1).max())

    def batch(self, step: int) -> list[JudgedRow]:
        return list(map(self._judged_row, self._order.positions(step)))

    def _judged_row(self, position: int) -> JudgedRow:
        sequence = partial(self._store.sequence, position)
        mismatched = sequence(MISMATCHED) if self._by_kto[position] else EMPTY
        return JudgedRow((sequence(GOOD), sequence(BAD)), tuple(self._log_probs[position].tolist()), mismatched)

    def sequences_in(self, batch: Sequence[JudgedRow]) -> list[Example]:
        return [sequence for row in batch for sequence in row.sequences]

    def loss(self, path: ModelPath, engine_settings: EngineSettings) -> PreferenceLoss:
        assert engine_settings.micro_batch_tokens
        place = self._world.rank, self._world.size, self._trainable.in_lockstep
        summed = ExampleLoss(_summed_loss, path, engine_settings.micro_batch_tokens, *place)
        weights = self._store.index["weight"][self._by_kto] @ (self._store.lengths[self._by_kto] > 0)
        return PreferenceLoss(
            self._settings, losses.kto_weights(*map(float, weights)), path, summed, self._trainable, self._world
        )
