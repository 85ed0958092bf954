"""An embedder's contrastive loss. It needs all of a step's vectors at once, so a step has two phases.

First every process embeds its texts, and all get the loss's gradient for each vector. Then each micro-batch takes that
gradient back through the model. One whose activations did not fit in memory is run again for that: gradient caching.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import accumulate
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from regraft.config.schema.embedding import EmbeddingConfig, Pooling
from regraft.forward.attention import OnDevice
from regraft.models.sentence_transformers import EmbeddingFormat
from regraft.models.tokenizer import load_tokenizer
from regraft.objectives.embedding.embedding_tokenizer import TextEncoder, Tokens, embedding_format_of
from regraft.objectives.embedding.forward import EmbeddingPath, PackedTexts, PaddedTexts, texts_to_compare
from regraft.objectives.embedding.sampling import RowSampler, SampledRow, TrainingSettings
from regraft.objectives.embedding.store import GroupStore
from regraft.training.distributed import World
from regraft.training.engine_setup import EngineSettings
from regraft.training.launch import TrainJob
from regraft.training.loop import Term
from regraft.training.memory import fitting_tokens
from regraft.training.task import TrainingTask
from regraft.training.trainable_model import TrainableModel

_COSINE_TEMPERATURE = 0.02
_FILLER = Tokens([0])


class DistinctTexts:
    """Texts with the same tokens have the same vector, so they are computed once and are one candidate."""

    def __init__(self) -> None:
        self.texts: list[Tokens] = []
        self._numbers: dict[tuple[int, ...], int] = {}

    def number(self, text: Tokens) -> int:
        number = self._numbers.setdefault((text.unpooled, *text.input_ids), len(self.texts))
        if number == len(self.texts):
            self.texts.append(text)
        return number


@dataclass(frozen=True)
class Candidates(OnDevice):
    """Whom each query is compared with. The passages are the first texts."""

    queries: Tensor
    is_candidate: Tensor
    """[queries, passages]"""
    own: Tensor
    """[queries, group]: the row's own passages, the positive first, which also fills up a short group."""
    teacher: Tensor
    """The teacher's score for each of `own`, or -inf. A row without scores has only its positive."""

    @classmethod
    def of(cls, batch: Sequence[SampledRow], distinct: DistinctTexts) -> Self:
        numbers = [list(map(distinct.number, row.passages)) for row in batch]
        is_candidate = np.zeros((len(batch), len(distinct.texts)), bool)
        own = np.array([[group[0]] * max(map(len, numbers)) for group in numbers])
        teacher = np.full(own.shape, -np.inf, np.float32)
        for at, (row, group) in enumerate(zip(batch, numbers, strict=True)):
            is_candidate[at, slice(None) if row.shares_negatives else group] = True
            is_candidate[at, list(map(distinct.number, row.never_negatives))] = False
            is_candidate[at, group[0]] = True
            for place, score in enumerate(row.teacher_scores or [0.0]):
                if is_candidate[at, group[place]] and group[place] not in group[:place]:
                    own[at, place], teacher[at, place] = group[place], score
        queries = np.array([distinct.number(row.query) for row in batch])
        return cls(*map(torch.from_numpy, (queries, is_candidate, own, teacher)))


