"""Whether a model prefers the good answers, and the signs that its own answers have degenerated."""

import re
from bisect import bisect_left, bisect_right

import numpy as np

from regraft.evaluation.metrics.text import UNSPACED
from regraft.evaluation.results import Metric, Numbers, Outcome, Rows, mean_metric, ratio

# A loop within one endless word is found too.
_WORD = re.compile(rf"{UNSPACED}|(?:(?!{UNSPACED})\w){{1,20}}|\S")
_WORDS_IN_A_PHRASE = 3


def preference_scores(rows: Rows) -> list[float]:
    """1 where the good answer has gained more on the base than the bad one, and a half for a tie.

    An answer with a thumb is compared with all that have the opposite thumb, so these rows' mean is the area under the
    ROC curve. If there are none, it is compared with no gain.
    """
    ratios = [row.log_ratios or (0.0, 0.0) for row in rows]
    goods = sorted(good for good, bad in ratios if bad is None and good is not None) or [0.0]
    bads = sorted(bad for good, bad in ratios if good is None and bad is not None) or [0.0]
    return [
        1 - _share_below(bad or 0.0, goods) if good is None else _share_below(good, bads if bad is None else [bad])
        for good, bad in ratios
    ]


def _share_below(value: float, ordered: list[float]) -> float:
    return (bisect_left(ordered, value) + bisect_right(ordered, value)) / (2 * len(ordered))


def repetition(text: str) -> float:
    """The share of its three-word phrases that it has had before."""
    words = _WORD.findall(text.casefold())
    phrases = list(zip(*(words[start:] for start in range(_WORDS_IN_A_PHRASE)), strict=False))
    return 1 - len(set(phrases)) / len(phrases) if phrases else 0.0


def _base_losses(rows: Rows) -> Numbers:
    return np.array([row.base_loss or (0.0, 0) for row in rows])


def _is_empty(row: Outcome) -> float:
    return not row.prediction.strip()


OF_OWN_ANSWERS = {
    "empty_answers": mean_metric("empty_answers", _is_empty, higher_is_better=False),
    "repetition": mean_metric("repetition", lambda row: repetition(row.prediction), higher_is_better=False),
    "answer_length": mean_metric("answer_length", lambda row: len(row.prediction), higher_is_better=False, span=0),
}
AGAINST_THE_BASE = {
    "preference_accuracy": Metric(
        preference_scores,
        lambda rows: np.array([(row.scores["preference_accuracy"], 1.0) for row in rows]),
        *(ratio, "preferences", True, 1.0),
    ),
    "base_loss": Metric(lambda rows: ratio(_base_losses(rows)).tolist(), _base_losses, ratio, "answers", False),
}
