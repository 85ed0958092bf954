"""Decides whether the candidate passes the gate."""

from collections.abc import Iterator, Mapping
from typing import Literal

from pydantic import computed_field

from regraft.config.schema.evaluation import GateConfig, Guard
from regraft.evaluation.results import EvalFolder
from regraft.gate.bounds import Interval
from regraft.gate.comparison import COMMONEST, Pairs, read_pairs
from regraft.gate.degeneration import check_degeneration
from regraft.gate.explanation import (
    explain_balanced,
    explain_comparison,
    explain_model_labels,
    explain_no_rows,
    explain_wording,
)
from regraft.gate.guards import (
    GuardCheck,
    check_answers_end,
    check_commonest_answer,
    check_guard,
    check_recall,
    check_suite,
    check_verdicts,
)
from regraft.records import Record

GateOutcome = Literal["promoted", "challenger", "rejected", "unchanged"]
_HEADLINES = {
    "promoted": "Promoted as version {}",
    "challenger": "Waiting for approval as version {}",
    "rejected": "Not promoted",
    "unchanged": "Nothing new",
}
_SLACK = 0.4
"""In standard errors. With none, a champion that was lucky on the held-out rows stays for too long."""
_CLEAR_LEAD = 0.01
"""A score that is higher by less, with lower probabilities, is too often luck."""
_NEGLIGIBLE_LOSS = 0.005
"""For each token. Two models that are both nearly certain of every answer differ by less, however reliably."""


class Verdict(Record):
    passed: bool
    reason: str
    metric: str
    policy: Literal["strict", "balanced"] = "strict"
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


def judge(gate: GateConfig, folder: EvalFolder, titles: Mapping[str, str], base_is_rival: bool = True) -> Verdict:
    """`titles` names the models that were scored, by role: candidate, base, and perhaps champion and best."""
    rival = "champion" if "champion" in titles else "base" if base_is_rival else COMMONEST
    titles, is_first = {**titles, COMMONEST: "the commonest label"}, rival != "champion"
    pairs = read_pairs(folder, rival, gate.metric)
    verdict = compare_with_rival(gate, pairs, titles[rival], is_first)
    if verdict.passed and "best" in titles:
        verdict = compare_with_best(gate, verdict, read_pairs(folder, "best", gate.metric), titles["best"])
    checks = [_check(guard, folder, rival if guard.against == "champion" else "base", titles) for guard in gate.guards]
    of_labels = check_commonest_answer(pairs) if is_first else check_recall(pairs, gate.max_recall_drop)
    checks += filter(None, [check_answers_end(pairs, titles.get("champion")), of_labels])
    if gate.check_answers and any(row.base_loss for row in pairs.candidate):
        checks += check_degeneration(pairs.candidate, folder.outcomes("base"), () if is_first else pairs.rival)
    checks += _checks_of_the_judge(gate, folder)
    broken = "; ".join(check.finding for check in checks if not check.passed)
    if broken and verdict.passed:
        reason = f"A guard blocks the candidate, although its {verdict.metric} would pass: {broken}."
        verdict = verdict.model_copy(update={"passed": False, "reason": reason})
    elif of_labels and not is_first:
        verdict = verdict.model_copy(update={"reason": f"{verdict.reason} Note that {of_labels.finding}."})
    return verdict.model_copy(update={"guards": checks, "reason": verdict.reason + explain_model_labels(pairs)})


def _check(guard: Guard, folder: EvalFolder, against: str, titles: Mapping[str, str]) -> GuardCheck:
    if guard.suite:
        return check_suite(guard, folder.suite_scores()[guard.suite], against, titles[against])
    return check_guard(guard, read_pairs(folder, against, guard.metric, guard.set), titles[against])


def _checks_of_the_judge(gate: GateConfig, folder: EvalFolder) -> Iterator[GuardCheck]:
    looked_at = {(gate.metric, None), *((guard.metric, guard.set) for guard in gate.guards)}
    for name, scores in [(None, folder.scores()), *folder.set_scores().items()]:
        if scores.verdicts:
            yield from check_verdicts(scores.verdicts, name, decides=("win_rate", name) in looked_at)


