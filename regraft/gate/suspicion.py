"""Tells a broken export from an ordinary night. The gate cannot, since its held-out rows come from the same export."""

import math
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator

import numpy as np

from regraft.data.changes import Difference, Shift
from regraft.data.snapshot import count_answers
from regraft.images.marks import keys_in
from regraft.redaction import quoted

Examples = Callable[[Iterable[int]], dict[int, tuple[str, str]]]
"""Takes positions among tonight's rows, and gives each one's file and line, and its input."""

_MOST_RELABELLED = _MOST_LOST = 0.15
"""As shares of the rows."""
_SURGE, _DOMINANT = 0.25, 0.5
_FEWEST_RELABELLED, _FEWEST_IN_A_FLOOD, _FEWEST_OF_A_LOST_LABEL, _FEWEST_FOR_LENGTHS = 10, 15, 8, 20
_LENGTH_FACTOR, _LEAST_CHARACTERS = 2, 10
_STANDARD_ERRORS = 4
_TEXTS_COMPARED, _TELLS_APART = 500, 0.8
_EXAMPLES = 3


def find_suspicions(difference: Difference, examples: Examples, may_be_relabelled: bool = False) -> list[str]:
    """Each is a clause for a sentence."""
    relabelling = None if may_be_relabelled else _mass_relabelling(difference, examples)
    surge = _dominant_answer(difference, examples) or _flood_of_new_rows(difference, examples)
    found = [relabelling, surge, _lost_labels(difference), _empty_answers(difference), *_lengths(difference)]
    return list(filter(None, found))


def is_mass_relabelling(difference: Difference) -> bool:
    count, rows = len(difference.relabelled), min(len(difference.before), len(difference.now))
    return count >= _MOST_RELABELLED * rows and (count >= _FEWEST_RELABELLED or count > max(5, rows / 2))


def _mass_relabelling(difference: Difference, examples: Examples) -> str | None:
    if not is_mass_relabelling(difference):
        return None
    changes = [f"{quoted(one.before)} to {quoted(one.now)} in {one.rows:,}" for one in difference.relabellings]
    such_as = "; ".join([*changes[:_EXAMPLES], _first(difference.relabelled, examples)])
    return f"{len(difference.relabelled):,} of {len(difference.before):,} rows have another answer now ({such_as})"


def _dominant_answer(difference: Difference, examples: Examples) -> str | None:
    for answer, _ in difference.answers_now.most_common(1):
        share = difference.share(answer)
        if share.now >= _DOMINANT and _has_risen(share, len(difference.before), len(difference.now), _SURGE):
            changed = np.concatenate([difference.relabelled, difference.added])
            first = _first(changed[difference.now.answers[changed] == answer], examples)
            return (
                f"{quoted(difference.name(answer))} dominates: its share of the rows went {_from_to(share)} ({first})"
            )
    return None


def _flood_of_new_rows(difference: Difference, examples: Examples) -> str | None:
    """A new product or an outage also floods one label, but its rows are about something."""
    added, answers = difference.added, difference.now.answers
    for answer, count in count_answers(answers[added]).most_common(2):
        share, has_it = Shift(before=difference.share(answer).before, now=count / len(added)), answers == answer
        if count < _FEWEST_IN_A_FLOOD or not _has_risen(share, len(difference.before), len(added), _SURGE):
            continue
        flood, rivals = added[has_it[added]], (np.flatnonzero(~has_it), added[~has_it[added]])
        if not all(_differ(flood, others, examples) for others in rivals if len(others) >= _FEWEST_IN_A_FLOOD):
            has_images = any(keys_in(text) for _, text in examples(flood[:1].tolist()).values())
            alike = "their text does not explain that" if has_images else "they read like any other rows"
            return (
                f"{quoted(difference.name(answer))} dominates the new rows: {share.now:.0%} of {len(added):,} have it, "
                f"against {share.before:.0%} before, and {alike} ({_first(flood, examples)})"
            )
    return None


