"""Turns texts into vectors: pooling, the plain and the packed path, and an embedder for inference."""

import logging
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import partial
from itertools import cycle, islice
from typing import Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional
from torch.nn.utils.rnn import pad_sequence

from regraft.config.schema.embedding import Pooling
from regraft.errors import RegraftError
from regraft.forward import packing
from regraft.forward.attention import OnDevice
from regraft.forward.packing import Ids
from regraft.forward.packs import Pack, first_position, hidden_states, taking_packs
from regraft.forward.paths import ForwardPath
from regraft.forward.startup_check import TOLERANCES, explained, packing_fallback_reason
from regraft.inference.loading import LoadedModel, within_memory
from regraft.models.loading import Model, without_peft
from regraft.models.sentence_transformers import EmbeddingFormat
from regraft.models.tokenizer import load_tokenizer
from regraft.objectives.embedding.embedding_tokenizer import TextEncoder, Tokens
from regraft.objectives.embedding.layouts import Text

log = logging.getLogger(__name__)

_SHORT, _NARROWEST_LINE = 24, 64
EmbeddingPath = ForwardPath[Tokens]
"""What it stages gives the texts' vectors."""
_FORWARD_TOKENS = {"cpu": 1024, "cuda": 16384}
_FEWEST_WORTH_PACKING = 4


@dataclass(frozen=True)
class Pooler(OnDevice):
    places: Tensor
    owners: Tensor
    weights: Tensor
    texts: int
    takes_maximum: bool

    @classmethod
    def of(cls, texts: Sequence[Tokens], paths: Sequence[Ids], pooling: Pooling) -> Self:
        """`paths` says for each text where its tokens lie."""
        pooled = [_pooled_positions(text, pooling) for text in texts]
        places = np.concatenate([path[own] for path, own in zip(paths, pooled, strict=True)])
        owners = np.repeat(np.arange(len(texts)), list(map(len, pooled)))
        weights = np.concatenate([_weights(own, pooling) for own in pooled]).astype(np.float32)
        tensors = torch.from_numpy(places), torch.from_numpy(owners), torch.from_numpy(weights)
        return cls(*tensors, len(texts), pooling == "max")

    def __call__(self, states: Tensor) -> Tensor:
        """In fp32, from [tokens, width]."""
        own = self.to(states.device)  # In evaluation the last layer may be on another GPU.
        chosen = states.index_select(0, own.places).float()
        vectors = chosen.new_zeros((self.texts, chosen.shape[1]))
        if self.takes_maximum:
            return vectors.scatter_reduce(0, own.owners[:, None].expand_as(chosen), chosen, "amax", include_self=False)
        return vectors.index_add(0, own.owners, chosen * own.weights[:, None])


def _pooled_positions(text: Tokens, pooling: Pooling) -> Ids:
    positions = np.arange(text.unpooled, len(text))
    return positions[:1] if pooling == "cls" else positions[-1:] if pooling == "lasttoken" else positions


def _weights(positions: Ids, pooling: Pooling) -> NDArray[np.float64]:
    weights = positions + 1.0 if pooling == "weightedmean" else np.ones(len(positions))
    return weights / (np.sqrt(weights.sum()) if pooling == "mean_sqrt_len_tokens" else weights.sum())  # type: ignore[no-any-return]


@dataclass(frozen=True)
class PaddedTexts:
    """The model's own forward pass."""

    model: Model
    pooling: Pooling

    def in_use(self) -> AbstractContextManager[None]:
        return nullcontext()

    def shard(self, texts: Sequence[Tokens], shards: int) -> list[list[int]]:
        return packing.shard(_rows(texts), shards, share=False)

    def split(self, texts: Sequence[Tokens], budget: int) -> list[list[int]]:
        return packing.group_by_length(list(map(len, texts)), budget)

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
    bidirectional: bool
    """Whether a token also sees those after it."""
    shares_prefixes: bool

    @classmethod
    def of(cls, model: Model, pooling: Pooling, may_share: bool = True) -> "PackedTexts":
        bidirectional = _is_bidirectional(model)
        if bidirectional and not without_peft(model)._can_set_attn_implementation():
            return MaskedTexts(model, pooling, bidirectional, shares_prefixes=False)
        return cls(model, pooling, bidirectional, shares_prefixes=may_share and not bidirectional)

    def fallback_reason(self, texts: Sequence[Tokens]) -> str | None:
        return packing_fallback_reason(self.model, texts, self.bidirectional)

    def in_use(self) -> AbstractContextManager[None]:
        return taking_packs(self.model)

    def shard(self, texts: Sequence[Tokens], shards: int) -> list[list[int]]:
        return packing.shard(_rows(texts), shards, self.shares_prefixes)

    def split(self, texts: Sequence[Tokens], budget: int) -> list[list[int]]:
        if self.bidirectional:
            return packing.fill_by_length(list(map(len, texts)), budget)
        return packing.split_into_packs(_rows(texts), budget, self.shares_prefixes)

    def stage(self, texts: Sequence[Tokens]) -> Callable[[], Tensor]:
        laid = (
            packing.side_by_side(_rows(texts))
            if self.bidirectional
            else packing.build_prefix_tree(_rows(texts), self.shares_prefixes)
        )
        pack = Pack.of(laid, self.model, self.bidirectional).to(self.model.device)
        pooler = Pooler.of(texts, laid.paths, self.pooling).to(self.model.device)
        return lambda: pooler(hidden_states(self.model, pack.inputs))


