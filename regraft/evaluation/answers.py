"""Compares one answer with its reference."""

import json
import re
import string
import unicodedata
from collections import Counter
from decimal import Decimal
from typing import NoReturn

# Chinese, Japanese and Thai are written without spaces, so each of their characters counts as a word.
_UNSPACED = re.compile(r"[\u0e00-\u0e7f\u3040-\u30ff\u3400-\u9fff]")
_ARTICLES = re.compile(r"\b(a|an|the)\b")
_NO_PUNCTUATION = str.maketrans("", "", string.punctuation)
# A minus after a digit or a word is a subtraction or a hyphen, not a sign.
_NUMBER = re.compile(r"((?<![\w)])-\$?)?((?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?|(?<![\w.])\.\d+)")


def split_thinking(text: str) -> tuple[str, str]:
    """A reasoning model's thoughts, and its answer. The opening tag may be part of the prompt."""
    thoughts, closing, answer = text.partition("</think>")
    return (thoughts + closing, answer.lstrip()) if closing else ("", text)


def exact_match(prediction: str, reference: str) -> bool:
    return prediction.strip() == reference.strip()


def token_f1(prediction: str, reference: str) -> float:
    """SQuAD's: over bags of words, without case, punctuation and articles."""
    predicted, expected = (
        Counter(_words(_ARTICLES.sub(" ", text.lower().translate(_NO_PUNCTUATION)))) for text in (prediction, reference)
    )
    if not (predicted and expected):
        return float(predicted == expected)
    return 2 * (predicted & expected).total() / (predicted.total() + expected.total())


def rouge_l(prediction: str, reference: str) -> float:
    """The F-measure of the longest common subsequence of words, without stemming."""
    predicted, expected = (_words("".join(map(_letter_or_space, text.lower()))) for text in (prediction, reference))
    if not (predicted and expected):
        return 0.0
    return 2 * _common_subsequence_length(predicted, expected) / (len(predicted) + len(expected))


def final_number(prediction: str, reference: str) -> bool:
    number = find_final_number(prediction)
    return number is not None and number == find_final_number(reference)


def find_final_number(text: str) -> Decimal | None:
    """The number after GSM8K's `####`, or else the last one."""
    numbers = _NUMBER.findall(text.partition("####")[2])[:1] or _NUMBER.findall(text)[-1:]
    return next((Decimal("-" * bool(minus) + digits.replace(",", "")) for minus, digits in numbers), None)


def json_valid(prediction: str, reference: str) -> bool:
    try:
        json.loads(prediction, parse_constant=_refuse)
    except (ValueError, RecursionError):
        return False
    return True


def _refuse(constant: str) -> NoReturn:
    raise ValueError(f"{constant} is Python's addition to JSON")


def _words(text: str) -> list[str]:
    return _UNSPACED.sub(r" \g<0> ", text).split()


def _letter_or_space(character: str) -> str:
    """Keeps the letters, marks and digits of every script, where rouge-score keeps only ASCII's."""
    return character if unicodedata.category(character)[0] in "LMN" else " "


def _common_subsequence_length(one: list[str], other: list[str]) -> int:
    lengths = [0] * (len(other) + 1)
    for word in one:
        diagonal = 0
        for at, other_word in enumerate(other, 1):
            diagonal, lengths[at] = lengths[at], diagonal + 1 if word == other_word else max(lengths[at - 1 : at + 1])
    return lengths[-1]
