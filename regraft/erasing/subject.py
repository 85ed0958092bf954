"""The rows that are to be erased, and how each kind of copy is recognised as theirs."""

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from regraft.data.erased import CHAT, Columns, ErasedRows, input_of, leaves
from regraft.data.formats import Chat
from regraft.data.rows import Row, RowError, as_text, normalised_hash, short_hash, text_hash
from regraft.data.split import Reading
from regraft.images.files import ImageError, key_of
from regraft.images.marks import IMAGES, MARK, SLOT, keys_in, mark_of
from regraft.images.parts import inline_bytes, map_images, text_part

_EDGE = 40
"""A message quotes a text's first 60 characters, and the report its two ends."""
_TELLING_LENGTH = 20
"""A shorter text, such as "thanks", is in many people's rows."""


def flat(text: str) -> str:
    """Its words in lower case, with one space around each, whatever has quoted or escaped them."""
    words = re.findall(r"[^\W_]+", re.sub(r"\\[nrt]", " ", text).casefold())
    return f" {' '.join(words)} "


class _Texts(NamedTuple):
    """Of one row."""

    columns: Columns
    inputs: list[str]
    answer: str
    later_answers: list[str]
    """A conversation's. They may be stock phrases, since no run has counted them."""
    hashes: list[int]
    """By which a model's list of trained rows has it."""


class Subject:
    def __init__(self, rows: Sequence[Row], layout: Reading, columns: Columns, answer_counts: Counter[int]) -> None:
        """`columns` are the prompt templates'. An answer that other rows have too is a label, and nobody's own."""
        by_row = [_read(row, layout, columns) for row in rows]
        counts = Counter(_answer_hash(one.answer) for one in by_row)
        answers = (one.answer for one in by_row if answer_counts[key := _answer_hash(one.answer)] <= counts[key])
        # A question about an image is asked of many. Such a row is known by its images alone.
        images = {mark_of(key) for one in by_row for text in one.inputs for key in keys_in(text)}
        of_text = [one for one in by_row if not any(map(keys_in, one.inputs))]
        inputs = (
            *images,
            *(text for one in of_text for text in one.inputs if len(one.inputs) == 1 or _is_telling(text)),
        )
        self._inputs, self._answers = (set(map(flat, texts)) - {flat("")} for texts in (inputs, answers))
        # One text of several, such as an instruction or a passage, may be shared with other people's rows.
        self._own = {flat(one.inputs[0]) for one in by_row if len(one.inputs) == 1} | self._answers
        self._quotable = self._inputs | self._answers
        self._quotable |= {flat(text) for one in by_row for text in one.later_answers if _is_telling(text)}
        self._edges = _edges_of(self._quotable)
        self.row_ids: set[str] = set()
        self._requests = {request for one in by_row for request in _requests_for(one)}
        self.trained_hashes = [one for row in by_row for one in row.hashes]
        self.rows = ErasedRows((one.columns, normalised_hash(*one.inputs)) for one in by_row)

    def include(self, row_ids: set[str], names: set[str]) -> None:
        """The ids that runs gave these rows, and names that no other row had, such as a customer's."""
        self.row_ids |= row_ids
        self._quotable |= set(map(flat, names)) - {flat("")}
        self._edges = _edges_of(self._quotable)

    def is_quoted_in(self, text: str) -> bool:
        """Also in part. For prose, where removing too much costs nothing."""
        return (words := flat(text)) in self._quotable or any(edge in words for edge in self._edges)

    def is_among(self, hashes: Iterable[str]) -> bool:
        return not {int(one, 16) for one in hashes}.isdisjoint(self.trained_hashes)

    def is_an_input(self, text: str) -> bool:
        return flat(text) in self._inputs

    def is_whole_in(self, text: str) -> bool:
        words = flat(text)
        return any(one in words for one in self._own if len(one) >= _TELLING_LENGTH)

    def is_in_a_trace(self, inputs: Sequence[Any], the_rest: Any) -> bool:
        """Only by whole texts, since another person's trace and feedback cannot be brought back."""
        inputs = map_images(list(inputs), _as_a_mark)
        requests = map(_asked_in, inputs)
        said = (flat(text) for text in leaves([inputs, the_rest]) if _is_telling(text))
        return not (self._requests.isdisjoint(requests) and self._answers.isdisjoint(said))


def _edges_of(texts: set[str]) -> set[str]:
    return {edge for text in texts if len(text) > 5 for edge in (text[:_EDGE], text[-_EDGE:])}


def _read(row: Row, layout: Reading, columns: Columns) -> _Texts:
    try:
        sample, answer = layout.read(row.fields), layout.cells(row.fields).answer or ""
    except RowError as error:
        raise row.error(error) from None
    given = list(map(as_text, sample.inputs))
    if not columns and input_of(row.fields, CHAT) is None:
        texts = [text for text in given if text != row.fields.get(IMAGES)]
        columns = _columns_with(texts, row, answer) if texts or not given else (IMAGES,)
    if not any(map(str.strip, inputs := input_of(row.fields, columns) or [])):
        raise row.error("its input is empty, so there is nothing to look for. Give the row as it is in the data")
    turns = zip(sample.messages, sample.own_texts, strict=True) if isinstance(sample, Chat) else ()
    later = [text for message, text in turns if message["role"] == "assistant"][1:]
    prompt = " ".join(sample.own_texts[:-1] if later else given)
    return _Texts(columns, inputs, answer, later, [row.id, short_hash(prompt.split()), normalised_hash(prompt)])


def _columns_with(inputs: list[str], row: Row, answer: str) -> Columns:
    """In a well-known layout, in the order of the inputs. Failing that, all but the answer's."""
    # A question beside an image has a copy as `prompt`, which is the one that MLflow is given.
    cells = dict(reversed(row.fields.items())) if IMAGES in row.fields else row.fields
    found = [
        next((name for name, cell in cells.items() if as_text(cell).replace(SLOT, "") == text), None) for text in inputs
    ]
    others = (name for name, cell in row.fields.items() if as_text(cell) != answer)
    return tuple(filter(None, found) if all(found) else others)


def _requests_for(row: _Texts) -> list[frozenset[str]]:
    """A conversation was served turn by turn, so each of its beginnings may be a trace."""
    ends = range(1, len(row.inputs)) if row.columns == CHAT else ()
    beginnings = (row.inputs[:end] for end in ends if _is_telling(" ".join(row.inputs[:end])))
    joined = [["\n\n".join(row.inputs)]]  # as Alpaca's instruction and input are asked
    return [_as_a_request(texts) for texts in (row.inputs, *beginnings, *joined)]


def _as_a_request(texts: Any) -> frozenset[str]:
    """Its texts and its images, wherever those stand among them."""
    pieces = (piece for text in leaves(texts) for piece in _apart(text))
    return frozenset(flat(piece) for piece in pieces)


def _apart(text: str) -> list[str]:
    if not (keys := keys_in(text)) and SLOT not in text:
        return [text]
    return [*map(mark_of, keys), *filter(str.strip, [MARK.sub("", text).replace(SLOT, "")])]


def _as_a_mark(source: str) -> dict[str, str]:
    with suppress(ImageError):
        return text_part(mark_of(key_of(inline_bytes(source) or b"")))
    return text_part("")


def _asked_in(request: Any) -> frozenset[str]:
    turns = input_of(request, CHAT) if isinstance(request, dict) else None
    return _as_a_request(turns or request)


def _is_telling(text: str) -> bool:
    return len(flat(text)) >= _TELLING_LENGTH


def _answer_hash(text: str) -> int:
    return text_hash(" ".join(text.split()))
