"""The gain of one model over another on the rows where they can be fairly compared, and how sure it is.

This is a paired bootstrap with Dirichlet weights on the groups. A plain one is too sure of itself when few groups
differ: three wins and no loss would pass at 95%. So each bound is drawn with one imagined group more, in which the
most telling real difference goes against that bound. For right-or-wrong answers, the lower bound is then above zero
just when the exact sign test says so.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from statistics import NormalDist

import numpy as np

from regraft.config.schema.evaluation import metric_name
from regraft.evaluation.metrics import find_metric
from regraft.evaluation.results import EvalFolder, Metric, Numbers, Outcome

_FEWEST_DRAWS, _DRAWS_BEYOND_THE_BOUND = 10_000, 200
_NUMBERS_AT_ONCE = 4_000_000
_ROUNDING = 1e-12
_POWER = 0.8
_CREDIT_FOR_WORDS = {"token_f1", "rouge_l", "bleu", "chrf"}


@dataclass(frozen=True)
class Interval:
    """Each bound is one-sided. A gain is positive when the candidate is better."""

    gain: float
    low: float
    high: float
    groups: int
    confidence: float

    @property
    def has_enough_groups(self) -> bool:
        """With fewer, even winning every one of them could be luck."""
        return 0.5**self.groups <= 1 - self.confidence

    def clears(self, min_gain: float) -> bool:
        return self.has_enough_groups and self.low > min_gain

    def groups_needed(self, margin: float) -> float:
        """About how many would show, four times in five, a true gain that is `margin` above the least."""
        z = NormalDist().inv_cdf(max(self.confidence, 0.6))
        spread = (self.gain - self.low) * (z + NormalDist().inv_cdf(_POWER)) / z
        return max(self.groups * (spread / margin) ** 2, -2 * math.log2(1 - self.confidence))


def paired_bootstrap(
    candidate: Numbers, rival: Numbers, metric: Metric, confidence: float, conservative: bool = False
) -> Interval:
    """Takes each model's statistics, one line for each group. The same groups in any order give the same interval.

    "Not much worse" can be false through rare, total failures that no row happens to show. So with `conservative`,
    the lower bound also allows for an imagined group that loses the metric's whole span.
    """
    width, groups = candidate.shape[1], len(candidate)

    def gain(sums: Numbers) -> Numbers:
        difference = metric.total(sums[..., :width]) - metric.total(sums[..., width:])
        return difference if metric.higher_is_better else -difference

    # Groups with equal statistics share one draw, which makes right-or-wrong metrics instant at any size.
    kinds, counts = np.unique(np.hstack([candidate, rival]), axis=0, return_counts=True)
    swapped, sums = np.roll(kinds, width, axis=1), counts @ kinds
    influence = gain(sums) - gain(sums - kinds + swapped)
    top = np.abs(influence).argmax()
    if abs(influence[top]) < _ROUNDING and abs(gain(sums)) < _ROUNDING:
        unseen = metric.span * (1 - (1 - confidence) ** (1 / groups))  # a share of groups that could all be missed
        return Interval(0.0, -unseen, unseen, groups, confidence)
    win, loss = (kinds[top], swapped[top]) if influence[top] > 0 else (swapped[top], kinds[top])

    def bounds(weights: Numbers, extra: Numbers) -> tuple[Numbers, Numbers]:
        drawn = weights @ kinds
        lows = gain(drawn + extra * loss)
        if conservative and metric.span:
            share = extra[:, 0] / (extra[:, 0] + weights.sum(axis=1))
            lows = np.minimum(lows, (1 - share) * gain(drawn) - share * metric.span)
        return lows, gain(drawn + extra * win)

    lows, highs = np.hstack([bounds(*draw) for draw in _draws(kinds, counts, confidence)])
    low, high = np.quantile(lows, 1 - confidence), np.quantile(highs, confidence)
    return Interval(float(gain(sums)), float(low), float(high), groups, confidence)


def _draws(kinds: Numbers, counts: np.ndarray, confidence: float) -> Iterator[tuple[Numbers, Numbers]]:
    """The weights of each kind of group, and of the imagined one. The seed is fixed: no rerun gets lucky."""
    random = np.random.default_rng(0)
    total = max(_FEWEST_DRAWS, round(_DRAWS_BEYOND_THE_BOUND / (1 - confidence)))
    step = max(1, _NUMBERS_AT_ONCE // max(kinds.shape))
    for start in range(0, total, step):
        size = min(step, total - start)
        yield random.standard_gamma(counts, (size, len(counts))), random.standard_exponential((size, 1))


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

    @property
    def gain(self) -> float:
        difference = self.metric.value(self.candidate) - self.metric.value(self.rival)
        return difference if self.metric.higher_is_better else -difference

    @property
    def unit(self) -> float:
        """One unit of the metric that was asked for, in the metric that is compared."""
        if not self.per_byte or self.asked_metric == "loss_per_byte":
            return 1.0
        tokens_per_byte = sum(row.label_tokens for row in self.candidate) / sum(r.label_bytes for r in self.candidate)
        slope = find_metric("perplexity").value(self.candidate) if self.asked_metric == "perplexity" else 1.0
        return tokens_per_byte / slope

    @property
    def has_wording_bias(self) -> bool:
        """Each model is held to its own wording of the answer, and fixed words would earn it credit."""
        pairs = zip(self.candidate, self.rival, strict=True)
        return self.asked_metric in _CREDIT_FOR_WORDS and any(
            a.reference.split() != b.reference.split() for a, b in pairs
        )

    def interval(self, confidence: float, conservative: bool = False) -> Interval:
        candidate, rival = self._by_group(self.candidate), self._by_group(self.rival)
        width = max(candidate.shape[1], rival.shape[1])  # Two ways to word labels may not tell equally many apart.
        candidate, rival = (np.pad(lines, [(0, 0), (0, width - lines.shape[1])]) for lines in (candidate, rival))
        return paired_bootstrap(candidate, rival, self._with_span(), confidence, conservative)

    def _with_span(self) -> Metric:
        """A user's own function has no stated scale, so that of its scores is taken, from zero on."""
        metric = self.metric
        if metric.span or metric.needs == "loss":
            return metric
        scores = [0.0, *(row.scores[self.metric_name] for row in self.candidate + self.rival)]
        return replace(metric, span=max(scores) - min(scores) or 1.0)

    def _by_group(self, rows: list[Outcome]) -> Numbers:
        groups, numbers = np.unique([row.group for row in self.candidate], return_inverse=True)
        statistics = self.metric.statistics(rows)
        sums = np.zeros((len(groups), statistics.shape[1]))
        np.add.at(sums, numbers, statistics)
        return sums


def read_pairs(folder: EvalFolder, rival: str, metric: str, set_name: str | None = None) -> Pairs:
    details = folder.scores(set_name).details
    same_vocabulary = details["candidate"].vocabulary == details[rival].vocabulary
    return pair_rows(folder.outcomes("candidate", set_name), folder.outcomes(rival, set_name), metric, same_vocabulary)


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
