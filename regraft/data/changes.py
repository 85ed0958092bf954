"""What has changed in the training data since an earlier night."""

from collections import Counter
from collections.abc import Iterator
from functools import cached_property
from typing import Self

import numpy as np

from regraft.data.row_ids import RowIds
from regraft.data.rows import as_text, opened
from regraft.data.snapshot import EMPTY_ANSWER, Mask, Snapshot, combined, count_answers, paired_columns, row_keys
from regraft.records import Record
from regraft.redaction import fingerprint, quoted

_MOST_LISTED, _MOST_LABELS_LISTED = 5, 1000
_LEAST_SHIFT_LISTED = 0.005
_ROWS_TO_LEARN_A_LABEL = 20


class Shift(Record):
    before: float
    now: float


class LabelShift(Shift):
    """In its share of the rows."""

    label: str


class Relabelling(Record):
    before: str
    now: str
    rows: int


class Changes(Record):
    """Since the champion's run. What cannot be known is None."""

    since: str | None = None
    """The name of that run."""
    added: int | None = None
    removed: int | None = None
    relabelled: int | None = None
    new_labels: list[str] | None = None
    removed_labels: list[str] | None = None
    relabellings: list[Relabelling] = []
    """The commonest."""
    label_shares: list[LabelShift] = []
    """Those that moved most."""
    input_length: Shift | None = None
    answer_length: Shift | None = None
    empty_answers: Shift | None = None
    """As a share of the rows."""

    def without_text(self) -> Self:
        hidden = {
            "new_labels": self.new_labels and list(map(fingerprint, self.new_labels)),
            "removed_labels": self.removed_labels and list(map(fingerprint, self.removed_labels)),
            "relabellings": [
                Relabelling(before=fingerprint(one.before), now=fingerprint(one.now), rows=one.rows)
                for one in self.relabellings
            ],
            "label_shares": [one.model_copy(update={"label": fingerprint(one.label)}) for one in self.label_shares],
        }
        return self.model_copy(update=hidden)

    def counts(self) -> dict[str, int]:
        """Those that are known."""
        new_labels = None if self.new_labels is None else len(self.new_labels)
        counts = self.model_dump(include={"added", "removed", "relabelled"}) | {"new_labels": new_labels}
        return {name: count for name, count in counts.items() if count is not None}

    def in_words(self) -> str:
        known = [f"{name.replace('_', ' ')} {count:,}" for name, count in self.counts().items()]
        if not known:
            return "What has changed in the data is unknown, since the champion's run kept too little of its rows."
        return f"Rows since the champion's run: {', '.join(known)}."