@dataclass(frozen=True)
class ContrastiveLoss:
    """InfoNCE plus distillation: the mean over the queries, and over the lengths to which vectors may be cut."""

    temperature: float
    distillation: float
    dimensions: list[int]
    by_cosine: bool

    @classmethod
    def of(cls, settings: EmbeddingConfig, embedding: EmbeddingFormat) -> Self:
        usual = _COSINE_TEMPERATURE if embedding.by_cosine else 1.0
        temperature = usual if settings.temperature == "auto" else settings.temperature
        return cls(temperature, settings.distillation, embedding.dimensions, embedding.by_cosine)

    def __call__(self, vectors: Tensor, candidates: Candidates) -> Tensor:
        widths = sorted({*self.dimensions, vectors.shape[1]})
        return torch.stack([self._at_one_width(vectors[:, :width], candidates) for width in widths]).mean()

    def _at_one_width(self, vectors: Tensor, candidates: Candidates) -> Tensor:
        vectors = functional.normalize(vectors) if self.by_cosine else vectors
        scores = vectors[candidates.queries] @ vectors[: candidates.is_candidate.shape[1]].T / self.temperature
        contrast = functional.cross_entropy(
            scores.masked_fill(~candidates.is_candidate, -torch.inf), candidates.own[:, 0]
        )
        is_unscored = candidates.teacher.isinf()
        student = scores.gather(1, candidates.own).masked_fill(is_unscored, -torch.inf).log_softmax(1)
        distilled = -(candidates.teacher.softmax(1) * student.masked_fill(is_unscored, 0)).sum(1).mean()
        return contrast + self.distillation * distilled


@dataclass(frozen=True)
class _MicroBatch:
    numbers: list[int]
    """Of its texts among the step's. It is empty for a filler."""
    embed: Callable[[], Tensor]
    tokens: int


@dataclass(frozen=True)
class Contrastive:
    path: EmbeddingPath
    loss: ContrastiveLoss
    world: World
    micro_batch_tokens: int
    kept_tokens: int
    """Whose activations fit in memory together. One micro-batch's always do."""
    in_lockstep: bool = False
    """Under ZeRO-3 a pass needs every process's shards, so all processes make the same passes."""

    def terms(self, batch: Sequence[SampledRow]) -> list[Term]:
        distinct = DistinctTexts()
        candidates = Candidates.of(batch, distinct).to(self.world.device)
        micro_batches = self._micro_batches(distinct.texts)
        totals = accumulate(one.tokens for one in micro_batches)
        kept = 1 if self.in_lockstep else max(1, sum(total <= self.kept_tokens for total in totals))
        step = _Step(micro_batches, kept, len(distinct.texts), partial(self.loss, candidates=candidates), self.world)
        return [partial(step.term, number) for number in range(len(micro_batches))]

    def _micro_batches(self, texts: list[Tokens]) -> list[_MicroBatch]:
        """At least one, since every process takes part in gathering the vectors."""
        assigned = self.path.shard(texts, self.world.size) if self.world.size > 1 else [list(range(len(texts)))]
        shards = [self._split(shard, texts) for shard in assigned]
        own = shards[self.world.rank]
        passes = max(map(len, shards)) if self.in_lockstep else max(1, len(own))
        chosen = [(numbers, [texts[n] for n in numbers] or [_FILLER]) for numbers in own + [[]] * (passes - len(own))]
        return [_MicroBatch(numbers, self.path.stage(some), sum(map(len, some))) for numbers, some in chosen]

    def _split(self, shard: list[int], texts: list[Tokens]) -> list[list[int]]:
        groups = self.path.split([texts[number] for number in shard], self.micro_batch_tokens)
        return [[shard[place] for place in group] for group in groups]


class _Step:
    def __init__(
        self, micro_batches: list[_MicroBatch], kept: int, texts: int, loss: Callable[[Tensor], Tensor], world: World
    ) -> None:
        self._micro_batches, self._kept, self._texts, self._loss, self._world = micro_batches, kept, texts, loss, world
        self._with_graphs: dict[int, Tensor] = {}

    def term(self, number: int) -> Tensor:
        """Its gradient is the micro-batch's part of the loss's. The first one's value is the process's share of it."""
        share = self._embed_all() if number == 0 else 0.0
        vectors = self._with_graphs.pop(number) if number < self._kept else self._embed(number)
        along_gradient = (vectors * self._gradient[self._micro_batches[number].numbers]).sum()
        return along_gradient - along_gradient.detach() + share

    def _embed_all(self) -> Tensor:
        self._seeds: list[int] = torch.randint(2**62, (len(self._micro_batches),)).tolist()
        found = {}
        for number in reversed(range(len(self._micro_batches))):  # Those that are kept come last, and go first.
            with torch.set_grad_enabled(number < self._kept):
                found[number] = self._embed(number)
        self._with_graphs = {number: found[number] for number in range(self._kept)}
        vectors = found[0].new_zeros((self._texts, found[0].shape[1]))
        for number, own in found.items():
            vectors[self._micro_batches[number].numbers] = own.detach()
        loss = self._loss(self._world.sum_in_place(vectors).requires_grad_())
        (self._gradient,) = torch.autograd.grad(loss, vectors)
        return loss.detach() / self._world.size

    def _embed(self, number: int) -> Tensor:
        torch.manual_seed(self._seeds[number])  # A second pass must drop what the first one dropped.
        micro_batch = self._micro_batches[number]
        return micro_batch.embed()[: len(micro_batch.numbers)]


