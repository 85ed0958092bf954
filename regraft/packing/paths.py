"""The two ways to put examples through a model. Both give the same numbers, to rounding."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Protocol, TypeVar

import torch
from torch import Tensor
from torch.nn import functional

from regraft.data import batching
from regraft.data.examples import Example
from regraft.data.plain_loss import label_logits, row_losses
from regraft.models.loading import Model
from regraft.packing import tree
from regraft.packing.chunked_loss import CHUNK, LossWithGradient, chunked_loss, loss_with_gradient
from regraft.packing.forward import LabelledPack, context_of, hidden_states, taking_packs

Item_contra = TypeVar("Item_contra", contravariant=True)


class ForwardPath(Protocol[Item_contra]):
    """What training and the start-up check need of any objective's forward pass."""

    def in_use(self) -> AbstractContextManager[None]:
        """The model may be run only inside this."""

    def deal(self, items: Sequence[Item_contra], hands: int, /) -> list[list[int]]:
        """The items' numbers, in shards of about equal cost."""

    def split(self, items: Sequence[Item_contra], budget: int, /) -> list[list[int]]:
        """The items' numbers, in micro-batches of at most `budget` tokens. A longer item goes alone."""

    def stage(self, items: Sequence[Item_contra], /) -> Callable[[], Tensor]:
        """Does the host's part of a micro-batch. The function that it returns runs the model."""


class ModelPath(ForwardPath[Example], Protocol):
    """A language model's. What it stages gives the summed loss."""

    @property
    def model(self) -> Model: ...

    def row_losses(self, examples: Sequence[Example]) -> Tensor:
        """Each example's summed loss."""

    def label_logits(self, examples: Sequence[Example]) -> Tensor:
        """The logits that predict each label, example after example."""


@dataclass(frozen=True)
class PlainPath:
    """The model's own forward pass on padded rows."""

    model: Model

    def in_use(self) -> AbstractContextManager[None]:
        return nullcontext()

    def deal(self, examples: Sequence[Example], hands: int) -> list[list[int]]:
        return tree.deal([example.input_ids for example in examples], hands, share=False)

    def split(self, examples: Sequence[Example], budget: int) -> list[list[int]]:
        return batching.group_by_length(list(map(len, examples)), budget)

    def stage(self, examples: Sequence[Example]) -> Callable[[], Tensor]:
        return lambda: self.row_losses(examples).sum()

    def row_losses(self, examples: Sequence[Example]) -> Tensor:
        return row_losses(self.model, examples)

    def label_logits(self, examples: Sequence[Example]) -> Tensor:
        return label_logits(self.model, examples)


@dataclass(frozen=True)
class FastPath:
    """Packs without padding, shared prefixes computed once, and logits only where there is a label."""

    model: Model
    in_chunks: bool
    """Whether the head may be called apart from the model, which must then do nothing more to the logits."""
    shares_prefixes: bool = True
    loss_kernel: LossWithGradient = loss_with_gradient

    def in_use(self) -> AbstractContextManager[None]:
        return taking_packs(self.model)

    def deal(self, examples: Sequence[Example], hands: int) -> list[list[int]]:
        return tree.deal(list(map(context_of, examples)), hands, self.shares_prefixes)

    def split(self, examples: Sequence[Example], budget: int) -> list[list[int]]:
        if self.in_chunks:
            return tree.split_into_packs(list(map(context_of, examples)), budget, self.shares_prefixes)
        labels = [example.label_count for example in examples]  # Each has logits of its own, shared or not.
        return tree.split_into_packs(list(map(context_of, examples)), budget, self.shares_prefixes, labels)

    def stage(self, examples: Sequence[Example]) -> Callable[[], Tensor]:
        return partial(self._summed_loss, self._pack(examples))

    def row_losses(self, examples: Sequence[Example]) -> Tensor:
        labelled = self._pack(examples)
        if self.in_chunks:
            logits = map(self.model.get_output_embeddings(), self._label_states(labelled).split(CHUNK))
        else:
            logits = self._own_logits(labelled).split(CHUNK)
        chunks = zip(logits, labelled.targets.split(CHUNK), strict=True)
        losses = torch.cat([_cross_entropy(*chunk) for chunk in chunks]).cpu()
        return torch.stack([own.sum() for own in losses.split([example.label_count for example in examples])])

    def label_logits(self, examples: Sequence[Example]) -> Tensor:
        labelled = self._pack(examples)
        if not self.in_chunks:
            return self._own_logits(labelled)
        logits: Tensor = self.model.get_output_embeddings()(self._label_states(labelled))
        return logits

    def _pack(self, examples: Sequence[Example]) -> LabelledPack:
        return LabelledPack.of(examples, self.model, self.shares_prefixes)

    def _summed_loss(self, labelled: LabelledPack) -> Tensor:
        if not self.in_chunks:
            return _cross_entropy(self._own_logits(labelled), labelled.targets).sum()
        head = self.model.get_output_embeddings()
        return chunked_loss(head, self._label_states(labelled), labelled.targets, self.loss_kernel)

    def _label_states(self, labelled: LabelledPack) -> Tensor:
        hidden = hidden_states(self.model, labelled.pack)
        return hidden.index_select(0, labelled.places.to(hidden.device))

    def _own_logits(self, labelled: LabelledPack) -> Tensor:
        # In evaluation the last layer may be on another GPU, and only a list indexes a tensor on any.
        places = labelled.places if torch.is_grad_enabled() else labelled.places.tolist()
        logits: Tensor = self.model(**labelled.pack.inputs, logits_to_keep=places).logits[0]
        return logits


def _cross_entropy(logits: Tensor, targets: Tensor) -> Tensor:
    return functional.cross_entropy(logits.float(), targets.to(logits.device), reduction="none")
