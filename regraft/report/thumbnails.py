"""Small copies of a row's images, inside the report itself."""

import re

from regraft.evaluation.results import Outcome
from regraft.images.files import as_viewed, content_of, encoded, is_kept
from regraft.images.marks import MARK, images_of, keys_in, mark_of
from regraft.images.parts import as_a_data_url

_PIXELS, _MOST_IN_A_ROW = 192, 4
_FRAME = r"\s*<(fake_token_around_image|global-img|row_\d_col_\d|\|vision_(start|end)\||(start|end)_of_image)>"
_IMAGE_IN_A_PROMPT = re.compile(rf"({_FRAME})*{MARK.pattern}({_FRAME})*")


def naming_images(prompt: str) -> str:
    """With one word in place of the tokens around an image and its tiles, which would crowd out the question."""
    return _IMAGE_IN_A_PROMPT.sub(" [image] ", prompt) if keys_in(prompt) else prompt


def thumbnails(outcome: Outcome) -> dict[str, str]:
    """As data URLs, by their marks. By those, `regraft erase` finds them again."""
    return {mark_of(key): _thumbnail(key) for key in images_of(outcome.row or {})[:_MOST_IN_A_ROW] if is_kept(key)}


def _thumbnail(key: int) -> str:
    (image := as_viewed(content_of(key))).thumbnail((_PIXELS, _PIXELS))
    return as_a_data_url(encoded(image, "JPEG"), "image/jpeg")
