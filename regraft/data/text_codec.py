"""Text to token ids, taking care of the places where tokenizers surprise."""

from __future__ import annotations

import re
from collections.abc import Collection
from typing import TYPE_CHECKING, Any

from regraft.config.yaml_text import map_text

if TYPE_CHECKING:
    from regraft.models.tokenizer import Tokenizer

# A Unicode noncharacter, set inside a special token's spelling so that the tokenizer no longer finds it.
_SHIELD = "\ufdd0"


class TextCodec:
    def __init__(self, tokenizer: Tokenizer, own_tokens: Collection[str] = ()) -> None:
        """`own_tokens` are meant as tokens wherever they stand, even if the tokenizer calls them special."""
        self._tokenizer, self._own_tokens = tokenizer, set(own_tokens)
        special = {token.content for token in tokenizer.added_tokens_decoder.values() if token.special}
        self._special = re.compile(f"({'|'.join(map(re.escape, sorted(special, key=len, reverse=True))) or '(?!)'})")
        self._adds_leading_space = self.decode(self.encode("a") + self.encode("b")) != "ab"
        framed, bare = tokenizer.encode("a"), self.encode("a")
        self.start_ids: list[int] = framed[: framed.index(bare[0])] if bare and bare[0] in framed else []
        """What the tokenizer puts before a prompt at inference, such as a BOS token."""

    def shield(self, value: Any) -> Any:
        """Marks special-token text in a row's values, so that `encode` keeps it as text."""
        return map_text(value, lambda text: self._special.sub(self._shielded, text))

    def encode(self, text: str) -> list[int]:
        if _SHIELD not in text:
            return self._encode(text)
        ids: list[int] = []
        for number, piece in enumerate(self._special.split(text)):
            ids += self._encode(unshield(piece), split_special_tokens=number % 2 == 0)
        return ids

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
        return str(self._tokenizer.decode(ids, clean_up_tokenization_spaces=False))

    def _encode(self, text: str, split_special_tokens: bool = False) -> list[int]:
        ids: list[int] = self._tokenizer.encode(
            text, add_special_tokens=False, split_special_tokens=split_special_tokens, verbose=False
        )
        return ids

    def _shielded(self, token: re.Match[str]) -> str:
        return token[0] if token[0] in self._own_tokens else token[0][0] + _SHIELD + token[0][1:]


def unshield(text: str) -> str:
    return text.replace(_SHIELD, "")
