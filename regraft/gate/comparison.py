"""Pairs two models' outcomes on the rows where they can be fairly compared, and finds each group's part in the gain."""

import math
from collections import Counter
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from regraft.config.schema.evaluation import metric_name
from regraft.evaluation.metrics import find_metric
from regraft.evaluation.results import EvalFolder, Metric, Numbers, Outcome, ratio
from regraft.gate.bounds import Gains, Interval

ONE_RIGHT_ANSWER = {"exact_match", "choice_accuracy", "macro_f1"}
"""The metrics under which an answer is right only if it is the reference."""
COMMONEST = "commonest"
"""The role of a rival that needs no model: it always gives the commonest reference."""
_CREDIT_FOR_WORDS = {"token_f1", "rouge_l", "bleu", "chrf"}
_STEP = 0.02
"""For a slope, as a share of the sum. BLEU rounds its lengths down, and a tiny step would measure only that."""


@dataclass(frozen=True)
class Pairs:
    asked_metric: str
    per_byte: bool
    candidate: list[Outcome]
    rival: list[Outcome]
    in_training: int
    """Rows kept out because either model or an ancestor was trained on them."""
    unlike: int
    """Rows kept out because `data.max_length` leaves the two models different parts of them."""

    @property
    def metric_name(self) -> str:
        return "loss_per_byte" if self.per_byte else metric_name(self.asked_metric)

    @property
    def metric(self) -> Metric:
        return find_metric("loss_per_byte" if self.per_byte else self.asked_metric)

    @cached_property
    def values(self) -> tuple[float, float]:
        """The candidate's score, and the rival's."""
        return self.metric.value(self.candidate), self.metric.value(self.rival)

    @property
    def gain(self) -> float:
        ours, theirs = self.values
        return ours - theirs if self.metric.higher_is_better else theirs - ours

    @property
    def unit(self) -> float:
        """One unit of the metric that was asked for, in the metric that is compared."""
        if not self.per_byte or self.asked_metric == "loss_per_byte":
            return 1.0
        return self.loss_unit / (self._perplexity if self.asked_metric == "perplexity" else 1.0)

    @property
    def loss_unit(self) -> float:
        """One unit of the loss for each token, in the metric that is compared."""
        if self.metric_name == "loss_per_byte":
            return sum(row.label_tokens for row in self.candidate) / sum(row.label_bytes for row in self.candidate)
        return self._perplexity if self.metric_name == "perplexity" else 1.0

    @property
    def _perplexity(self) -> float:
        return find_metric("perplexity").value(self.candidate)

    @property
    def has_wording_bias(self) -> bool:
        """Each model is held to its own wording of the answer, and fixed words would earn it credit."""
        pairs = zip(self.candidate, self.rival, strict=True)
        return self.asked_metric in _CREDIT_FOR_WORDS and any(
            a.reference.split() != b.reference.split() for a, b in pairs
        )

    @property
    def loses_no_row(self) -> bool:
        name = self.metric_name
        return all(a.scores[name] >= b.scores[name] for a, b in zip(self.candidate, self.rival, strict=True))

    @property
    def groups(self) -> int:
        return len({row.group for row in self.candidate})

    def interval(self, confidence: float, conservative: bool = False) -> Interval:
        if self.metric_name != "perplexity":
            return self.gains.interval(confidence, conservative)
        of_loss = replace(self, asked_metric="loss").interval(confidence, conservative)
        low, high = (-self.values[1] * math.expm1(min(-bound, 100)) for bound in (of_loss.low, of_loss.high))
        return replace(of_loss, gain=self.gain, low=low, high=high)

    @cached_property
    def gains(self) -> Gains:
        (ours, sizes), (theirs, _) = (_shares(self.metric, rows) for rows in (self.candidate, self.rival))
        parts = ours - theirs if self.metric.higher_is_better else theirs - ours
        parts, sizes = self._by_group(parts), self._by_group(sizes)
        counts = sizes > 0 if sizes.any() else slice(None)  # Rows with only bad answers have no loss.
        return Gains(parts[counts], np.maximum(sizes[counts], 1), self._span)

    @cached_property
    def probability_gains(self) -> Gains | None:
        """In the probability of the whole right answer, which tells more than whether it came out on top."""
        rows = self.candidate + self.rival
        if self.asked_metric not in ONE_RIGHT_ANSWER or any(_has_no_one_probability(row) for row in rows):
            return None
        ours, theirs = np.exp([-row.loss_sum for row in rows]).reshape(2, -1)
        return Gains(self._by_group(ours - theirs), self._by_group(np.ones(len(ours))), span=1)

    @property
    def _span(self) -> float:
        """A user's own function has no stated scale, so that of the rival's scores is taken, from zero on."""
        if self.metric.span or self.metric.needs == "loss":
            return self.metric.span
        return float(np.ptp([0.0, *(row.scores[self.metric_name] for row in self.rival)])) or 1.0

    def _by_group(self, values: Numbers) -> Numbers:
        return np.bincount(self._group_numbers, values).astype(float)

    @cached_property
    def _group_numbers(self) -> np.ndarray:
        return np.unique([row.group for row in self.candidate], return_inverse=True)[1]


