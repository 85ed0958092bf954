"""What `regraft check` tells of the training rows: their lengths, their duplicates and the balance of their labels."""

from collections import Counter
from collections.abc import Callable
from itertools import pairwise

import numpy as np

from regraft.data.examples import UNTRAINED
from regraft.data.store import TokenStore
from regraft.records import Record

_MOST_LABELS, _ROWS_FOR_EACH_LABEL = 1000, 3


class Bin(Record):
    shortest: int
    longest: int
    sequences: int


def length_histogram(store: TokenStore) -> list[Bin]:
    """By powers of two, from the shortest sequence's to the longest's."""
    lengths = store.index["length"]
    powers = range((int(lengths.min()) - 1).bit_length() - 1, (int(lengths.max()) - 1).bit_length() + 1)
    edges = [int(2**power) for power in powers]
    return [
        Bin(shortest=low + 1, longest=high, sequences=int(((lengths > low) & (lengths <= high)).sum()))
        for low, high in pairwise(edges)
    ]


def count_duplicates(row_ids: np.ndarray) -> int:
    """Rows that repeat an earlier one in every field."""
    return len(row_ids) - len(np.unique(row_ids))


def label_balance(store: TokenStore, decode: Callable[[list[int]], str]) -> dict[str, int] | None:
    """Rows by answer, the most frequent first. None unless the answers are from a closed set."""
    most, counts = min(_MOST_LABELS, len(store) // _ROWS_FOR_EACH_LABEL), Counter[tuple[int, ...]]()
    for position in range(len(store)):
        counts[tuple(label for label in store[position].labels if label != UNTRAINED)] += 1
        if len(counts) > most:
            return None
    by_text: Counter[str] = Counter()
    for tokens, count in counts.items():
        by_text[decode(list(tokens))] += count
    return dict(by_text.most_common())
