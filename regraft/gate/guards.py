"""What blocks a promotion whatever the gain: the user's limits, and faults that a better score can hide."""

from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import replace
from itertools import chain
from statistics import fmean

from regraft.config.schema.evaluation import Guard, metric_name
from regraft.evaluation.metrics import BUILT_IN, find_metric
from regraft.evaluation.results import Outcome, SuiteScores, VerdictCounts
from regraft.evaluation.slices import by_value
from regraft.gate.comparison import ONE_RIGHT_ANSWER, Pairs, with_commonest_answer
from regraft.records import Record
from regraft.redaction import quoted

# 0.90 - 0.88 is a little more than 0.02 in floating point.
_ROUNDING = 1e-9
_MOST_BROKEN_AT_FIRST, _MOST_BROKEN_BEYOND_THE_CHAMPION = 0.5, 0.25
_RECALL_DROP_TO_MENTION = 0.5
# Among many labels with few rows each, some lose one or two by chance.
_ROWS_TO_MENTION, _ROWS_TO_BLOCK = 2, 3
_LABELS_NAMED = 3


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
    elif pairs.candidate and guard.worst_of:
        passed, finding = _check_worst(guard, guard.worst_of, pairs, rival_title)
        finding = f"{subject} {finding}"
    elif pairs.candidate:
        value = find_metric(guard.metric).value(pairs.candidate)
        broken, kept = _findings(guard, value, -pairs.gain / pairs.unit, rival_title)
        passed, finding = not broken, f"{subject} is {value:.4g}, {' and '.join(broken or kept)}"
    else:
        passed, finding = False, f"{subject} has no rows that both models fit and neither was trained on"
    return GuardCheck(metric=name, set=guard.set, passed=passed, rows=len(pairs.candidate), finding=finding)


def _check_worst(guard: Guard, column: str, pairs: Pairs, rival_title: str) -> tuple[bool, str]:
    """The worst value is the one that is furthest beyond a limit, or nearest to one."""
    rivals, slices = {row.row_id: row for row in pairs.rival}, by_value(pairs.candidate, column)
    figures = {}
    for name, rows in slices.items():
        if len(rows) >= guard.min_rows:
            own = replace(pairs, candidate=rows, rival=[rivals[row.row_id] for row in rows])
            figures[name] = find_metric(guard.metric).value(rows), -own.gain / own.unit
    if not figures:
        return False, f"has no value of {column} with {guard.min_rows:,} rows (see min_rows)"
    worst = max(figures, key=lambda name: _excess(guard, *figures[name]))
    broken, kept = _findings(guard, *figures[worst], rival_title)
    where = f"where {column} is {quoted(worst)} ({len(slices[worst]):,} rows; the worst of {len(figures):,} values)"
    return not broken, f"is {figures[worst][0]:.4g} {where}, {' and '.join(broken or kept)}"


def _excess(guard: Guard, value: float, drop: float) -> float:
    limits = [(guard.floor, value, -1), (guard.ceiling, value, 1), (guard.max_drop, drop, 1)]
    return max(sign * (figure - limit) for limit, figure, sign in limits if limit is not None)


def check_suite(guard: Guard, scores: Mapping[str, SuiteScores], rival: str, rival_title: str) -> GuardCheck:
    """`scores` are by role. The two models are paired by sample."""
    subject, sign = f"{guard.metric} on {guard.suite}", -1 if guard.metric in scores["candidate"].lower_is_better else 1
    ours, theirs = (
        scores[role].samples.get(guard.metric, {}) if role in scores else {} for role in ("candidate", rival)
    )
    if gains := [sign * (ours[sample] - theirs[sample]) for sample in ours if sample in theirs]:
        broken, kept = _findings(guard, value := fmean(ours.values()), -fmean(gains), rival_title)
        worse, better = sum(gain < 0 for gain in gains), sum(gain > 0 for gain in gains)
        samples = f"of {len(gains):,} samples, {worse:,} are worse and {better:,} better"
        passed, finding = not broken, f"{subject} is {value:.4g}, {' and '.join(broken or kept)}: {samples}"
    else:
        passed, finding = False, f"{subject} has no sample that {rival_title} has a score for too"
    return GuardCheck(metric=guard.metric, set=guard.suite, passed=passed, rows=len(gains), finding=finding)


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


def check_verdicts(counts: VerdictCounts, set_name: str | None, decides: bool) -> Iterator[GuardCheck]:
    """A row on which the judge cannot be understood counts as a tie, and ties can pass the gate.

    `decides` is whether the gate or a guard looks at `win_rate` on these rows.
    """
    where, limit = f" of the set {set_name}" if set_name else "", counts.max_unreadable
    finding = f"the judge's verdict cannot be read on {counts.unreadable:,} of {counts.asked:,} rows{where}"
    passed = counts.unreadable <= limit * counts.asked + _ROUNDING
    finding += f" (evaluate.judge.max_unreadable is {limit:g})"
    yield GuardCheck(metric="unreadable_verdicts", set=set_name, passed=passed, rows=counts.asked, finding=finding)
    if counts.compared and decides:
        biased, rows = counts.follow_the_order, counts.compared
        finding = (
            f"the judge chose by the answers' order on {biased:,} of {rows:,} rows{where} (at most half may be so)"
        )
        yield GuardCheck(metric="position_bias", set=set_name, passed=2 * biased <= rows, rows=rows, finding=finding)


