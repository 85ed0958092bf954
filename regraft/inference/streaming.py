"""How an answer is sampled, and how its tokens become pieces of text that can be sent at once."""

from collections.abc import Callable, Generator, Sequence
from typing import NamedTuple, Protocol

from regraft.records import Record

_UNFINISHED_CHARACTER = "\ufffd"


class Sampling(Record):
    max_new_tokens: int
    temperature: float = 0.0
    """0 is greedy decoding."""
    top_p: float = 1.0
    seed: int | None = None
    wants_probability: bool = False


class Piece(NamedTuple):
    text: str
    tokens: int
    """Of the answer so far."""
    has_ended: bool = False
    """By an EOS token."""
    probability: float | None = None
    """Of the whole answer with its end, if that was wanted and the engine knows it."""


Pieces = Generator[Piece, None, None]


class Engine(Protocol):
    def stream(self, prompt: list[int], sampling: Sampling) -> Pieces:
        """For any number of threads at once. Closing the result ends the answer."""


class Detokenizer:
    """A character may span tokens, and a token's text may depend on the one before it."""

    def __init__(self, decode: Callable[[list[int]], str]) -> None:
        self._decode, self._context, self._waiting = decode, list[int](), list[int]()

    def add(self, token: int) -> str:
        self._waiting.append(token)
        if not (text := self.rest()) or text.endswith(_UNFINISHED_CHARACTER):
            return ""
        self._context, self._waiting = self._waiting, []
        return text

    def rest(self) -> str:
        return self._decode(self._context + self._waiting)[len(self._decode(self._context)) :]


class StopFinder:
    """Passes text on up to the first stop string, and holds back what may be the beginning of one."""

    def __init__(self, stops: Sequence[str]) -> None:
        self._stops = stops
        self.held, self.has_stopped = "", False

    def add(self, text: str) -> str:
        text = self.held + text
        places = [text.index(stop) for stop in self._stops if stop in text]
        self.has_stopped = bool(places)
        end = min(places) if places else self._start_of_a_possible_stop(text)
        self.held = text[end:]
        return text[:end]

    def _start_of_a_possible_stop(self, text: str) -> int:
        starts = range(max(0, len(text) - max(map(len, self._stops), default=0)), len(text))
        return next((at for at in starts if any(stop.startswith(text[at:]) for stop in self._stops)), len(text))


def until_a_stop(pieces: Pieces, stops: Sequence[str]) -> Pieces:
    finder, piece = StopFinder(stops), Piece("", 0)
    try:
        for piece in pieces:
            yield piece._replace(text=finder.add(piece.text), has_ended=piece.has_ended or finder.has_stopped)
            if finder.has_stopped:
                return
        yield piece._replace(text=finder.held)
    finally:
        pieces.close()
