"""The two ways to put texts through an embedder. Both give the same vectors, to rounding, before normalisation."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from itertools import cycle, islice

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from regraft.config.embedding import Pooling
from regraft.data import batching
from regraft.data.embedding.texts import Tokens
from regraft.models.loading import Model, without_peft
from regraft.packing import tree
from regraft.packing.forward import Pack, hidden_states, taking_packs
from regraft.packing.paths import ForwardPath
from regraft.packing.pooling import Pooler

_SHORT = 24


EmbeddingPath = ForwardPath[Tokens]
"""What it stages gives the texts' vectors."""


@dataclass(frozen=True)
class PaddedTexts:
    """The model's own forward pass."""

    model: Model
    pooling: Pooling

    def in_use(self) -> AbstractContextManager[None]:
        return nullcontext()

    def deal(self, texts: Sequence[Tokens], hands: int) -> list[list[int]]:
        return tree.deal(_rows(texts), hands, share=False)

    def split(self, texts: Sequence[Tokens], budget: int) -> list[list[int]]:
        return batching.group_by_length(list(map(len, texts)), budget)

    def stage(self, texts: Sequence[Tokens]) -> Callable[[], Tensor]:
        ids, width = [torch.tensor(row) for row in _rows(texts)], max(map(len, texts))
        pooler = Pooler.of(texts, [n * width + np.arange(len(text)) for n, text in enumerate(texts)], self.pooling)
        padded = pad_sequence(ids, batch_first=True), pad_sequence(list(map(torch.ones_like, ids)), batch_first=True)
        return lambda: pooler(_own_states(self.model, *padded).flatten(0, 1))


@dataclass(frozen=True)
class PackedTexts:
    """Without padding. In a decoder, a prefix that texts share is computed once."""

    model: Model
    pooling: Pooling
    both_ways: bool
    """Whether a token also sees those after it."""
    shares_prefixes: bool

    @classmethod
    def of(cls, model: Model, pooling: Pooling, may_share: bool = True) -> "PackedTexts":
        both_ways = _attends_both_ways(model)
        return cls(model, pooling, both_ways, shares_prefixes=may_share and not both_ways)

    def in_use(self) -> AbstractContextManager[None]:
        return taking_packs(self.model)

    def deal(self, texts: Sequence[Tokens], hands: int) -> list[list[int]]:
        return tree.deal(_rows(texts), hands, self.shares_prefixes)

    def split(self, texts: Sequence[Tokens], budget: int) -> list[list[int]]:
        if self.both_ways:
            return batching.fill_by_length(list(map(len, texts)), budget)
        return tree.split_into_packs(_rows(texts), budget, self.shares_prefixes)

    def stage(self, texts: Sequence[Tokens]) -> Callable[[], Tensor]:
        laid = tree.side_by_side(_rows(texts)) if self.both_ways else tree.grow_tree(_rows(texts), self.shares_prefixes)
        pack = Pack.of(laid, self.model, self.both_ways).to(self.model.device)
        pooler = Pooler.of(texts, laid.paths, self.pooling).to(self.model.device)
        return lambda: pooler(hidden_states(self.model, pack))


def texts_to_compare(text: Tokens, longest: int) -> list[Tokens]:
    """For the start-up check: one of the greatest length, one that branches off it, and another."""
    ids, short = list(islice(cycle(text.input_ids), longest)), min(_SHORT, longest)
    return [Tokens(row) for row in (ids, ids[: short // 2] + ids[::-1][: short // 2], ids[::-2][:short])]


def _rows(texts: Sequence[Tokens]) -> list[tree.Row]:
    return [text.input_ids for text in texts]


def _own_states(model: Model, input_ids: Tensor, mask: Tensor) -> Tensor:
    inputs = {"input_ids": input_ids.to(model.device), "attention_mask": mask.to(model.device)}
    states: Tensor = without_peft(model).base_model(**inputs, use_cache=False).last_hidden_state
    return states


@torch.no_grad()
def _attends_both_ways(model: Model) -> bool:
    """By trying it, since configs say so in many ways."""
    one, other = (
        _own_states(model, ids, torch.ones_like(ids))[0, 0].float() for ids in torch.tensor([[[5, 6]], [[5, 7]]])
    )
    return bool((one - other).norm() > 1e-4 * one.norm())
