"""The plain path and the fast paths through a model. All give the same numbers, to rounding."""

import inspect
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, Protocol, TypeVar

import torch
from torch import Tensor
from torch.nn import Identity
from torch.nn.utils.rnn import pad_sequence

from regraft.data.tokenize import UNTRAINED, Example
from regraft.forward import losses, packing
from regraft.forward.attention import moved
from regraft.forward.cuda_graphs import LENGTH_STEP, GraphedBlocks
from regraft.forward.losses import (
    Head,
    LossWithGradient,
    chunked_loss,
    chunked_token_losses,
    loss_with_gradient,
    numbered_loss,
    tempered,
    token_losses,
)
from regraft.forward.packs import LabelledPack, context_of, hidden_states, taking_packs
from regraft.models.loading import Model, without_peft

Item_contra = TypeVar("Item_contra", contravariant=True)


def targets_of(examples: Sequence[Example]) -> Tensor:
    """The labels, example after example."""
    return torch.tensor([label for example in examples for label in example.labels[1:] if label != UNTRAINED])


def label_logits(model: Model, examples: Sequence[Example], **more_inputs: Any) -> torch.Tensor:
    """The logits that predict each label, example after example."""
    width = max(map(len, examples))

    def padded(rows: list[list[int]], filler: int) -> torch.Tensor:
        return torch.tensor([row + [filler] * (width - len(row)) for row in rows])

    # Padding is known by position, never by id: the pad token is often the EOS token, which must be trained.
    input_ids = padded([example.input_ids for example in examples], 0).to(model.device)
    mask = padded([[1] * len(example) for example in examples], 0).to(model.device)
    labelled = padded([example.labels[1:] for example in examples], UNTRAINED) != UNTRAINED
    can_skip = "logits_to_keep" in inspect.signature(without_peft(model).forward).parameters
    skipping = {"logits_to_keep": width - int(labelled.any(dim=0).int().argmax())} if can_skip else {}
    inputs = {"input_ids": input_ids, "attention_mask": mask, "use_cache": False}
    logits: torch.Tensor = model(**inputs | skipping | more_inputs).logits
    return logits[labelled[:, -logits.shape[1] :]]


class Dividing(Protocol[Item_contra]):
    def shard(self, items: Sequence[Item_contra], shards: int, /) -> list[list[int]]:
        """The items' numbers, in shards of about equal cost."""

    def split(self, items: Sequence[Item_contra], budget: int, /) -> list[list[int]]:
        """The items' numbers, in micro-batches of at most `budget` tokens. A longer item goes alone."""


class ForwardPath(Dividing[Item_contra], Protocol[Item_contra]):
    """What training and the start-up check need of any objective's forward pass."""

    def in_use(self) -> AbstractContextManager[None]:
        """The model may be run only inside this."""

    def stage(self, items: Sequence[Item_contra], /) -> Callable[[], Tensor]:
        """Does the host's part of a micro-batch. The function that it returns runs the model."""


class ModelPath(ForwardPath[Example], Protocol):
    """A language model's. What it stages gives the summed loss."""

    @property
    def model(self) -> Model: ...

    def row_losses(self, examples: Sequence[Example]) -> Tensor:
        """Each example's summed loss."""

    def stage_rows(self, examples: Sequence[Example]) -> Callable[[], Tensor]:
        """The same for training: on the model's device, and keeping no logits for the backward pass if it can."""

    def stage_tokens(self, examples: Sequence[Example], temperature: float = 1.0) -> Callable[[], Tensor]:
        """Likewise each label's own loss, example after example."""

    def stage_other_loss(self, examples: Sequence[Example], kernel: LossWithGradient) -> Callable[[], Tensor]:
        """As `stage`. In place of labels, the kernel gets their numbers, counted through all examples."""

    def label_logits(self, examples: Sequence[Example]) -> Tensor:
        """The logits that predict each label, example after example."""

    def logit_chunks(self, examples: Sequence[Example], **more_inputs: Any) -> Iterable[Tensor]:
        """The same, some at a time."""


