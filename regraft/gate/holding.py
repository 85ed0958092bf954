"""Whether a night is held for a person: by what its data showed before training, and by the champion's score on it."""

import math
from collections import Counter
from statistics import NormalDist
from typing import Self

import numpy as np

from regraft.data.changes import Changes, Shift
from regraft.evaluation.metrics import BUILT_IN
from regraft.evaluation.results import EvalFolder, Outcome, UsualScores, ratio
from regraft.records import StoredRecord
from regraft.redaction import fingerprint

_FEWEST_ROWS, _STANDARD_ERRORS = 8, 3.5
_TELLING_SCORE, _SCORE_LEFT, _TELLING_LEAD_OVER_CHANCE = 0.3, 0.6, 0.2
_TELLING_LEAD, _LEAD_LEFT = 0.05, 0.5


class Review(StoredRecord):
    """Of tonight's rows, before training."""

    changes: Changes | None = None
    """None without a champion."""
    untrained_labels: list[str] = []
    suspicions: list[str] = []
    usual: UsualScores | None = None
    new_rows: list[str] = []
    """The ids of those that are held out."""
    rows_with_new_labels: list[str] = []
    """Likewise, and with labels that the champion had only a few rows of."""
    is_replaced: bool = False
    """Whether no row is as before."""

    def without_text(self) -> Self:
        labels = list(map(fingerprint, self.untrained_labels))
        return self.model_copy(
            update={"changes": self.changes and self.changes.without_text(), "untrained_labels": labels}
        )


def reasons_to_hold(review: Review, folder: EvalFolder, champion: int, base_revision: str) -> list[str]:
    if not (review.usual and review.usual.version == champion):
        return review.suspicions
    # No champion can know a new label. If nothing is odd about it, its rows say nothing against the export.
    excused, new = set(() if review.suspicions else review.rows_with_new_labels), set(review.new_rows)
    rows = [row for row in folder.outcomes("champion") if not row.in_training and row.row_id not in excused]
    collapse = _Collapse(review.usual, folder, base_revision, review.is_replaced)
    found = collapse.on(rows, "held-out rows") or collapse.on([row for row in rows if row.row_id in new], "new rows")
    return [*review.suspicions, *filter(None, [found])]


class _Collapse:
    def __init__(self, usual: UsualScores, folder: EvalFolder, base_revision: str, is_replaced: bool) -> None:
        self._usual, self._is_replaced = usual, is_replaced
        self._base = (
            {row.row_id: row for row in folder.outcomes("base")} if usual.base_revision == base_revision else {}
        )

    def on(self, rows: list[Outcome], what: str) -> str | None:
        """By a score from 0 to 1 that the champion was good at, or else by its loss."""
        if len({row.group for row in rows}) < _FEWEST_ROWS:
            return None
        usual = self._usual.champion
        name = next(
            (name for name in rows[0].scores if _is_a_share(name) and usual.get(name, 0) >= _TELLING_SCORE), "loss"
        )
        if name not in usual or name not in rows[0].scores:
            return None
        score = Shift(before=usual[name], now=BUILT_IN[name].value(rows))
        if not (self._has_lost_its_lead(score, rows) if name == "loss" else self._has_fallen(score, rows)):
            return None
        return f"the champion's {name} collapsed from {score.before:.3g} to {score.now:.3g} on {len(rows):,} {what}"

    def _has_fallen(self, score: Shift, rows: list[Outcome]) -> bool:
        # With two labels, another project's rows leave the champion at chance, which is over half its score.
        chance = max(Counter(row.reference for row in rows).values()) / len(rows) if self._is_replaced else 0
        floor = chance if score.before - chance >= _TELLING_LEAD_OVER_CHANCE else 0
        least = max(_SCORE_LEFT * score.before, floor + (score.before - floor) / 4)
        groups = len({row.group for row in rows})
        return score.now < least and _chance_of(score, self._usual.rows, groups) < NormalDist().cdf(-_STANDARD_ERRORS)

    def _has_lost_its_lead(self, loss: Shift, rows: list[Outcome]) -> bool:
        """Over the base. Rows that are merely harder are harder for both."""
        usual_base = self._usual.base.get("loss", 0)
        lead, tokens = usual_base - loss.before, np.array([row.label_tokens for row in rows])
        if lead <= _TELLING_LEAD * usual_base:
            return False
        base = [
            self._base[row.row_id].loss_sum if row.row_id in self._base else usual_base * row.label_tokens
            for row in rows
        ]
        leads = np.array(base) - [row.loss_sum for row in rows]
        lead_now = leads.sum() / tokens.sum()
        error = np.linalg.norm(leads - lead_now * tokens) / tokens.sum() * math.sqrt(1 + len(rows) / self._usual.rows)
        # A better template helps the base too, and is no collapse.
        is_worse = self._is_replaced or loss.now > loss.before + lead / 4
        return bool(is_worse and lead_now < min(_LEAD_LEFT * lead, lead - _STANDARD_ERRORS * error))


def _chance_of(fall: Shift, rows_before: int, rows_now: int) -> float:
    """By Fisher's exact test. On a dozen rows, a normal approximation is several times too sure."""
    from scipy.stats import hypergeom  # It takes a second to import.

    right_before, right_now = round(fall.before * rows_before), round(fall.now * rows_now)
    return float(hypergeom.cdf(right_now, rows_before + rows_now, right_before + right_now, rows_now))


def _is_a_share(name: str) -> bool:
    metric = BUILT_IN.get(name)
    return bool(
        metric and metric.total is ratio and metric.span == 1 and metric.higher_is_better and name != "json_valid"
    )
