"""Whether the candidate passes the gate, and why, in a sentence."""

import math
from collections.abc import Mapping
from typing import Literal

from pydantic import computed_field

from regraft.config.judging import GateConfig
from regraft.evaluation.scores import EvalFolder
from regraft.gate.bootstrap import Interval
from regraft.gate.guards import GuardCheck, check_guard
from regraft.gate.pairing import Pairs, read_pairs
from regraft.records import Record

Ending = Literal["promoted", "challenger", "rejected", "unchanged"]
_HEADLINES = {
    "promoted": "Promoted as version {}",
    "challenger": "Waiting for approval as version {}",
    "rejected": "Not promoted",
    "unchanged": "Nothing new",
}
# When no gain was seen, the rows count as too few if they could not have shown one of this share of the scale.
_GAIN_WORTH_FINDING = 0.05
_MORE_THAN_ANYONE_HAS = 1_000_000


class Verdict(Record):
    passed: bool
    reason: str
    metric: str
    candidate: float | None = None
    rival: float | None = None
    gain: float | None = None
    gain_low: float | None = None
    gain_high: float | None = None
    min_gain: float
    confidence: float
    rows: int
    groups: int = 0
    rows_in_training: int
    rows_unlike: int
    rows_needed: int | None = None
    guards: list[GuardCheck] = []


def judge(gate: GateConfig, folder: EvalFolder, titles: Mapping[str, str]) -> Verdict:
    """`titles` names the models that were scored, by role."""
    rival = rival_role(titles)
    verdict = weigh(gate, read_pairs(folder, rival, gate.metric), titles[rival])
    checks = []
    for guard in gate.guards:
        against = rival if guard.against == "champion" else "base"
        checks.append(check_guard(guard, read_pairs(folder, against, guard.metric, guard.set), titles[against]))
    broken = "; ".join(check.finding for check in checks if not check.passed)
    if broken and verdict.passed:
        reason = f"A guard blocks the candidate, although its {verdict.metric} would pass: {broken}."
        verdict = verdict.model_copy(update={"passed": False, "reason": reason})
    return verdict.model_copy(update={"guards": checks})


def rival_role(titles: Mapping[str, str]) -> str:
    return "champion" if "champion" in titles else "base"


def weigh(gate: GateConfig, pairs: Pairs, rival_title: str) -> Verdict:
    verdict = Verdict(
        passed=False,
        reason=f"There are too few rows to tell: none{_kept_out(pairs)}, where a few hundred would do.",
        metric=pairs.metric_name,
        min_gain=gate.min_gain,
        confidence=gate.confidence,
        rows=len(pairs.candidate),
        rows_in_training=pairs.in_training,
        rows_unlike=pairs.unlike,
    )
    if not pairs.candidate:
        return verdict
    if pairs.is_rigged_by_wording:
        reason = (
            f"The candidate and {rival_title} word their answers differently, which {pairs.metric_name} would reward; "
            "gate on exact_match or loss once, or promote by hand."
        )
        return verdict.model_copy(update={"reason": reason})
    interval, min_gain = pairs.interval(gate.confidence, fear_the_worst=gate.min_gain < 0), gate.min_gain * pairs.unit
    values = {"candidate": pairs.metric.value(pairs.candidate), "rival": pairs.metric.value(pairs.rival)}
    bounds = {"gain": interval.gain, "gain_low": interval.low, "gain_high": interval.high, "groups": interval.groups}
    verdict = verdict.model_copy(update=values | bounds | {"passed": interval.clears(min_gain), "min_gain": min_gain})
    finding, advice, needed = _conclude(interval, pairs, min_gain, rival_title)
    reason = f"{finding}: {_evidence(verdict, pairs)}{advice}."
    return verdict.model_copy(update={"reason": reason, "rows_needed": needed})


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
        amount = f"about {needed:,}" if needed < _MORE_THAN_ANYONE_HAS else "only millions of"
        return too_few, f"; {amount} rows would do", needed
    worth_finding = _GAIN_WORTH_FINDING * (pairs.metric.span or abs(pairs.metric.value(pairs.rival)) or 1)
    needed = _rows_needed(interval, pairs, worth_finding)
    if needed <= len(pairs.candidate):
        return f"The candidate is not measurably {claim}", "", None
    return too_few, f"; about {needed:,} rows would find a gain of {min_gain + worth_finding:.2g}", needed


def _rows_needed(interval: Interval, pairs: Pairs, margin: float) -> int:
    rows = min(interval.groups_needed(margin) * len(pairs.candidate) / interval.groups, _MORE_THAN_ANYONE_HAS)
    step = 10 ** max(0, int(math.log10(rows)) - 1)  # Two digits are all that the estimate is good for.
    return int(math.ceil(rows / step) * step)


def _evidence(verdict: Verdict, pairs: Pairs) -> str:
    rows = _counted(verdict.rows, "row")
    groups = f" in {_counted(verdict.groups, 'group')}" if verdict.groups < verdict.rows else ""
    return (
        f"{verdict.metric} is {verdict.candidate:.4g} against {verdict.rival:.4g} on {rows}{groups}{_kept_out(pairs)}, "
        f"a gain of {verdict.gain:.3g} ({verdict.confidence * 100:g}% bounds: {verdict.gain_low:.3g} to "
        f"{verdict.gain_high:.3g})"
    )


def _kept_out(pairs: Pairs) -> str:
    reasons = {"were trained on": pairs.in_training, "do not fit data.max_length alike": pairs.unlike}
    parts = [f"{count:,} that {why}" for why, count in reasons.items() if count]
    return f" (without {' and '.join(parts)})" if parts else ""


def _counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


class Decision(Verdict):
    outcome: Ending
    promoted: bool
    """Whether this very run changed the champion."""
    version: int | None
    """The version that the candidate is, whenever it became one."""
    compared_with: int | None
    """None stands for the base."""
    comparison: str
    """The gate's own reason, which `reason` replaces when the registry had settled the matter."""

    @computed_field  # type: ignore[prop-decorator]
    @property
    def headline(self) -> str:
        return _HEADLINES[self.outcome].format(self.version)

    @property
    def column_titles(self) -> dict[str, str]:
        return {"base": "Base", "champion": f"Version {self.compared_with}", "candidate": "Candidate"}
