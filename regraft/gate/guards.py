"""Limits on other metrics and sets, which block a promotion whatever the gain."""

from regraft.config.schema.evaluation import Guard, metric_name
from regraft.evaluation.metrics import find_metric
from regraft.gate.comparison import Pairs
from regraft.records import Record

# 0.90 - 0.88 is a little more than 0.02 in floating point.
_ROUNDING = 1e-9


class GuardCheck(Record):
    metric: str
    set: str | None
    passed: bool
    rows: int
    finding: str


def check_guard(guard: Guard, pairs: Pairs, rival_title: str) -> GuardCheck:
    """A guard with no rows to go by blocks: it could not have seen what it is there to catch."""
    name = metric_name(guard.metric)
    subject = f"{name} on the set {guard.set}" if guard.set else name
    if guard.max_drop is not None and pairs.has_wording_bias:
        passed, finding = False, f"{subject} cannot be compared, since {rival_title} words its answers differently"
    elif pairs.candidate:
        value = find_metric(guard.metric).value(pairs.candidate)
        broken, kept = _findings(guard, value, -pairs.gain / pairs.unit, rival_title)
        passed, finding = not broken, f"{subject} is {value:.4g}, {' and '.join(broken or kept)}"
    else:
        passed, finding = False, f"{subject} has no rows that both models fit and neither was trained on"
    return GuardCheck(metric=name, set=guard.set, passed=passed, rows=len(pairs.candidate), finding=finding)


def _findings(guard: Guard, value: float, drop: float, rival_title: str) -> tuple[list[str], list[str]]:
    """What is said of the limits that are broken, and of those that are kept."""
    said: dict[bool, list[str]] = {True: [], False: []}
    if guard.floor is not None:
        broken = value < guard.floor - _ROUNDING
        said[broken].append(f"{'under' if broken else 'not under'} the floor of {guard.floor:g}")
    if guard.ceiling is not None:
        broken = value > guard.ceiling + _ROUNDING
        said[broken].append(f"{'over' if broken else 'not over'} the ceiling of {guard.ceiling:g}")
    if guard.max_drop is not None:
        change = f"{drop:.3g} worse than" if drop > _ROUNDING else "no worse than"
        said[drop > guard.max_drop + _ROUNDING].append(f"{change} {rival_title} (max_drop is {guard.max_drop:g})")
    return said[True], said[False]