def _has_no_one_probability(row: Outcome) -> bool:
    return row.truncated or row.turns > 1 or not row.label_tokens


def _shares(metric: Metric, rows: list[Outcome]) -> tuple[Numbers, Numbers]:
    """Each row's part and size, so that the metric is the ratio of their sums. A corpus metric is linearised."""
    statistics = metric.statistics(rows)
    if metric.total is ratio:
        return statistics[:, 0], statistics[:, 1]
    sums, steps = statistics.sum(axis=0), abs(statistics).sum(axis=0) * _STEP
    slopes = np.zeros(len(sums))
    for column in np.flatnonzero(steps):
        step = np.where(np.arange(len(sums)) == column, steps, 0)
        slopes[column] = (metric.total(sums + step) - metric.total(sums - step)) / (2 * steps[column])
    influence = statistics @ slopes
    return metric.total(sums) + len(rows) * (influence - influence.mean()), np.ones(len(rows))


def read_pairs(folder: EvalFolder, rival: str, metric: str, set_name: str | None = None) -> Pairs:
    if rival == COMMONEST:
        rows = folder.outcomes("candidate", set_name)
        return pair_rows(rows, with_commonest_answer(rows, metric), metric)
    details = folder.scores(set_name).details
    same_vocabulary = details["candidate"].vocabulary == details[rival].vocabulary
    return pair_rows(folder.outcomes("candidate", set_name), folder.outcomes(rival, set_name), metric, same_vocabulary)


def with_commonest_answer(rows: list[Outcome], metric: str) -> list[Outcome]:
    """The outcomes of a model that knows only how often each reference occurs among the rows that count."""
    counts = Counter(row.reference.strip() for row in rows if not row.in_training)
    if not counts:
        return rows
    ((answer, most),), total = counts.most_common(1), counts.total()
    given = {"prediction": answer, "choice": answer, "confidence": most / total}
    constant = [
        row.model_copy(update=given | {"loss_sum": math.log(total / max(1, counts[row.reference.strip()]))})
        for row in rows
    ]
    scores = zip(constant, find_metric(metric).row_scores(constant), strict=True)
    return [row.model_copy(update={"scores": row.scores | {metric_name(metric): one}}) for row, one in scores]


def pair_rows(candidate: list[Outcome], rival: list[Outcome], metric: str, same_vocabulary: bool = True) -> Pairs:
    by_id, is_likelihood = {row.row_id: row for row in rival}, find_metric(metric).needs == "loss"
    ordered = sorted(candidate, key=lambda row: row.row_id)
    both = [(row, by_id[row.row_id]) for row in ordered if row.row_id in by_id]
    # A loss covers all turns of a chat, an answer only the last.
    unseen = [
        pair for pair in both if not any(r.in_training or (is_likelihood and r.earlier_turn_in_training) for r in pair)
    ]
    same_tokens = same_vocabulary and all(ours.label_tokens == theirs.label_tokens for ours, theirs in unseen)
    per_byte = is_likelihood and not same_tokens
    kept = [
        # Over the same bytes, so that an answer's fixed wording cannot thin its loss out.
        (ours, theirs.model_copy(update={"label_bytes": ours.label_bytes}))
        for ours, theirs in unseen
        if ours.turns == theirs.turns and not (per_byte and (ours.truncated or theirs.truncated))
    ]
    unlike = len(candidate) + len(rival) - 2 * len(both) + len(unseen) - len(kept)
    return Pairs(
        metric, per_byte, [pair[0] for pair in kept], [pair[1] for pair in kept], len(both) - len(unseen), unlike
    )
