"""Metrics that compare answers with references: exact match, F1, ROUGE-L, BLEU, chrF, numbers, JSON and tool calls."""

import json
import math
import re
import string
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from decimal import Decimal
from functools import cached_property
from typing import Any, NoReturn

import numpy as np
import sacrebleu

from regraft.evaluation.results import Numbers, Outcome

# Chinese, Japanese and Thai are written without spaces, so each of their characters counts as a word.
UNSPACED = r"[\u0e00-\u0e7f\u3040-\u30ff\u3400-\u9fff]"
_UNSPACED = re.compile(UNSPACED)
_ARTICLES = re.compile(r"\b(a|an|the)\b")
_NO_PUNCTUATION = str.maketrans("", "", string.punctuation)
# A minus after a digit or a word is a subtraction or a hyphen, not a sign.
_NUMBER = re.compile(r"((?<![\w)])-\$?)?((?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?|(?<![\w.])\.\d+)")
Call = tuple[str, str]
"""A function's name, and its arguments as canonical JSON."""
_MARKER = re.compile(r"<tool_call>|\[TOOL_CALLS\]|<\|python_tag\|>|<function=")
_OPENING = re.compile(r'\{\s*"name"\s*:[^{]*"(arguments|parameters)"')
_START = re.compile(r"<function=(?P<tagged>[^>\s]+)>\s*|(?P<named>[\w.-]+)(\[CALL_ID\]\w*)?\[ARGS\]\s*|(?=\{)")
_PARAMETER = re.compile(r"<parameter=([^>\s]+)>\s*(.*?)\s*</parameter>", re.S)
# 1 and 1.0 are the same number in JSON. Python would also let true equal 1, so values are compared as text.
_DECODER = json.JSONDecoder(parse_float=lambda text: int(float(text)) if float(text).is_integer() else float(text))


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


class CorpusMetric:
    def __init__(self, name: str) -> None:
        self._name = name

    @cached_property
    def _scorer(self) -> Any:
        return sacrebleu.BLEU() if self._name == "bleu" else sacrebleu.CHRF()

    def row_scores(self, rows: Sequence[Outcome]) -> list[float]:
        scorer = sacrebleu.BLEU(effective_order=True) if self._name == "bleu" else self._scorer
        scores = {prompt: scorer.sentence_score(*_texts(alike)).score for prompt, alike in _by_prompt(rows).items()}
        return [scores[row.prompt] for row in rows]

    def statistics(self, rows: Sequence[Outcome]) -> Numbers:
        """An answer's n-gram counts, shared equally among the rows of its prompt."""
        shares = {}
        for prompt, alike in _by_prompt(rows).items():
            prediction, references = _texts(alike)
            (counts,) = self._scorer._extract_corpus_statistics([prediction], [[text] for text in references])
            shares[prompt] = np.divide(counts, len(alike))
        return np.array([shares[row.prompt] for row in rows])

    def total(self, sums: Numbers) -> Numbers:
        return np.apply_along_axis(self._score, -1, sums)

    def _score(self, counts: Numbers) -> float:
        # sacrebleu rounds BLEU's two lengths down, and a sum of shares can fall just short of a whole number.
        whole = [math.ceil(count) if math.isclose(count, math.ceil(count)) else count for count in counts.tolist()]
        return float(self._scorer._compute_score_from_stats(whole).score)


def _by_prompt(rows: Sequence[Outcome]) -> dict[str, list[Outcome]]:
    alike = defaultdict(list)
    for row in rows:
        alike[row.prompt].append(row)
    return alike


def _texts(alike: list[Outcome]) -> tuple[str, list[str]]:
    return alike[0].prediction.strip(), [row.reference.strip() for row in alike]


def tool_call(prediction: str, reference: str) -> bool:
    """The same calls in any order. A call that cannot be read is wrong, also where none is expected."""
    predicted, expected = read_calls(prediction), read_calls(reference)
    return predicted is not None and expected is not None and Counter(predicted) == Counter(expected)


def read_calls(answer: str) -> list[Call] | None:
    """None when the answer begins a call that cannot be read."""
    text = answer.rpartition("</think>")[2]
    calls = list(_calls(text))
    readable = list(filter(None, calls))
    begun = max(text.count("<tool_call>"), text.count("<function="), bool(_MARKER.search(text)))
    return readable if len(readable) >= max(begun, len(calls)) else None


def _calls(text: str) -> Iterator[Call | None]:
    position = 0
    while start := _START.search(text, position):
        name = start["tagged"] or start["named"]
        value, end = json_at(text, start.end())
        if start["tagged"] and value is None:
            body, closed, _ = text[start.end() :].partition("</function>")
            value = {key: _parsed(item) for key, item in _PARAMETER.findall(body)} if closed else None
            end = start.end() + len(body)
        if name and isinstance(value, dict):
            yield name, json.dumps(value, sort_keys=True)
        elif isinstance(value, dict):
            yield from _calls_in(value)
        elif name or _OPENING.match(text, start.end()):
            yield None
        position = max(end, start.start() + 1)


def _calls_in(value: Any) -> Iterator[Call]:
    if not isinstance(value, dict):
        return
    key = next((key for key in ("arguments", "parameters") if key in value), None)
    if key and isinstance(value.get("name"), str):
        yield value["name"], json.dumps(_parsed(value[key]), sort_keys=True)
    for inner in [value.get("function"), *(listed if isinstance(listed := value.get("tool_calls"), list) else [])]:
        yield from _calls_in(inner)


def json_at(text: str, position: int) -> tuple[Any, int]:
    try:
        return _DECODER.raw_decode(text, position)
    except (ValueError, RecursionError):
        return None, position


def _parsed(value: Any) -> Any:
    """OpenAI's format holds the arguments as JSON inside a string."""
    if not isinstance(value, str):
        return value
    parsed, end = json_at(value, 0)
    return parsed if value and end == len(value) else value