def check_commonest_answer(pairs: Pairs) -> GuardCheck | None:
    """For a first model. A base that cannot write any label scores 0, so beating it shows nothing."""
    if pairs.asked_metric not in ONE_RIGHT_ANSWER or not pairs.candidate:
        return None
    ((answer, count),) = Counter(row.reference.strip() for row in pairs.candidate).most_common(1)
    floor = pairs.metric.value(with_commonest_answer(pairs.candidate, pairs.asked_metric))
    if count < 2 or (value := pairs.metric.value(pairs.candidate)) > floor + _ROUNDING:
        return None
    finding = f"{pairs.metric_name} is {value:.4g}, and always giving the commonest answer, {quoted(answer)}, scores"
    return _found(pairs, pairs.metric_name, False, f"{finding} {floor:.4g}")


def check_answers_end(pairs: Pairs, champion_title: str | None) -> GuardCheck | None:
    """A loss is measured along the reference, so it cannot see that a model's own answers are empty or endless."""
    if pairs.metric.needs != "loss" or not _has_answers(pairs):
        return None
    ours, theirs = (fmean(map(_is_broken, rows)) for rows in (pairs.candidate, pairs.rival))
    if ours <= (theirs + _MOST_BROKEN_BEYOND_THE_CHAMPION if champion_title else _MOST_BROKEN_AT_FIRST):
        return None
    against = f", against {theirs:.0%} of those of {champion_title}" if champion_title else ""
    return _found(pairs, "broken_answers", False, f"{ours:.0%} of its answers are empty or never end{against}")


def _has_answers(pairs: Pairs) -> bool:
    """They are generated only if some metric needs them, as a user's own always does."""
    names = pairs.candidate[0].scores if pairs.candidate else {}
    return any(name not in BUILT_IN or BUILT_IN[name].needs == "answers" for name in names)


def _is_broken(row: Outcome) -> bool:
    """An answer that is cut off before it is as long as the reference may yet have ended."""
    if row.cut_short and row.prediction.strip():
        return len(row.thinking + row.prediction) > len(row.reference)
    return bool(row.reference.strip()) and not (row.prediction.strip() or row.thinking)


def check_recall(pairs: Pairs, max_drop: float | None) -> GuardCheck | None:
    """A rare label can be lost altogether while the score rises. Without `max_drop`, that is only mentioned."""
    field = "choice" if pairs.metric.needs == "choices" else "prediction"
    if field == "prediction" and not _has_answers(pairs):
        return None
    labels = [row.labels_in(row.reference) for row in pairs.candidate]
    rows = Counter(chain(*labels))
    ours, theirs = (_hits(labels, own, field) for own in (pairs.candidate, pairs.rival))
    lost = theirs - ours
    drops = {label: count / rows[label] for label, count in lost.most_common() if count >= _ROWS_TO_MENTION}
    limit = 1.0 if max_drop is None else max_drop + _ROUNDING
    blocking = [label for label, drop in drops.items() if drop > limit and lost[label] >= _ROWS_TO_BLOCK]
    if not (named := blocking or [label for label, drop in drops.items() if drop >= _RECALL_DROP_TO_MENTION]):
        return None
    falls = (
        f"the recall of {quoted(label)} fell from {theirs[label] / rows[label]:.0%} to {ours[label] / rows[label]:.0%} "
        f"on {rows[label]:,} rows"
        for label in named[:_LABELS_NAMED]
    )
    more = f", and so did that of {len(named) - _LABELS_NAMED:,} more" if len(named) > _LABELS_NAMED else ""
    setting = f" (gate.max_recall_drop is {max_drop:g})" if blocking else ""
    return _found(pairs, "recall", not blocking, ", ".join(falls) + more + setting)


def _hits(labels: list[list[str]], rows: list[Outcome], field: str) -> Counter[str]:
    """Each model is held to its own wording of a label."""
    hits: Counter[str] = Counter()
    for wanted, row in zip(labels, rows, strict=True):
        answer = getattr(row, field)
        is_right = answer.strip() == row.reference.strip()
        hits.update(label for label in wanted if is_right or (row.has_label_lists and label in row.labels_in(answer)))
    return hits


def _found(pairs: Pairs, metric: str, passed: bool, finding: str) -> GuardCheck:
    return GuardCheck(metric=metric, set=None, passed=passed, rows=len(pairs.candidate), finding=finding)