class MaskedTexts(PackedTexts):
    """For an encoder with an attention of its own, such as MPNet. Texts share a line, and a mask keeps them apart."""

    def in_use(self) -> AbstractContextManager[None]:
        return nullcontext()

    @torch.no_grad()
    def fallback_reason(self, texts: Sequence[Tokens]) -> str | None:
        def test() -> str | None:
            one, other = (self.stage([Tokens(ids), Tokens([5, 6, 7])])()[1] for ids in ([5, 6, 7, 8], [8, 7, 5, 5]))
            return None if torch.equal(one, other) else "packed rows would see each other in this model"

        return explained(test)

    def stage(self, texts: Sequence[Tokens]) -> Callable[[], Tensor]:
        paths, shape = _in_lines(list(map(len, texts)))
        ids, positions, owners = np.zeros((3, shape[0] * shape[1]), np.int64)
        for number, (text, path) in enumerate(zip(texts, paths, strict=True), 1):
            ids[path], positions[path], owners[path] = text.input_ids, np.arange(len(text)), number
        input_ids, position_ids, owner = (
            torch.from_numpy(one).view(shape).to(self.model.device)
            for one in (ids, positions + first_position(self.model), owners)
        )
        pooler = Pooler.of(texts, paths, self.pooling).to(self.model.device)

        def vectors() -> Tensor:
            is_foreign = (owner[:, :, None] != owner[:, None, :])[:, None]
            mask = is_foreign.to(self.model.dtype) * torch.finfo(self.model.dtype).min
            encoder = without_peft(self.model).base_model
            states = encoder(input_ids=input_ids, position_ids=position_ids, attention_mask=mask).last_hidden_state
            return pooler(states.flatten(0, 1))

        return vectors


