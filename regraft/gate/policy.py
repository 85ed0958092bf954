"""Decides whether the candidate passes the gate."""

from collections.abc import Mapping
from typing import Literal

from pydantic import computed_field

from regraft.config.schema.evaluation import GateConfig
from regraft.evaluation.results import EvalFolder
from regraft.gate.comparison import Pairs, read_pairs
from regraft.gate.explanation import explain_comparison, explain_no_rows, explain_wording
from regraft.gate.guards import GuardCheck, check_guard
from regraft.records import Record

GateOutcome = Literal["promoted", "challenger", "rejected", "unchanged"]
_HEADLINES = {
    "promoted": "Promoted as version {}",
    "challenger": "Waiting for approval as version {}",
    "rejected": "Not promoted",
    "unchanged": "Nothing new",
}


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
    verdict = compare_with_rival(gate, read_pairs(folder, rival, gate.metric), titles[rival])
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


def compare_with_rival(gate: GateConfig, pairs: Pairs, rival_title: str) -> Verdict:
    verdict = Verdict(
        passed=False,
        reason=explain_no_rows(pairs),
        metric=pairs.metric_name,
        min_gain=gate.min_gain,
        confidence=gate.confidence,
        rows=len(pairs.candidate),
        rows_in_training=pairs.in_training,
        rows_unlike=pairs.unlike,
    )
    if not pairs.candidate:
        return verdict
    if pairs.has_wording_bias:
        return verdict.model_copy(update={"reason": explain_wording(pairs, rival_title)})
    interval, min_gain = pairs.interval(gate.confidence, conservative=gate.min_gain < 0), gate.min_gain * pairs.unit
    values = {"candidate": pairs.metric.value(pairs.candidate), "rival": pairs.metric.value(pairs.rival)}
    bounds = {"gain": interval.gain, "gain_low": interval.low, "gain_high": interval.high, "groups": interval.groups}
    verdict = verdict.model_copy(update=values | bounds | {"passed": interval.clears(min_gain), "min_gain": min_gain})
    reason, needed = explain_comparison(interval, pairs, min_gain, rival_title)
    return verdict.model_copy(update={"reason": reason, "rows_needed": needed})


class Decision(Verdict):
    outcome: GateOutcome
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