class Difference:
    """Between two snapshots. Rows are given by their positions."""

    def __init__(self, before: Snapshot, now: Snapshot) -> None:
        self.before, self.now = before, now
        self.answers_before, self.answers_now = count_answers(before.answers), count_answers(now.answers)
        self.has_labels = before.info.has_labels or now.info.has_labels
        old_keys, new_keys = row_keys(before, now)
        old, new = combined(old_keys, before.answers), combined(new_keys, now.answers)
        gone, came = np.flatnonzero(_unmatched(old, new)), np.flatnonzero(_unmatched(new, old))
        gone, came = gone[old_keys[gone].argsort(kind="stable")], came[new_keys[came].argsort(kind="stable")]
        # An input that has many answers, such as "hello", says nothing about which row it is.
        keys, answers = np.unique(old_keys[np.unique(old, return_index=True)[1]], return_counts=True)
        is_vague = np.isin(old_keys[gone], keys[answers > 1])
        is_removed = is_vague | _unmatched(old_keys[gone], new_keys[came])
        is_added = _unmatched(new_keys[came], old_keys[gone][~is_vague])
        self.removed, self.added = gone[is_removed], np.sort(came[is_added])
        self.relabelled, self._relabelled_from = came[~is_added], gone[~is_removed]

    @cached_property
    def new_labels(self) -> list[int]:
        return self._only_in(self.answers_now, self.answers_before)

    @cached_property
    def removed_labels(self) -> list[int]:
        return self._only_in(self.answers_before, self.answers_now)

    @cached_property
    def young_labels(self) -> set[int]:
        """Those that the earlier night's model can hardly know: it had few or no rows of them, and tonight has many."""
        trained, growth = count_answers(self.before.answers[~self.before.held_out]), len(self.now) / len(self.before)
        counts = self.answers_now.items() if self.has_labels else ()
        return {label for label, rows in counts if trained[label] < min(_ROWS_TO_LEARN_A_LABEL, rows / growth / 2)}

    def _only_in(self, ours: Counter[int], theirs: Counter[int]) -> list[int]:
        return [label for label, _ in ours.most_common() if label not in theirs] if self.has_labels else []

    @cached_property
    def relabellings(self) -> list[Relabelling]:
        answers = self.before.answers[self._relabelled_from].tolist(), self.now.answers[self.relabelled].tolist()
        commonest = Counter(zip(*answers, strict=True)).most_common(_MOST_LISTED if self.has_labels else 0)
        return [Relabelling(before=self.name(old), now=self.name(new), rows=rows) for (old, new), rows in commonest]

    def name(self, answer: int) -> str:
        """Its fingerprint, if neither night has its text."""
        known = self.now.info.labels.get(answer) or self.before.info.labels.get(answer)
        return "" if answer == EMPTY_ANSWER else known or f"#{answer:016x}"[:9]

    def share(self, answer: int) -> Shift:
        return Shift(
            before=self.answers_before[answer] / len(self.before), now=self.answers_now[answer] / len(self.now)
        )

    @property
    def input_length(self) -> Shift | None:
        """Of the columns that both nights have."""
        old, new = self.before.info.input_lengths, self.now.info.input_lengths
        pairs = paired_columns(self.before, self.now)
        return Shift(before=sum(old[i] for i, _ in pairs), now=sum(new[j] for _, j in pairs)) if pairs else None

    @property
    def answer_length(self) -> Shift | None:
        before, now = self.before.info.answer_length, self.now.info.answer_length
        return None if before is None or now is None else Shift(before=before, now=now)

    @property
    def empty_answers(self) -> Shift | None:
        before, now = (float((one.answers == EMPTY_ANSWER).mean()) for one in (self.before, self.now))
        return self.answer_length and Shift(before=before, now=now)

    def changes(self, since: str | None) -> Changes:
        shifts = sorted(self._label_shifts(), key=lambda shift: (-abs(shift.now - shift.before), shift.label))
        return Changes(
            since=since,
            added=len(self.added),
            removed=len(self.removed),
            relabelled=len(self.relabelled),
            new_labels=list(map(self.name, self.new_labels[:_MOST_LABELS_LISTED])),
            removed_labels=list(map(self.name, self.removed_labels[:_MOST_LABELS_LISTED])),
            relabellings=self.relabellings,
            label_shares=shifts[:_MOST_LISTED],
            input_length=self.input_length,
            answer_length=self.answer_length,
            empty_answers=self.empty_answers,
        )

    def _label_shifts(self) -> Iterator[LabelShift]:
        for label in self.answers_before | self.answers_now if self.has_labels else ():
            share = self.share(label)
            if abs(share.now - share.before) >= _LEAST_SHIFT_LISTED:
                yield LabelShift(label=self.name(label), **dict(share))


def changes_by_row_ids(known: RowIds, now: Snapshot, since: str | None) -> Changes:
    """For a run that kept only those. An edited row has another id, so if rows both came and went, nothing is sure."""
    added, removed = len(np.setdiff1d(now.rows["raw"], known)), len(np.setdiff1d(known, now.rows["raw"]))
    return Changes(since=since) if added and removed else Changes(since=since, added=added, removed=removed)


def untrained_labels(snapshot: Snapshot) -> list[str]:
    """Those that only held-out rows have, as a new one does under `data.split_by_date`."""
    if not snapshot.info.has_labels:
        return []
    held_out, trained = (dict.fromkeys(_labels_of(snapshot, side)) for side in (snapshot.held_out, ~snapshot.held_out))
    return [label for label in held_out if label not in trained]


def _labels_of(snapshot: Snapshot, side: Mask) -> Iterator[str]:
    """Of the commonest answers first. A JSON list is several, and a model can learn to combine them anew."""
    for answer, _ in count_answers(snapshot.answers[side]).most_common():
        listed = opened(text := snapshot.info.labels[answer])
        yield from map(as_text, listed) if isinstance(listed, list) else [text]


def describe_untrained(labels: list[str]) -> list[str]:
    """No sentence, or one."""
    named = ", ".join(map(quoted, labels[:_MOST_LISTED])) + (", …" if len(labels) > _MOST_LISTED else "")
    return [f"Only held-out rows have these labels, so the model cannot learn them yet: {named}."] if labels else []


def _unmatched(ours: RowIds, theirs: RowIds) -> Mask:
    """Each of theirs matches one of ours at most."""
    order, others = ours.argsort(kind="stable"), np.sort(theirs)
    ordered, left_over = ours[order], np.empty(len(ours), bool)
    available = others.searchsorted(ordered, "right") - others.searchsorted(ordered)
    left_over[order] = np.arange(len(ours)) - ordered.searchsorted(ordered) >= available
    return left_over