def may_ratchet(gate: GateConfig) -> bool:
    """Whether a slightly worse model can pass, so that small losses could add up over many promotions."""
    return gate.policy == "balanced" or gate.min_gain < 0


def compare_with_best(gate: GateConfig, verdict: Verdict, pairs: Pairs, title: str) -> Verdict:
    """A candidate that has passed must also keep up with the best past champion, where the two can be compared."""
    if pairs.has_wording_bias or 0.5**pairs.groups > 1 - gate.confidence:
        return verdict.model_copy(update={"reason": f"{verdict.reason} It cannot be compared with {title}."})
    keeping_up = gate.model_copy(update={"min_gain": min(gate.min_gain, 0.0)})
    against_best = compare_with_rival(keeping_up, pairs, title)
    reason = f"{against_best.reason} {title.capitalize()} is the best past champion."
    return verdict if against_best.passed else verdict.model_copy(update={"passed": False, "reason": reason})


def is_the_better(pairs: Pairs) -> bool:
    """Whether the candidate, on being promoted, also becomes the best champion so far."""
    return not pairs.candidate or pairs.has_wording_bias or (pairs.probability_gains or pairs.gains).gain >= 0


def compare_with_rival(gate: GateConfig, pairs: Pairs, rival_title: str, is_first: bool = False) -> Verdict:
    verdict = Verdict(
        passed=False,
        reason=explain_no_rows(pairs),
        metric=pairs.metric_name,
        policy=gate.policy,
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
    values = dict(zip(("candidate", "rival"), pairs.values, strict=True))
    bounds = {"gain": interval.gain, "gain_low": interval.low, "gain_high": interval.high, "groups": interval.groups}
    verdict = verdict.model_copy(update=values | bounds | {"passed": interval.clears(min_gain), "min_gain": min_gain})
    if gate.policy == "balanced" and interval.has_enough_groups and not verdict.passed:
        passed = _is_ahead(pairs, min_gain) if is_first else _keeps_up(pairs, interval, min_gain)
        reason = explain_balanced(interval, pairs, passed, min_gain, rival_title, is_first)
        return verdict.model_copy(update={"passed": passed, "reason": reason})
    reason, needed = explain_comparison(interval, pairs, min_gain, rival_title)
    return verdict.model_copy(update={"reason": reason, "rows_needed": needed})


def _is_ahead(pairs: Pairs, min_gain: float) -> bool:
    """Being fresher than the base is no merit."""
    return pairs.gain > min_gain and pairs.gains.reaches(min_gain, -_SLACK)


def _keeps_up(pairs: Pairs, interval: Interval, min_gain: float) -> bool:
    min_gain -= _NEGLIGIBLE_LOSS * pairs.loss_unit if pairs.metric.needs == "loss" else 0
    if interval.high < min(min_gain, 0):
        return False
    if chances := pairs.probability_gains:
        lead = 0 if pairs.loses_no_row else _CLEAR_LEAD
        return chances.reaches(min_gain, _SLACK) or pairs.gains.reaches(min_gain + lead, 0)
    return pairs.gains.reaches(min_gain, _SLACK)


class Decision(Verdict):
    outcome: GateOutcome
    promoted: bool
    """Whether this very run changed the champion."""
    version: int | None
    """The version that the candidate is, whenever it became one."""
    compared_with: int | None
    """None for a first model."""
    comparison: str
    """The gate's own reason, which `reason` replaces when the registry or the data had settled the matter."""
    held: bool = False
    """Whether the data has changed so suspiciously that the champion stays until a person has looked."""

    @computed_field  # type: ignore[prop-decorator]
    @property
    def headline(self) -> str:
        return "Held for a person" if self.held else _HEADLINES[self.outcome].format(self.version)

    @property
    def column_titles(self) -> dict[str, str]:
        return {"base": "Base", "champion": f"Version {self.compared_with}", "candidate": "Candidate"}