def _in_lines(lengths: list[int]) -> tuple[list[Ids], tuple[int, int]]:
    """Where each text's tokens lie, and the lines' number and width. The longest goes first, into the emptiest line."""
    ends = np.zeros(max(1, sum(lengths) // max(_NARROWEST_LINE, *lengths)), np.int64)
    starts = {}
    for number in sorted(range(len(lengths)), key=lambda number: -lengths[number]):
        line = int(ends.argmin())
        starts[number] = line, int(ends[line])
        ends[line] += lengths[number]
    width = int(ends.max())
    paths = [starts[n][0] * width + starts[n][1] + np.arange(length) for n, length in enumerate(lengths)]
    return paths, (len(ends), width)


def texts_to_compare(text: Tokens, longest: int) -> list[Tokens]:
    """For the start-up check: one of the greatest length, one that branches off it, and another."""
    ids, short = list(islice(cycle(text.input_ids), longest)), min(_SHORT, longest)
    return [Tokens(row) for row in (ids, ids[: short // 2] + ids[::-1][: short // 2], ids[::-2][:short])]


def _rows(texts: Sequence[Tokens]) -> list[packing.Row]:
    return [text.input_ids for text in texts]


def _own_states(model: Model, input_ids: Tensor, mask: Tensor) -> Tensor:
    inputs = {"input_ids": input_ids.to(model.device), "attention_mask": mask.to(model.device)}
    states: Tensor = without_peft(model).base_model(**inputs, use_cache=False).last_hidden_state
    return states


@torch.no_grad()
def _is_bidirectional(model: Model) -> bool:
    """By trying it, since configs say so in many ways. Low ids are often unused tokens, which all look alike."""
    tokens = model.config.get_text_config().vocab_size
    pairs = torch.tensor([[[tokens // 4, tokens // 3]], [[tokens // 4, tokens // 2]]])
    one, other = (_own_states(model, ids, torch.ones_like(ids))[0, 0].float() for ids in pairs)
    return bool((one - other).norm() > 1e-4 * one.norm())


class TextPooler:
    """For inference: tokens to pooled vectors."""

    def __init__(self, loaded: LoadedModel, pooling: Pooling, max_length: int) -> None:
        self._loaded, self._max_length, self._plain = loaded, max_length, PaddedTexts(loaded.model, pooling)
        self._packed: PackedTexts | None = None
        self._checked_length = 0

    def embed(self, texts: list[Tokens]) -> Tensor:
        path, found = self._path_for(texts), dict[int, Tensor]()
        for group in path.split(texts, _FORWARD_TOKENS[self._loaded.model.device.type]):
            found |= dict(zip(group, within_memory(partial(_vectors, path), [texts[n] for n in group]), strict=True))
        vectors = torch.stack([found[number] for number in range(len(texts))])
        if not vectors.isfinite().all():
            title, dtype = self._loaded.eval_model.title, self._loaded.dtype
            raise RegraftError(f"The vectors of {title} are not finite in {dtype}. Use fp32 (merge.dtype, or --dtype).")
        return vectors

    def _path_for(self, texts: list[Tokens]) -> EmbeddingPath:
        """Packs are used only up to a length at which they were seen to give the vectors of the model's own pass."""
        longest = max(texts, key=len)
        # The check's backward pass would hold all the weights that are now fetched layer by layer.
        if len(texts) < _FEWEST_WORTH_PACKING or any(weight.is_meta for weight in self._loaded.model.parameters()):
            return self._plain
        if len(longest) > self._checked_length:
            self._checked_length = min(2 * len(longest), self._max_length)
            self._packed = PackedTexts.of(self._loaded.model, self._plain.pooling)
            if fallback_reason := explained(partial(self._fallback_reason_for, self._packed, longest)):
                log.info("Evaluation takes the plain path, because %s.", fallback_reason)
                self._packed, self._checked_length = None, self._max_length
        return self._packed or self._plain

    def _fallback_reason_for(self, packed: PackedTexts, text: Tokens) -> str | None:
        texts = texts_to_compare(text, self._checked_length)
        if fallback_reason := packed.fallback_reason(texts):
            return fallback_reason
        expected = torch.stack([_vectors(self._plain, [one])[0] for one in texts])
        gap = float((torch.stack(_vectors(packed, texts)) - expected).norm() / expected.norm())
        return None if gap <= TOLERANCES[packed.model.dtype] else f"on packed texts its vectors are off by {gap:.2%}"


class Embedder(TextPooler):
    def __init__(self, loaded: LoadedModel, embedding: EmbeddingFormat) -> None:
        super().__init__(loaded, embedding.pooling, embedding.max_length)
        self.format, eval_model = embedding, loaded.eval_model
        self._encoder = TextEncoder(
            load_tokenizer(eval_model.tokenizer_folder, eval_model.trust_remote_code), embedding
        )

    def queries(self, texts: Sequence[Text]) -> Tensor:
        """Vectors whose dot product is the model's similarity."""
        return self._comparable(self.embed(self._encoder.queries(texts)))

    def passages(self, texts: Sequence[Text]) -> Tensor:
        return self._comparable(self.embed(self._encoder.passages(texts)))

    def as_served(self, texts: Sequence[Text], are_queries: bool, dimensions: int | None) -> Tensor:
        tokens = (self._encoder.queries if are_queries else self._encoder.passages)(texts)
        return self.shortened(self.embed(tokens), dimensions)

    def tokens(self, text: Text) -> Tokens:
        return (self._encoder.queries if text.is_query else self._encoder.passages)([text])[0]

    def shortened(self, vectors: Tensor, dimensions: int | None) -> Tensor:
        return functional.normalize(vectors[:, :dimensions]) if self.format.normalize else vectors[:, :dimensions]

    def unit_vectors(self, texts: list[Tokens]) -> Tensor:
        return functional.normalize(self.embed(texts))

    def _comparable(self, vectors: Tensor) -> Tensor:
        return functional.normalize(vectors) if self.format.by_cosine else vectors


@torch.no_grad()
def _vectors(path: EmbeddingPath, texts: list[Tokens]) -> list[Tensor]:
    with path.in_use():
        return list(path.stage(texts)())
