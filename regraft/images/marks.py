"""An image stands in a row as a mark, and among token ids as numbers below zero. Both are made from its content.

So whatever knows a row by its text or its tokens tells two images apart with no code of its own: the split, the
prefix tree, a repeated prompt, and every cache.
"""

import re
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

IMAGES = "regraft:images"
"""The field with the marks of a row's column of images. Every row of a file with images has it."""
PLACEHOLDER = "<image>"
"""As a person writes where an image goes. Many tokenizers have it as a token, so it becomes a `SLOT`."""
SLOT = "<image:>"
KEY_DIGITS = 12
MARK = re.compile(rf"<image:([0-9a-f]{{{KEY_DIGITS}}})>")
MOST_IMAGE_TOKENS = 2**15
"""Of one image. With its key, a token's number fills 63 bits."""

Ids = TypeVar("Ids", int, NDArray[np.int64])


def mark_of(key: int) -> str:
    return f"<image:{key:0{KEY_DIGITS}x}>"


def keys_in(text: str) -> list[int]:
    return [int(digits, 16) for digits in MARK.findall(text)]


def apart_from_images(text: str) -> tuple[str, str]:
    """Its marks, and the rest."""
    return "".join(map(mark_of, keys_in(text))), MARK.sub("", text)


def images_of(fields: dict[str, Any]) -> list[int]:
    """The distinct images of a row, wherever in it they are."""
    return list(dict.fromkeys(keys_in(repr(fields)))) if IMAGES in fields else []


def as_parts(text: str) -> list[dict[str, str]]:
    """A message's content as a chat template takes it."""
    pieces = enumerate(MARK.split(text))
    return [{"type": "image"} if place % 2 else {"type": "text", "text": piece} for place, piece in pieces if piece]


def image_token_id(key: int, number: int) -> int:
    return -1 - (key * MOST_IMAGE_TOKENS + number)


def key_and_number(ids: Ids) -> tuple[Ids, Ids]:
    """The inverse of `image_token_id`."""
    return (-1 - ids) // MOST_IMAGE_TOKENS, (-1 - ids) % MOST_IMAGE_TOKENS


def count_image_tokens(ids: Sequence[int]) -> int:
    return sum(token < 0 for token in ids) if ids and min(ids) < 0 else 0


def as_text_tokens(ids: Sequence[int]) -> list[int]:
    """An equally long row without images, for a test that cuts and joins rows."""
    text = [token for token in ids if token >= 0] or [0]
    return [token if token >= 0 else text[place % len(text)] for place, token in enumerate(ids)]


def decoded(ids: Sequence[int], decode: Callable[[list[int]], str]) -> str:
    """With each image's mark in place of its tokens."""
    return "".join(_pieces(ids, decode)) if count_image_tokens(ids) else decode(list(ids))


def _pieces(ids: Sequence[int], decode: Callable[[list[int]], str]) -> Iterable[str]:
    text: list[int] = []
    for token in ids:
        if token >= 0:
            text.append(token)
        elif not (place := key_and_number(token))[1]:
            yield decode(text) + mark_of(place[0])
            text = []
    yield decode(text)
