"""What the training rows are like: their lengths, their duplicates, and whether their answers are labels."""

from collections import Counter
from collections.abc import Callable
from itertools import pairwise

import numpy as np

from regraft.data.examples import UNTRAINED
from regraft.data.store import TokenStore
from regraft.records import Record

ROWS_FOR_EACH_LABEL = 3
_ROWS_SEEN, _MOST_LABEL_TOKENS = 3000, 32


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


def has_labels(store: TokenStore) -> bool:
    """Whether the answers are short and from a closed set. The order of the files plays no part."""
    seen = store.canonical_order()[:_ROWS_SEEN]
    if store.index["labels"][seen].max() > _MOST_LABEL_TOKENS:
        return False
    # A prompt that is repeated says nothing of how many answers there are.
    distinct = {int(store.index["content"][position]): _answer(store, position) for position in seen}
    return len(set(distinct.values())) * ROWS_FOR_EACH_LABEL <= len(distinct)


def _answer(store: TokenStore, position: int) -> tuple[int, ...]:
    return tuple(label for label in store[position].labels if label != UNTRAINED)


def label_balance(store: TokenStore, decode: Callable[[list[int]], str]) -> dict[str, int] | None:
    """Rows by label, the most frequent first. None if the answers are no labels."""
    if not has_labels(store):
        return None
    counts = Counter(_answer(store, position) for position in range(len(store)))
    by_text: Counter[str] = Counter()
    for tokens, count in counts.items():
        by_text[decode(list(tokens))] += count
    return dict(by_text.most_common())
