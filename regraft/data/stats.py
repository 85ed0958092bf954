"""What prepared data is like: its counts, its warnings, its lengths, and whether its answers are labels."""

from collections import Counter
from collections.abc import Callable
from itertools import pairwise
from pathlib import Path
from typing import Annotated

import numpy as np

from regraft.data.rows import Fields, Row, normalised
from regraft.data.store import EVAL_ROWS, RowSet, TokenStore
from regraft.data.tokenize import UNTRAINED, Encoded
from regraft.models.metadata import PromptFormat, Vocabulary, distinct
from regraft.records import ABSENT_IF_NONE, Record, StoredRecord

SUMMARY = "summary.json"
OVERLAP = "of the evaluation data with a prompt that is also trained on"
NOTHING_HELD_OUT = "No rows are held out: the model will not be evaluated or promoted. Set data.eval or data.group_by."
ROWS_FOR_EACH_LABEL = 3
_MOST_KINDS, _LONGEST_LABEL = 30, 100
_ROWS_SEEN, MOST_LABEL_TOKENS = 3000, 32


class DataCounts(Record):
    train_rows: int
    eval_rows: int
    dropped_rows: int
    truncated_rows: int
    overlapping_rows: int
    """Evaluation rows whose prompt is also in the training data."""
    train_sequences: int
    train_tokens: int
    label_tokens: int
    digest: str
    """Of the raw training rows, in any order."""


class DataSummary(StoredRecord):
    counts: DataCounts
    prompt_format: PromptFormat
    vocabulary: Vocabulary
    max_length: int
    tokens_digest: str
    eval_digest: str
    warnings: list[str]
    scored_as: Annotated[PromptFormat | None, ABSENT_IF_NONE] = None
    """Where the rows hold more than the model's own format reads."""
    image_token_id: Annotated[int | None, ABSENT_IF_NONE] = None
    """The model's own, for whoever is shown the tokens."""

    @property
    def rows_format(self) -> PromptFormat:
        return self.scored_as or self.prompt_format


class PreparedData(Record):
    folder: Path
    summary: DataSummary
    sets: dict[str, RowSet]
    shots: list[Fields] | None = None

    @property
    def held_out(self) -> RowSet:
        summary = self.summary
        return RowSet(
            path=self.folder / EVAL_ROWS,
            digest=summary.eval_digest,
            prompt_format=summary.rows_format,
            shots=self.shots,
        )


class RowWarnings:
    def __init__(self) -> None:
        self.dropped = 0
        self.truncated = 0
        self._counts: Counter[str] = Counter()
        self._first: dict[str, str] = {}

    def count(self, row: Row, encoded: Encoded) -> None:
        if encoded.dropped_because:
            self.dropped += 1
            self.note(row.origin, f"dropped because {encoded.dropped_because}")
        if encoded.truncated:
            self.truncated += 1
            self.note(row.origin, "truncated to data.max_length")
        if encoded.has_no_break_space:
            self.note(row.origin, "with a no-break space, which is trained as it is and not as a space")
        for what in encoded.lost:
            self.note(row.origin, f"with {what}")
        if encoded.has_special_text:
            self.note(row.origin, "with special-token text, kept as text; see data.allow_special_tokens")

    def note(self, origin: str, what: str) -> None:
        if what not in self._counts and len(self._counts) >= _MOST_KINDS:  # Rows may name any number of fields.
            what = "with further faults"
        self._counts[what] += 1
        self._first.setdefault(what, origin)

    def sentences(self) -> list[str]:
        return [
            f"{count:,} {'row' if count == 1 else 'rows'} {what} (first: {self._first[what]})."
            for what, count in self._counts.items()
        ]


class LabelSpellings:
    """Finds short answers that differ only in letter case, spacing or punctuation. Each would be a label of its own."""

    def __init__(self) -> None:
        self._spellings: dict[str, dict[str, str]] = {}
        """By their normalised text, with the first row of each."""
        self._seen: set[str] = set()

    def add(self, answer: str, origin: str) -> None:
        if answer not in self._seen and len(answer) <= _LONGEST_LABEL and len(self._spellings) < _ROWS_SEEN:
            self._seen.add(answer)
            self._spellings.setdefault(normalised(answer), {}).setdefault(answer, origin)

    def sentences(self) -> list[str]:
        """Without the labels themselves, which may be private."""
        clashes = [list(origins.values()) for origins in self._spellings.values() if len(origins) > 1]
        return [
            f"Labels that differ only in letter case, spacing or punctuation are trained as different ones "
            f"({len(clashes):,}, first: {first} and {second}). Correct them if they mean the same."
            for first, second, *_ in clashes[:1]
        ]


class Bin(Record):
    shortest: int
    longest: int
    sequences: int


def length_histogram(store: TokenStore) -> list[Bin]:
    """By powers of two, from the shortest sequence's to the longest's."""
    lengths = store.index["length"][store.index["length"] > 0]
    powers = range((int(lengths.min()) - 1).bit_length() - 1, (int(lengths.max()) - 1).bit_length() + 1)
    edges = [int(2**power) for power in powers]
    return [
        Bin(shortest=low + 1, longest=high, sequences=int(((lengths > low) & (lengths <= high)).sum()))
        for low, high in pairwise(edges)
    ]


def count_duplicates(row_ids: np.ndarray) -> int:
    """Rows that repeat an earlier one in every field."""
    return len(row_ids) - len(distinct(row_ids))


def has_labels(store: TokenStore) -> bool:
    """Whether the answers are short and from a closed set. The order of the files plays no part."""
    seen = store.canonical_order()[:_ROWS_SEEN]
    if store.index["labels"][seen].max() > MOST_LABEL_TOKENS:
        return False
    # A prompt that is repeated says nothing of how many answers there are.
    answers = {int(store.index["content"][position]): _answer(store, position) for position in seen}
    return len(set(answers.values())) * ROWS_FOR_EACH_LABEL <= len(answers)


def _answer(store: TokenStore, position: int) -> tuple[int, ...]:
    return tuple(label for label in store[position].labels if label != UNTRAINED)


def label_balance(store: TokenStore, decode: Callable[[list[int]], str]) -> dict[str, int] | None:
    """Rows by label, the most frequent first. None if the answers are no labels."""
    if not has_labels(store):
        return None
    by_text: Counter[str] = Counter()
    for tokens, count in Counter(store.answers()).items():
        by_text[decode(np.frombuffer(tokens, "<u4").tolist())] += count
    return dict(by_text.most_common())
