"""Small copies of a row's images, inside the report itself."""

from regraft.evaluation.results import Outcome
from regraft.images.files import as_viewed, content_of, encoded, is_kept
from regraft.images.marks import images_of, mark_of
from regraft.images.parts import as_a_data_url

_PIXELS, _MOST_IN_A_ROW = 192, 4


def thumbnails(outcome: Outcome) -> dict[str, str]:
    """As data URLs, by their marks. By those, `regraft erase` finds them again."""
    return {mark_of(key): _thumbnail(key) for key in images_of(outcome.row or {})[:_MOST_IN_A_ROW] if is_kept(key)}


def _thumbnail(key: int) -> str:
    (image := as_viewed(content_of(key))).thumbnail((_PIXELS, _PIXELS))
    return as_a_data_url(encoded(image, "JPEG"), "image/jpeg")