class VectorTask(TrainingTask):
    """For any loss on pooled vectors."""

    def __init__(self, trainable: TrainableModel, pooling: Pooling, text: Tokens, longest: int, world: World) -> None:
        """The paths are compared on `text`, repeated to the length of the longest."""
        self._pooling = pooling
        super().__init__(trainable, PaddedTexts(trainable.model, pooling), texts_to_compare(text, longest), world)

    def _as_loss(self, output: Tensor) -> Tensor:
        """The vectors' distance from a fixed point."""
        point = torch.randn(output.shape[1], generator=torch.Generator().manual_seed(0))
        return (output - point.to(output.device)).square().sum()

    def _row(self, input_ids: list[int]) -> Tokens:
        return Tokens(input_ids)

    def _packing_test(self) -> str | None:
        return self._fast_path().fallback_reason(self._examples)

    def _padded_path(self) -> PaddedTexts:
        return PaddedTexts(self._trainable.model, self._pooling)

    def _fast_path(self) -> PackedTexts:
        return PackedTexts.of(self._trainable.model, self._pooling, may_share=not self._has_dropout)


class EmbedderTask(VectorTask):
    def __init__(self, trainable: TrainableModel, job: TrainJob, world: World) -> None:
        store, settings = GroupStore(job.data), TrainingSettings(**job.settings)
        embedding = embedding_format_of(job.initial_adapter)
        assert embedding
        encoder = TextEncoder(load_tokenizer(job.initial_adapter, job.base.trust_remote_code), embedding)
        self._sampler = RowSampler(
            store, encoder, settings.config, np.load(settings.negatives) if settings.negatives else None
        )
        self._order, self._plan = job.plan.batch_order(store), job.plan
        self._loss = ContrastiveLoss.of(settings.config, embedding)
        super().__init__(trainable, embedding.pooling, self.batch(1)[0].query, _longest_text(store, embedding), world)

    def batch(self, step: int) -> Sequence[SampledRow]:
        return self._sampler.draw(self._order.positions(step), self._plan.seed, step)

    def loss(self, path: Any, engine_settings: EngineSettings) -> Contrastive:
        assert engine_settings.micro_batch_tokens
        is_auto = self._trainable.setup.micro_batch_tokens == "auto"
        # A size that the user has set, or that followed a lack of memory, is all that may be held at once.
        kept = (
            fitting_tokens(self._activation_memory, self._free_memory, engine_settings.activation_checkpointing)
            if is_auto
            else 0
        )
        return Contrastive(
            path, self._loss, self._world, engine_settings.micro_batch_tokens, kept, self._trainable.in_lockstep
        )

    def _computed_tokens(self, path: Any) -> float:
        return sum(map(len, self.batch(1))) * self._plan.steps


def _longest_text(store: GroupStore, embedding: EmbeddingFormat) -> int:
    """No text has more tokens than it has bytes."""
    prompts = len(embedding.before_query().encode()) + len(embedding.passage_prompt.encode())
    examples = embedding.max_length // 2 if embedding.in_context else 0
    return min(
        embedding.max_length, max(store.passages.most_bytes, int(store.index["size"].max())) + prompts + examples
    )
