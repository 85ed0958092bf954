"""The contrastive loss of one step, as a function of its texts' vectors."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from regraft.config.embedding import EmbeddingConfig
from regraft.data.embedding.drawing import Drawn
from regraft.data.embedding.texts import Tokens
from regraft.models.embedding_format import EmbeddingFormat
from regraft.packing.layouts import OnDevice

_COSINE_TEMPERATURE = 0.02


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
    def of(cls, batch: Sequence[Drawn], distinct: DistinctTexts) -> Self:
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