def _lost_labels(difference: Difference) -> str | None:
    before, now, counts = len(difference.before), len(difference.now), difference.answers_before
    lost = [label for label in difference.removed_labels if counts[label] * now / before >= _FEWEST_OF_A_LOST_LABEL]
    unknown = sum(difference.answers_now[label] for label in difference.new_labels) / now
    if unknown >= _DOMINANT:  # Then even labels with few rows each are not missing by chance.
        lost = difference.removed_labels
    if (share := sum(counts[label] for label in lost) / before) < _MOST_LOST:
        return None
    instead = f", and {unknown:.0%} of the rows have new ones ({_some(difference.new_labels, difference)})"
    unrelated = "no row is as before, as if this were another project's data: " * (len(difference.added) == now)
    return (
        f"{unrelated}labels that had {share:.0%} of the rows are gone ({_some(lost, difference)})"
        f"{instead if unknown >= _MOST_LOST else ''}"
    )


def _empty_answers(difference: Difference) -> str | None:
    share = difference.empty_answers
    if share and _has_risen(share, len(difference.before), len(difference.now), _MOST_LOST):
        return f"the share of empty answers went {_from_to(share)}"
    return None


def _lengths(difference: Difference) -> Iterator[str]:
    lengths = {"input": difference.input_length, "answer": None if difference.has_labels else difference.answer_length}
    for what, length in lengths.items():
        if length and min(len(difference.before), len(difference.now)) >= _FEWEST_FOR_LENGTHS:
            shorter, longer = sorted([length.before, length.now])
            if longer >= max(_LENGTH_FACTOR * shorter, shorter + _LEAST_CHARACTERS):
                yield f"the typical {what} went from {length.before:,.0f} to {length.now:,.0f} characters"


def _has_risen(share: Shift, rows_before: int, rows_now: int, least: float) -> bool:
    pooled = (share.before * rows_before + share.now * rows_now) / (rows_before + rows_now)
    error = math.sqrt(pooled * (1 - pooled) * (1 / rows_before + 1 / rows_now))
    return share.now - share.before >= max(least, _STANDARD_ERRORS * error)


def _differ(ours: np.ndarray, theirs: np.ndarray, examples: Examples) -> bool:
    """Whether naive Bayes on letter trigrams tells these rows from those, by its area under the ROC curve."""
    sides = [side[:: math.ceil(len(side) / _TEXTS_COMPARED)].tolist() for side in (ours, theirs)]
    texts = examples([*sides[0], *sides[1]])
    trigrams = [[_trigrams(texts[position][1]) for position in side] for side in sides]
    areas = []
    for half in (0, 1):
        weights = _log_odds(*(side[half::2] for side in trigrams))
        own, other = (
            [np.mean([weights.get(one, 0) for one in row]) for row in side[1 - half :: 2]] for side in trigrams
        )
        areas.append((1 + np.sign(np.subtract.outer(own, other)).mean()) / 2)
    return bool(np.mean(areas) >= _TELLS_APART)


def _trigrams(text: str) -> list[str]:
    """Without digits, since new rows differ from old ones in their numbers whatever they are about."""
    letters = f"  {' '.join(re.sub(r'[0-9]+', ' ', text[:2000].casefold()).split())} "
    return sorted({letters[start : start + 3] for start in range(len(letters) - 2)})


def _log_odds(ours: list[list[str]], theirs: list[list[str]]) -> dict[str, float]:
    own, other = (Counter(one for row in side for one in row) for side in (ours, theirs))
    rare = 1 / min(len(ours), len(theirs))
    return {one: math.log((own[one] / len(ours) + rare) / (other[one] / len(theirs) + rare)) for one in own | other}


def _first(positions: np.ndarray, examples: Examples) -> str:
    places = [origin for origin, _ in examples(np.sort(positions)[:1].tolist()).values()]
    return f"first: {places[0]}" if places else "other rows have gone"


def _some(labels: list[int], difference: Difference) -> str:
    more = [f"and {len(labels) - _EXAMPLES:,} more"] if len(labels) > _EXAMPLES else []
    return ", ".join([*(quoted(difference.name(label)) for label in labels[:_EXAMPLES]), *more])


def _from_to(share: Shift) -> str:
    return f"from {share.before:.0%} to {share.now:.0%}"
