"""Lines two models' outcomes up, and keeps out the rows on which they cannot be fairly compared."""

from dataclasses import dataclass, replace

import numpy as np

from regraft.config.judging import metric_name
from regraft.evaluation.metrics import find_metric
from regraft.evaluation.outcomes import Outcome
from regraft.evaluation.scores import EvalFolder
from regraft.evaluation.statistics import Metric, Numbers
from regraft.gate.bootstrap import Interval, paired_bootstrap

_CREDIT_FOR_WORDS = {"token_f1", "rouge_l", "bleu", "chrf"}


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
    def is_rigged_by_wording(self) -> bool:
        """Each model is held to its own wording of the answer, and fixed words would earn it credit."""
        pairs = zip(self.candidate, self.rival, strict=True)
        return self.asked_metric in _CREDIT_FOR_WORDS and any(
            a.reference.split() != b.reference.split() for a, b in pairs
        )

    def interval(self, confidence: float, fear_the_worst: bool = False) -> Interval:
        candidate, rival = self._by_group(self.candidate), self._by_group(self.rival)
        width = max(candidate.shape[1], rival.shape[1])  # Two ways to word labels may not tell equally many apart.
        candidate, rival = (np.pad(lines, [(0, 0), (0, width - lines.shape[1])]) for lines in (candidate, rival))
        return paired_bootstrap(candidate, rival, self._with_span(), confidence, fear_the_worst)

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
