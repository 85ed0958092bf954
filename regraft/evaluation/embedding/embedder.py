"""A contestant that turns texts into vectors. Only child processes import this."""

import logging
from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from regraft.data.embedding.layouts import Text
from regraft.data.embedding.texts import TextEncoder, Tokens
from regraft.errors import RegraftError
from regraft.evaluation.loaded import LoadedModel
from regraft.evaluation.memory import within_memory
from regraft.models.embedding_format import EmbeddingFormat
from regraft.models.tokenizer import load_tokenizer
from regraft.packing.check import TOLERANCES, explained, objection_to_packing
from regraft.packing.embedding_paths import EmbeddingPath, PackedTexts, PaddedTexts, texts_to_compare

log = logging.getLogger(__name__)

_FORWARD_TOKENS = {"cpu": 1024, "cuda": 16384}
_FEWEST_WORTH_PACKING = 4


class Embedder:
    def __init__(self, loaded: LoadedModel, embedding: EmbeddingFormat) -> None:
        self._loaded, self.format, contestant = loaded, embedding, loaded.contestant
        self._encoder = TextEncoder(
            load_tokenizer(contestant.tokenizer_folder, contestant.trust_remote_code), embedding
        )
        self._plain = PaddedTexts(loaded.model, embedding.pooling)
        self._packed: PackedTexts | None = None
        self._checked_length = 0

    def queries(self, texts: Sequence[Text]) -> Tensor:
        """Vectors whose dot product is the model's similarity."""
        return self._comparable(self._embed(self._encoder.queries(texts)))

    def passages(self, texts: Sequence[Text]) -> Tensor:
        return self._comparable(self._embed(self._encoder.passages(texts)))

    def as_served(self, texts: Sequence[Text], are_queries: bool, dimensions: int | None) -> Tensor:
        vectors = self._embed((self._encoder.queries if are_queries else self._encoder.passages)(texts))[:, :dimensions]
        return functional.normalize(vectors) if self.format.normalize else vectors

    def _comparable(self, vectors: Tensor) -> Tensor:
        return functional.normalize(vectors) if self.format.by_cosine else vectors

    def _embed(self, texts: list[Tokens]) -> Tensor:
        path, found = self._path_for(texts), dict[int, Tensor]()
        for group in path.split(texts, _FORWARD_TOKENS[self._loaded.model.device.type]):
            found |= dict(zip(group, within_memory(partial(_vectors, path), [texts[n] for n in group]), strict=True))
        vectors = torch.stack([found[number] for number in range(len(texts))])
        if not vectors.isfinite().all():
            title, dtype = self._loaded.contestant.title, self._loaded.dtype
            raise RegraftError(f"The vectors of {title} are not finite in {dtype}. Use fp32 (merge.dtype, or --dtype).")
        return vectors

    def _path_for(self, texts: list[Tokens]) -> EmbeddingPath:
        """Packs are used only up to a length at which they were seen to give the vectors of the model's own pass."""
        longest = max(texts, key=len)
        # The check's backward pass would hold all the weights that are now fetched layer by layer.
        if len(texts) < _FEWEST_WORTH_PACKING or any(weight.is_meta for weight in self._loaded.model.parameters()):
            return self._plain
        if len(longest) > self._checked_length:
            self._checked_length = min(2 * len(longest), self.format.max_length)
            self._packed = PackedTexts.of(self._loaded.model, self.format.pooling)
            if objection := explained(partial(self._objection_to, self._packed, longest)):
                log.info("Evaluation takes the plain path, because %s.", objection)
                self._packed, self._checked_length = None, self.format.max_length
        return self._packed or self._plain

    def _objection_to(self, packed: PackedTexts, text: Tokens) -> str | None:
        texts = texts_to_compare(text, self._checked_length)
        if objection := objection_to_packing(packed.model, texts, packed.both_ways):
            return objection
        expected = torch.stack([_vectors(self._plain, [one])[0] for one in texts])
        gap = float((torch.stack(_vectors(packed, texts)) - expected).norm() / expected.norm())
        return None if gap <= TOLERANCES[packed.model.dtype] else f"on packed texts its vectors are off by {gap:.2%}"


@torch.no_grad()
def _vectors(path: EmbeddingPath, texts: list[Tokens]) -> list[Tensor]:
    with path.in_use():
        return list(path.stage(texts)())