@dataclass(frozen=True)
class PlainPath:
    """The model's own forward pass on padded rows."""

    model: Model

    def in_use(self) -> AbstractContextManager[None]:
        return nullcontext()

    def shard(self, examples: Sequence[Example], shards: int) -> list[list[int]]:
        return packing.shard([example.input_ids for example in examples], shards, share=False)

    def split(self, examples: Sequence[Example], budget: int) -> list[list[int]]:
        return packing.group_by_length(list(map(len, examples)), budget)

    def stage(self, examples: Sequence[Example]) -> Callable[[], Tensor]:
        return lambda: self.row_losses(examples).sum()

    def row_losses(self, examples: Sequence[Example]) -> Tensor:
        return by_row(token_losses(self.label_logits(examples), targets_of(examples)), examples)

    def stage_rows(self, examples: Sequence[Example]) -> Callable[[], Tensor]:
        return partial(self.row_losses, examples)

    def stage_tokens(self, examples: Sequence[Example], temperature: float = 1.0) -> Callable[[], Tensor]:
        return lambda: token_losses(tempered(self.label_logits(examples), temperature), targets_of(examples))

    def stage_other_loss(self, examples: Sequence[Example], kernel: LossWithGradient) -> Callable[[], Tensor]:
        return lambda: numbered_loss(Identity(), self.label_logits(examples), kernel)

    def label_logits(self, examples: Sequence[Example]) -> Tensor:
        return label_logits(self.model, examples)

    def logit_chunks(self, examples: Sequence[Example], **more_inputs: Any) -> Iterable[Tensor]:
        return [label_logits(self.model, examples, **more_inputs)]


class _Staged(NamedTuple):
    inputs: dict[str, Any]
    places: Tensor
    """Among the flattened inputs, where each label is predicted."""
    targets: Tensor


@dataclass(frozen=True)
class LabelsOnlyPath(ABC):
    """It computes logits only where there is a label."""

    model: Model
    in_chunks: bool
    """Whether the head may be called apart from the model, which must then do no more to the logits than `Head`."""
    loss_kernel: LossWithGradient = loss_with_gradient

    def stage(self, examples: Sequence[Example]) -> Callable[[], Tensor]:
        return partial(self._summed_loss, self._staged(examples))

    def stage_rows(self, examples: Sequence[Example]) -> Callable[[], Tensor]:
        of_tokens, counts = self.stage_tokens(examples), torch.tensor([example.label_count for example in examples])
        rows = moved(torch.repeat_interleave(counts), self.model.device)
        return lambda: torch.zeros(len(examples), device=rows.device).index_add(0, rows, of_tokens())

    def stage_tokens(self, examples: Sequence[Example], temperature: float = 1.0) -> Callable[[], Tensor]:
        return partial(self._token_losses, self._staged(examples), temperature)

    def stage_other_loss(self, examples: Sequence[Example], kernel: LossWithGradient) -> Callable[[], Tensor]:
        staged = self._staged(examples)
        head, inputs = (Head(self.model), self._label_states) if self.in_chunks else (Identity(), self._own_logits)
        return lambda: numbered_loss(head, inputs(staged), kernel)

    def row_losses(self, examples: Sequence[Example]) -> Tensor:
        chunks = zip(self.logit_chunks(examples), targets_of(examples).split(losses.CHUNK), strict=True)
        return by_row(torch.cat([token_losses(*chunk) for chunk in chunks]).cpu(), examples)

    def label_logits(self, examples: Sequence[Example]) -> Tensor:
        return torch.cat(list(self.logit_chunks(examples)))

    def logit_chunks(self, examples: Sequence[Example], **more_inputs: Any) -> Iterable[Tensor]:
        staged = self._staged(examples)
        staged.inputs.update(more_inputs)
        if self.in_chunks:
            return map(Head(self.model), self._label_states(staged).split(losses.CHUNK))
        return list(self._own_logits(staged).split(losses.CHUNK))

    @abstractmethod
    def _staged(self, examples: Sequence[Example]) -> _Staged: ...

    @abstractmethod
    def _own_logits(self, staged: _Staged) -> Tensor: ...

    def _summed_loss(self, staged: _Staged) -> Tensor:
        if not self.in_chunks:
            return token_losses(self._own_logits(staged), staged.targets).sum()
        return chunked_loss(Head(self.model), self._label_states(staged), staged.targets, self.loss_kernel)

    def _token_losses(self, staged: _Staged, temperature: float) -> Tensor:
        if not self.in_chunks:
            return token_losses(tempered(self._own_logits(staged), temperature), staged.targets)
        head = Head(self.model, temperature)
        return chunked_token_losses(head, self._label_states(staged), staged.targets, self.loss_kernel)

    def _label_states(self, staged: _Staged) -> Tensor:
        hidden = self._hidden_states(staged.inputs)
        return hidden.index_select(0, staged.places.to(hidden.device))

    def _hidden_states(self, inputs: dict[str, Any]) -> Tensor:
        return hidden_states(self.model, inputs)


