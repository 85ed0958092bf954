"""Finds what a passage can be asked about: the names, numbers and terms in each of its sentences.

A small model that is left to choose asks the same few questions, or invents some. Told the answer, it covers the text.
"""

import re
from collections.abc import Iterator
from itertools import groupby
from typing import NamedTuple

SENTENCE_END = re.compile(r"(?<=[^\W\d]{3}[.!?])\s+|(?<=[\d)\"”][.!?])\s+(?![a-z\d])|(?<=[。！？])|\n+")  # noqa: RUF001
_TOKEN = re.compile(r"[$€£¥#]?\w+(?:(?:[-–/@.'’]|(?<=\d)[,:](?=\d))\w+)*%?|\S")  # noqa: RUF001
_FUNCTION_WORDS = frozenset(
    """about above according across after again against almost along already also although always among another any
    around because became become becomes been before began behind being below between both called came can come
    considered could despite does during each either especially even ever every found from further gave generally
    given had has have having here however include included includes including instead into itself just known largely
    later least less like made mainly make makes many may means might more most mostly much must near nearly neither
    never often once only other others over perhaps rather same several shall should since some sometimes still such
    take takes than that their them themselves then there thereby therefore these they this those though through
    throughout thus together took toward towards typically under unless until upon used uses using usually various
    very well were what when where whereas whether which while whom whose will with within without would your
    the and but for not are was its his her our you who how why all did nor yet via per due she him out""".split()  # noqa: SIM905
)
_LONGEST_FUNCTION_WORD, _MOST_WORDS = 2, 6


class Fact(NamedTuple):
    sentence: str
    phrase: str


def facts_in(passage: str) -> list[Fact]:
    sentences = filter(None, map(str.strip, SENTENCE_END.split(passage)))
    return list(dict.fromkeys(Fact(one, phrase) for one in sentences for phrase in _phrases(one) if phrase != one))


def content_words(text: str) -> set[str]:
    return {word.casefold() for word in _TOKEN.findall(text) if _has_content(word)}


def _phrases(sentence: str) -> Iterator[str]:
    """The runs of words between function words and punctuation."""
    for has_content, group in groupby(_TOKEN.finditer(sentence), key=lambda word: _has_content(word[0])):
        words = list(group) if has_content else []
        for start in range(0, len(words), _MOST_WORDS):
            own = words[start : start + _MOST_WORDS]
            if len(own) > 1 or not re.fullmatch(r"[a-z]+(ed|ly|ing)", own[0][0]):  # A verb alone answers little.
                yield sentence[own[0].start() : own[-1].end()]


def _has_content(word: str) -> bool:
    """In most languages, words of two letters are function words too."""
    if word.casefold() in _FUNCTION_WORDS or not any(map(str.isalnum, word)):
        return False
    is_short = len(word) <= _LONGEST_FUNCTION_WORD and word.isascii() and word.isalpha()
    return not is_short or (len(word) > 1 and word.isupper())
