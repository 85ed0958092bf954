"""Counts what happened to rows, for one warning of each kind instead of one for each row."""

from collections import Counter

from regraft.data.examples import Encoded
from regraft.data.rows import Row

OVERLAP = "of the evaluation data with a prompt that is also trained on"
NOTHING_HELD_OUT = "No rows are held out: the model will not be evaluated or promoted. Set data.eval or data.group_by."


class Tally:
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
        if encoded.has_special_text:
            self.note(row.origin, "with special-token text, kept as text; see data.allow_special_tokens")

    def note(self, origin: str, what: str) -> None:
        self._counts[what] += 1
        self._first.setdefault(what, origin)

    def sentences(self) -> list[str]:
        return [
            f"{count:,} {'row' if count == 1 else 'rows'} {what} (first: {self._first[what]})."
            for what, count in self._counts.items()
        ]
