"""Metrics for short answers that have several right forms: VQA accuracy, ANLS and relaxed accuracy."""

import math
import re
from collections.abc import Sequence

_NUMBER_WORDS = ("zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine", "ten")
_DIGITS = {word: str(number) for number, word in enumerate(_NUMBER_WORDS)} | {"none": "0"}
_ARTICLES = ("a", "an", "the")
_DROPPED = re.compile(r"['’]|(?<=\d),(?=\d)|\.(?!\d)")  # noqa: RUF001
_BETWEEN_WORDS = re.compile(r"[^\w\s.:]|_|(?<!\d):|:(?!\d)")
_AGREEING, _MOST_DISTANCE, _TOLERANCE = 3, 0.5, 0.05


def vqa_accuracy(prediction: str, references: Sequence[str]) -> float:
    """An answer is right if three people gave it. That is averaged over leaving each of them out."""
    ours = _vqa_words(prediction)
    matches = [_vqa_words(reference) == ours for reference in references]
    if len(matches) == 1:
        return float(matches[0])
    return sum(min(1, (sum(matches) - own) / _AGREEING) for own in matches) / len(matches)


def _vqa_words(text: str) -> list[str]:
    """An answer that is only an article, such as the option "A", stays."""
    words = [_DIGITS.get(word, word) for word in _BETWEEN_WORDS.sub(" ", _DROPPED.sub("", text.lower())).split()]
    return [word for word in words if word not in _ARTICLES] or words


def anls(prediction: str, references: Sequence[str]) -> float:
    """The normalised Levenshtein similarity to the nearest reference, or 0 unless that is above a half."""
    ours, *theirs = (" ".join(text.lower().split()) for text in (prediction, *references))
    distance = min(_edit_distance(ours, one) / max(len(ours), len(one), 1) for one in theirs)
    return 1 - distance if distance < _MOST_DISTANCE else 0.0


def _edit_distance(one: str, other: str) -> int:
    distances = list(range(len(other) + 1))
    for row, character in enumerate(one, 1):
        diagonal, distances[0] = distances[0], row
        for at, others in enumerate(other, 1):
            substituted, diagonal = diagonal + (character != others), distances[at]
            distances[at] = min(substituted, distances[at] + 1, distances[at - 1] + 1)
    return distances[-1]


def relaxed_accuracy(prediction: str, references: Sequence[str]) -> float:
    """ChartQA's: a number may be off by 5% of the reference, and any other answer must be the same words."""
    return float(any(_is_near(_bare(prediction), _bare(reference)) for reference in references))


def _bare(text: str) -> str:
    return " ".join(text.lower().split()).removesuffix(".")


def _is_near(prediction: str, reference: str) -> bool:
    ours, theirs = _as_a_number(prediction), _as_a_number(reference)
    if ours is None or theirs is None:
        return prediction == reference
    gap, allowed = abs(ours - theirs), _TOLERANCE * abs(theirs)
    return gap <= allowed or math.isclose(gap, allowed)


def _as_a_number(text: str) -> float | None:
    try:
        number = float(re.sub(r"(?<=\d),(?=\d{3})", "", text).removesuffix("%"))
    except ValueError:
        return None
    return number / (100 if text.endswith("%") else 1) if math.isfinite(number) else None
