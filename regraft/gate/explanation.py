"""Says in a sentence what a comparison found, and how many held-out rows would settle it."""

import math

from regraft.evaluation.metrics import is_graded
from regraft.gate.bounds import Interval
from regraft.gate.comparison import Pairs

_RIGHT_OR_WRONG = {"exact_match", "choice_accuracy", "final_number", "json_valid", "tool_call"}
# When no gain was seen, the rows count as too few if they could not have shown one of this share of the scale.
_GAIN_WORTH_FINDING = 0.05
_MORE_THAN_ANYONE_HAS = 1_000_000


def explain_no_rows(pairs: Pairs) -> str:
    return f"There are too few rows to tell: none{_kept_out(pairs)}; a few hundred held-out rows are needed."


def explain_wording(pairs: Pairs, rival: str) -> str:
    return (
        f"The candidate and {rival} word their answers differently, which {pairs.metric_name} would reward; "
        "gate on exact_match or loss once, or promote by hand."
    )


def explain_comparison(interval: Interval, pairs: Pairs, min_gain: float, rival: str) -> tuple[str, int | None]:
    """With the held-out rows needed, if there are too few."""
    finding, advice, needed = _conclude(interval, pairs, min_gain, rival)
    return f"{finding}: {_evidence(interval, pairs, rival)}{advice}.", needed


def explain_balanced(
    interval: Interval, pairs: Pairs, passed: bool, min_gain: float, rival: str, is_first: bool
) -> str:
    if is_first or min_gain > 0:
        claim = f"better than {rival}" + (f" by {min_gain:.3g} or more" if min_gain > 0 else "")
    else:
        claim = f"within {-min_gain:.3g} of {rival} or better" if min_gain else f"as good as {rival}"
    chances = pairs.probability_gains
    also = f"; the probability of the right answer moved by {100 * chances.gain:+.2g} points" if chances else ""
    return f"The candidate is {'' if passed else 'not '}{claim}: {_evidence(interval, pairs, rival)}{also}."


def _conclude(interval: Interval, pairs: Pairs, min_gain: float, rival: str) -> tuple[str, str, int | None]:
    """What was found, what would settle it, and the rows that takes."""
    claim = f"better than {rival}"
    if min_gain:
        claim = (
            f"{claim} by more than {min_gain:.3g}" if min_gain > 0 else f"within {-min_gain:.3g} of {rival} or better"
        )
    if interval.clears(min_gain):
        return f"The candidate is {claim}", "", None
    if interval.has_enough_groups and interval.high <= min_gain:
        return f"The candidate is {f'worse than {rival}' if interval.high < 0 else f'not {claim}'}", "", None
    too_few = f"There are too few rows to tell whether the candidate is {claim}"
    if interval.gain > min_gain:
        needed = _rows_needed(interval, pairs, interval.gain - min_gain)
        amount = f"about {needed:,}" if needed < _MORE_THAN_ANYONE_HAS else "millions of"
        return too_few, f"; {amount} held-out rows are needed", needed
    worth_finding = _GAIN_WORTH_FINDING * (pairs.metric.span or abs(pairs.values[1]) or 1)
    needed = _rows_needed(interval, pairs, worth_finding)
    if needed <= len(pairs.candidate):
        return f"The candidate is not measurably {claim}", "", None
    return (
        too_few,
        f"; about {needed:,} held-out rows are needed to find a gain of {min_gain + worth_finding:.2g}",
        needed,
    )


def _rows_needed(interval: Interval, pairs: Pairs, margin: float) -> int:
    rows = min(interval.groups_needed(margin) * len(pairs.candidate) / interval.groups, _MORE_THAN_ANYONE_HAS)
    step = 10 ** max(0, int(math.log10(rows)) - 1)  # Two digits are all that the estimate is good for.
    return int(math.ceil(rows / step) * step)


def _evidence(interval: Interval, pairs: Pairs, rival: str) -> str:
    (ours, theirs), count = pairs.values, len(pairs.candidate)
    groups = f" in {_counted(interval.groups, 'group')}" if interval.groups < count else ""
    rows, bounds = f"{_counted(count, 'held-out row')}{groups}", f"{interval.confidence * 100:g}% bounds"
    if pairs.metric_name in _RIGHT_OR_WRONG:
        gain, low, high = (f"{100 * value:+.3g}" for value in (interval.gain, interval.low, interval.high))
        return (
            f"by {pairs.metric_name} it got {round(ours * count):,} of {rows} right{_kept_out(pairs)}, and {rival} "
            f"got {round(theirs * count):,} ({gain} points, {bounds} {low} to {high})"
        )
    return (
        f"its {pairs.metric_name} is {ours:.4g} on {rows}{_kept_out(pairs)}, and that of {rival} is {theirs:.4g} "
        f"(a gain of {interval.gain:.3g}, {bounds} {interval.low:.3g} to {interval.high:.3g})"
    )


def _kept_out(pairs: Pairs) -> str:
    reasons = {"were trained on": pairs.in_training, "do not fit data.max_length alike": pairs.unlike}
    parts = [f"{count:,} that {why}" for why, count in reasons.items() if count]
    return f" (without {' and '.join(parts)})" if parts else ""


def _counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def explain_model_labels(pairs: Pairs) -> str:
    """To follow any other reason. Empty if the metric reads no answer that a teacher gave."""
    count, rows = sum(bool(row.is_model_labelled) for row in pairs.candidate), len(pairs.candidate)
    if not count or is_graded(pairs.asked_metric):
        return ""
    which = (
        "All of these rows are model-labelled, so"
        if count == rows
        else f"{count:,} of the {rows:,} rows are model-labelled, and on them"
    )
    return f" {which} the gate measures only agreement with the teacher."
