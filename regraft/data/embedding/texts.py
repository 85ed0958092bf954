"""An embedder's texts as token ids, the same in training, in evaluation and in sentence-transformers."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import takewhile
from operator import eq
from typing import TYPE_CHECKING

from regraft.data.embedding.layouts import Text
from regraft.errors import InputError
from regraft.models.embedding_format import EmbeddingFormat
from regraft.models.framing import frame, special_ids

if TYPE_CHECKING:
    from regraft.models.tokenizer import Tokenizer

_LEAST_ROOM_FOR_A_TEXT = 2


@dataclass(frozen=True)
class Tokens:
    input_ids: list[int]
    unpooled: int = 0
    """How many at the start are left out of the pooling."""
    truncated: bool = False

    def __len__(self) -> int:
        return len(self.input_ids)


class TextEncoder:
    def __init__(self, tokenizer: Tokenizer, embedding: EmbeddingFormat) -> None:
        frame(tokenizer, embedding)
        self._tokenizer, self.format = tokenizer, embedding
        self._stop = special_ids(tokenizer)[1]
        # Measured behind other text, since a tokenizer may treat the start of a text differently.
        one, other = self._ids([text + embedding.after_query for text in ("0", "1 2 3 4")])
        self._query_ending = [
            own for own, _ in takewhile(lambda ids: eq(*ids), zip(one[::-1], other[::-1], strict=False))
        ][::-1]

    def queries(self, texts: Sequence[Text], solved: Sequence[Sequence[str]] | None = None) -> list[Tokens]:
        """`solved` has each query's own examples. Without it they get the fixed ones."""
        examples = [None] * len(texts) if solved is None else solved
        prompts = [self.format.before_query(text.instruction, own) for text, own in zip(texts, examples, strict=True)]
        return self._encode(prompts, texts)

    def passages(self, texts: Sequence[Text]) -> list[Tokens]:
        prompts = [
            self.format.before_query(text.instruction, []) if text.is_query else self.format.passage_prompt
            for text in texts
        ]
        return self._encode(prompts, texts)

    def count(self, text: str) -> int:
        return len(self._ids([text])[0])

    def require_room_after(self, prompt: str) -> None:
        if self.count(prompt) + len(self._query_ending) + _LEAST_ROOM_FOR_A_TEXT > self.format.max_length:
            raise InputError(
                f"The prompt {prompt[-200:]!r} leaves no room for a text in {self.format.max_length} tokens. "
                "Shorten it, or raise data.max_length if the model takes more."
            )

    def cut(self, text: str, tokens: int) -> str:
        spans = self._tokenizer(text, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
        return text if len(spans["input_ids"]) <= tokens else text[: max(1, spans["offset_mapping"][tokens][0])]

    def _encode(self, prompts: list[str], texts: Sequence[Text]) -> list[Tokens]:
        endings = (self.format.after_query * text.is_query for text in texts)
        whole = self._ids([f"{p}{text.words}{ending}" for p, text, ending in zip(prompts, texts, endings, strict=True)])
        return [self._fitted(*parts) for parts in zip(whole, prompts, texts, strict=True)]

    def _fitted(self, ids: list[int], prompt: str, text: Text) -> Tokens:
        """The text is cut, and never what ends it."""
        limit, ending = self.format.max_length, self._query_ending if text.is_query else self._stop
        if len(ids) > limit and prompt:
            self.require_room_after(prompt)
        fitted = ids if len(ids) <= limit else ids[: limit - len(ending)] + ending
        unpooled = self.count(prompt) - len(self._stop) if prompt and not self.format.pools_prompt else 0
        return Tokens(fitted, min(unpooled, len(fitted) - 1), truncated=len(ids) > limit)

    def _ids(self, texts: list[str]) -> list[list[int]]:
        bare = {"return_attention_mask": False, "return_token_type_ids": False, "verbose": False}
        return self._tokenizer(texts, **bare)["input_ids"] if texts else []
