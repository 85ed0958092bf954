"""Which settings to measure next: from the best guess, one change at a time, and the close leaders twice."""

import math
from collections.abc import Sequence
from itertools import chain
from statistics import fmean

from regraft.search.engine.candidates import CHECKPOINTING, TOKENS, Candidate
from regraft.search.trials import Trial, best_of

_CLOSE, _MOST_LEADERS, _MEASUREMENTS = 0.95, 3, 2


def speed_of(trial: Trial) -> float:
    return fmean(trial.measured)


class Climb:
    def __init__(self, candidates: Sequence[Candidate], trials: Sequence[Trial]) -> None:
        """`candidates` are in the order of their promise."""
        by_name = {trial.name: trial for trial in trials}
        self._tried = [(one, by_name[one.name]) for one in candidates if one.name in by_name]
        self._untried = [one for one in candidates if one.name not in by_name]
        self._broken = [one for one, trial in self._tried if trial.has_failed and trial.status != "out_of_memory"]
        self._working = [one for one, trial in self._tried if trial.status == "ok"]
        self._too_large = [one for one, trial in self._tried if trial.status == "out_of_memory"]
        self._hopeful = [one for one in self._untried if not self._must_run_out(one)]
        fastest = best_of([trial for _, trial in self._tried], speed_of)
        self._leader = next((one for one, trial in self._tried if trial is fastest), None)

    def next_new(self, exhaustive: bool) -> Candidate | None:
        if exhaustive:
            return next(iter(self._untried), None)
        if self._leader is None:  # What broke one trial would break those that are like it.
            return min(self._hopeful, key=lambda one: (self._risk(one), -self._distance_from_broken(one)), default=None)
        return next(chain(self._other_sizes(self._leader), self._other_values(self._leader)), None)

    def next_again(self) -> Candidate | None:
        ranked = sorted((pair for pair in self._tried if pair[1].status == "ok"), key=lambda pair: -speed_of(pair[1]))
        close = [pair for pair in ranked[:_MOST_LEADERS] if speed_of(pair[1]) >= _CLOSE * speed_of(ranked[0][1])]
        return next((one for one, trial in close if len(close) > 1 and len(trial.measured) < _MEASUREMENTS), None)

    def _must_run_out(self, candidate: Candidate) -> bool:
        """Across stages the estimate is less sure, so only micro-batch and checkpointing may differ."""
        return any(
            _differences(candidate, one) <= {TOKENS, CHECKPOINTING} and candidate.estimate.memory >= one.estimate.memory
            for one in self._too_large
        )

    def _risk(self, candidate: Candidate) -> float:
        """By how much its estimate exceeds what has proved too much."""
        too_much = min((one.estimate.memory for one in self._too_large), default=math.inf)
        return max(0, candidate.estimate.memory - too_much + 1)

    def _distance_from_broken(self, candidate: Candidate) -> int:
        return min((len(_differences(candidate, one) - {TOKENS}) for one in self._broken), default=0)

    def _other_sizes(self, leader: Candidate) -> list[Candidate]:
        """The next larger and the next smaller, unless they have had their trial."""
        line = self._line_of(leader)
        at = line.index(leader)
        return [one for one in (*line[at + 1 : at + 2], *line[:at][-1:]) if one in self._hopeful]

    def _line_of(self, candidate: Candidate) -> list[Candidate]:
        """All that differ only in their micro-batch and have not failed, the smallest first."""
        alike = (one for one in (*self._working, *self._hopeful) if _differences(one, candidate) <= {TOKENS})
        return sorted(alike, key=lambda one: (one.choices.get(TOKENS) == "auto", one.estimate.sizes[0]))

    def _other_values(self, leader: Candidate) -> list[Candidate]:
        """Those with a value that no working trial has had, and with the rest as near to the leader's as can be."""
        # A leader whose micro-batch is as large as fits may be beaten by settings that make room for a larger one.
        keeps_size = self._line_of(leader)[-1] is not leader
        suspects = list(filter(None, map(self._unproven, self._broken)))

        def distance(one: Candidate) -> tuple[int, float, bool]:
            differences = _differences(one, leader)
            return len(differences - {TOKENS}), self._risk(one), keeps_size and TOKENS in differences

        fresh = ((one, self._unproven(one)) for one in self._hopeful)
        return sorted((one for one, new in fresh if new and not any(map(new.issuperset, suspects))), key=distance)

    def _unproven(self, candidate: Candidate) -> set[str]:
        return _values(candidate).difference(*map(_values, self._working))


def _values(candidate: Candidate) -> set[str]:
    return {f"{key}={value}" for key, value in candidate.choices.items() if key != TOKENS}


def _differences(one: Candidate, other: Candidate) -> set[str]:
    return {key for key, value in one.choices.items() if other.choices[key] != value}