@dataclass(frozen=True)
class FastPath(LabelsOnlyPath):
    """Packs without padding, in which shared prefixes are computed once."""

    shares_prefixes: bool = True
    graphs: GraphedBlocks | None = None

    def in_use(self) -> AbstractContextManager[None]:
        return taking_packs(self.model)

    def shard(self, examples: Sequence[Example], shards: int) -> list[list[int]]:
        return packing.shard(list(map(context_of, examples)), shards, self.shares_prefixes)

    def split(self, examples: Sequence[Example], budget: int) -> list[list[int]]:
        if self.in_chunks:
            return packing.split_into_packs(list(map(context_of, examples)), budget, self.shares_prefixes)
        labels = [example.label_count for example in examples]  # Each has logits of its own, shared or not.
        return packing.split_into_packs(list(map(context_of, examples)), budget, self.shares_prefixes, labels)

    def _staged(self, examples: Sequence[Example]) -> _Staged:
        labelled = LabelledPack.of(examples, self.model, self.shares_prefixes, LENGTH_STEP if self.graphs else 1)
        return _Staged(labelled.pack.inputs, labelled.places, labelled.targets)

    def _hidden_states(self, inputs: dict[str, Any]) -> Tensor:
        return self.graphs(inputs["pack"]) if self.graphs else hidden_states(self.model, inputs)

    def _own_logits(self, staged: _Staged) -> Tensor:
        # In evaluation the last layer may be on another GPU, and only a list indexes a tensor on any.
        places = staged.places if torch.is_grad_enabled() else staged.places.tolist()
        logits: Tensor = self.model(**staged.inputs, logits_to_keep=places).logits[0]
        return logits


@dataclass(frozen=True)
class PaddedPath(LabelsOnlyPath):
    """For a model whose rows cannot share a sequence, such as one with recurrent layers."""

    def in_use(self) -> AbstractContextManager[None]:
        return nullcontext()

    def shard(self, examples: Sequence[Example], shards: int) -> list[list[int]]:
        return PlainPath(self.model).shard(examples, shards)

    def split(self, examples: Sequence[Example], budget: int) -> list[list[int]]:
        return PlainPath(self.model).split(examples, budget)

    def _staged(self, examples: Sequence[Example]) -> _Staged:
        rows = [torch.tensor(context_of(example)) for example in examples]
        labels = [torch.tensor(one.labels[1 : len(row) + 1]) for one, row in zip(examples, rows, strict=True)]
        targets = pad_sequence(labels, batch_first=True, padding_value=UNTRAINED).flatten()
        (places,) = (targets != UNTRAINED).nonzero(as_tuple=True)
        padded = (pad_sequence(own, batch_first=True) for own in (rows, list(map(torch.ones_like, rows))))
        ids, mask, places, targets = (one.to(self.model.device) for one in (*padded, places, targets[places]))
        return _Staged({"input_ids": ids, "attention_mask": mask, "use_cache": False}, places, targets)

    def _own_logits(self, staged: _Staged) -> Tensor:
        logits: Tensor = self.model(**staged.inputs).logits.flatten(0, 1)[staged.places]
        return logits


def by_row(of_tokens: Tensor, examples: Sequence[Example]) -> Tensor:
    return torch.stack([own.sum() for own in of_tokens.split([example.label_count for example in examples])])
