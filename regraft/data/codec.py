"""Text to token ids and back, as a model would read and write it. A row's text never becomes a special token."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterable
from concurrent.futures import Executor, Future
from itertools import chain
from typing import TYPE_CHECKING, Any

from regraft.config.yaml_text import map_text
from regraft.data.rows import ESCAPE_MARK
from regraft.images.marks import decoded

if TYPE_CHECKING:
    from regraft.models.tokenizer import Tokenizer


class TextCodec:
    def __init__(self, tokenizer: Tokenizer, own_tokens: Collection[str] = ()) -> None:
        """`own_tokens` are meant as tokens wherever they stand, even if the tokenizer calls them special."""
        self._tokenizer, self._own_tokens = tokenizer, set(own_tokens)
        special = {token.content for token in tokenizer.added_tokens_decoder.values() if token.special}
        self.known: dict[str, list[int]] = {}
        self._running: Future[dict[str, list[int]]] | None = None
        self._is_set_plainly = False
        """Whether the last call left the tokenizer without truncation, padding and the splitting of special tokens."""
        self._special = re.compile(f"({'|'.join(map(re.escape, sorted(special, key=len, reverse=True))) or '(?!)'})")
        self._adds_leading_space = self.decode(self.encode("a") + self.encode("b")) != "ab"
        framed, bare = tokenizer.encode("a"), self.encode("a")
        self.start_ids: list[int] = framed[: framed.index(bare[0])] if bare and bare[0] in framed else []
        """What the tokenizer puts before a prompt at inference, such as a BOS token."""

    def escape(self, value: Any) -> Any:
        """Marks special-token text in a row's values, so that `encode` keeps it as text."""
        return map_text(value, lambda text: self._special.sub(self._escaped, text))

    def may_spell_a_token(self, values: Iterable[Any]) -> bool:
        """Unless they are plain texts without one. JSON in a text can hide one in its escapes."""
        try:
            text = "".join(values)
        except TypeError:
            return True
        return "\\" in text or bool(self._special.search(text))

    def encode_ahead(self, pairs: Iterable[tuple[str, str]], thread: Executor) -> Future[dict[str, list[int]]]:
        """Tokenises texts, and what follows each, in one call that frees the GIL. Give its result to `known`."""
        both = ((before, before + text if self._adds_leading_space else text) for before, text in pairs)
        texts = [text for text in dict.fromkeys(chain.from_iterable(both)) if ESCAPE_MARK not in text]
        if not self._is_set_plainly:
            self._encode("")
        self._running = thread.submit(self._encode_many, texts if _encodes_as_its_backend(self._tokenizer) else [])
        return self._running

    def _encode_many(self, texts: list[str]) -> dict[str, list[int]]:
        found = self._tokenizer.backend_tokenizer.encode_batch_fast(texts, add_special_tokens=False) if texts else []
        return {text: one.ids for text, one in zip(texts, found, strict=True)}

    def encode(self, text: str) -> list[int]:
        if text in self.known:
            return self.known[text].copy()
        if ESCAPE_MARK not in text:
            return self._encode(text)
        ids: list[int] = []
        for number, piece in enumerate(self._special.split(text)):
            ids += self._encode(unescape(piece), split_special_tokens=number % 2 == 0)
        return ids

    def encode_start(self, text: str) -> list[int]:
        """With the tokenizer's BOS token, unless the text spells it already."""
        ids = self.encode(text)
        return ids if ids[: len(self.start_ids)] == self.start_ids else self.start_ids + ids

    def encode_after(self, before: str, text: str) -> list[int]:
        """The ids of `text` as a model would write it after `before`, whose own ids stay as they are."""
        if self._adds_leading_space:
            # SentencePiece starts every text with a space, so the text is tokenised behind something else.
            for anchor in (before, "\n"):
                lead, joined = self.encode(anchor), self.encode(anchor + text)
                if joined[: len(lead)] == lead:
                    return joined[len(lead) :]
        return self.encode(text)

    def decode(self, ids: list[int]) -> str:
        return decoded(ids, lambda text: str(self._tokenizer.decode(text, clean_up_tokenization_spaces=False)))

    def _encode(self, text: str, split_special_tokens: bool = False) -> list[int]:
        if self._running:  # This call may change the tokenizer's settings.
            self._running.result()
        self._is_set_plainly = not split_special_tokens
        ids: list[int] = self._tokenizer.encode(
            text, add_special_tokens=False, split_special_tokens=split_special_tokens, verbose=False
        )
        return ids

    def _escaped(self, token: re.Match[str]) -> str:
        return token[0] if token[0] in self._own_tokens else token[0][0] + ESCAPE_MARK + token[0][1:]


def _encodes_as_its_backend(tokenizer: Tokenizer) -> bool:
    """Code Llama's, for one, changes a text first."""
    methods = (getattr(type(tokenizer), name, None) for name in ("encode", "_encode_plus"))
    is_plain = all(method and method.__module__.startswith("transformers.tokenization_utils") for method in methods)
    return is_plain and hasattr(tokenizer, "backend_tokenizer")


def unescape(text: str) -> str:
    return text.replace(ESCAPE_MARK, "")
