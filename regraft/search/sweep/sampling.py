"""Which choices to try next, and which trials to stop. Both follow from the ledger alone, so a sweep can resume."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Any

import optuna
from optuna.distributions import BaseDistribution, CategoricalDistribution, FloatDistribution, IntDistribution
from optuna.trial import FrozenTrial, TrialState

from regraft.config import Config
from regraft.config.choosing import Choices
from regraft.config.searching import SweepConfig
from regraft.config.spaces import Range, Space
from regraft.errors import InputError
from regraft.records import digest
from regraft.search.names import name_of
from regraft.search.trials import Trial

optuna.logging.set_verbosity(optuna.logging.ERROR)

_TRIALS = 20
_RANDOM_BEFORE_TPE, _FINISHED_BEFORE_STOPPING = 5, 3
# Draws that may repeat a trial before the next way of drawing takes over.
_TPE_DRAWS, _RANDOM_DRAWS = 10, 200
_STATES = {"ok": TrialState.COMPLETE, "running": TrialState.RUNNING}


def method_and_count(settings: SweepConfig, space: Space) -> tuple[str, int]:
    count = _TRIALS if settings.trials == "auto" else settings.trials
    method = ("grid" if space.size <= count else "tpe") if settings.method == "auto" else settings.method
    if method != "grid":
        return method, int(min(count, space.size))
    if settings.trials != "auto" and count < (size := len(space.grid())):
        raise InputError(f"The grid has {size} combinations, but sweep.trials is {count}. Use sweep.method: random.")
    return method, len(space.grid())


@dataclass(frozen=True)
class Sampler:
    config: Config
    space: Space
    higher_is_better: bool

    def propose(self, trials: Sequence[Trial]) -> Trial | None:
        """None when the sweep has had its trials, or no valid combination is left."""
        method, count = method_and_count(self.config.sweep, self.space)
        if len(trials) >= count:
            return None
        names = {trial.name for trial in trials}
        drawn = (Trial(name=name_of(choices, self.space), choices=choices) for choices in self._draws(method, trials))
        return next(
            (one for one in drawn if one.name not in names and self.space.admits(one.choices, self.config)), None
        )

    def is_weak(self, trial: Trial, trials: Sequence[Trial]) -> bool:
        """Whether its best score so far is worse than the median of the finished trials at the same check."""
        pruner = optuna.pruners.MedianPruner(n_startup_trials=_FINISHED_BEFORE_STOPPING)
        finished = [other for other in trials if other.status == "ok"]
        return pruner.prune(self._study(finished), self._as_optunas(trial))

    def _draws(self, method: str, trials: Sequence[Trial]) -> Iterator[Choices]:
        seed = int(digest(self.config.seed, len(trials))[:8], 16)
        tpe = optuna.samplers.TPESampler(n_startup_trials=_RANDOM_BEFORE_TPE, seed=seed, constant_liar=True)
        if method != "grid":
            yield from chain(
                self._ask(self._study(trials, tpe), _TPE_DRAWS * (method == "tpe")),
                self._ask(self._study([], optuna.samplers.RandomSampler(seed)), _RANDOM_DRAWS),
            )
        if method == "grid" or self.space.size <= _RANDOM_DRAWS:
            yield from self.space.grid()

    def _ask(self, study: optuna.Study, draws: int) -> Iterator[Choices]:
        for _ in range(draws):
            drawn = study.ask({key: _distribution(axis) for key, axis in self.space.axes.items()}).params
            yield self.space.fixed | {key: _choice(axis, drawn[key]) for key, axis in self.space.axes.items()}

    def _study(self, trials: Sequence[Trial], sampler: optuna.samplers.BaseSampler | None = None) -> optuna.Study:
        study = optuna.create_study(sampler=sampler, direction="maximize" if self.higher_is_better else "minimize")
        study.add_trials(map(self._as_optunas, trials))
        return study

    def _as_optunas(self, trial: Trial) -> FrozenTrial:
        """A failed trial counts as one that was stopped at once, so that TPE keeps away from it."""
        axes, is_ok = self.space.axes, trial.status == "ok"
        return optuna.trial.create_trial(
            state=_STATES.get(trial.status, TrialState.PRUNED),
            params={key: _parameter(axis, trial.choices[key]) for key, axis in axes.items()},
            distributions={key: _distribution(axis) for key, axis in axes.items()},
            value=trial.measured[-1] if is_ok else None,
            intermediate_values=dict(enumerate(trial.measured[:-1] if is_ok else trial.measured)),
        )


def _distribution(axis: list[Any] | Range) -> BaseDistribution:
    if isinstance(axis, list):
        return CategoricalDistribution(range(len(axis)))
    if isinstance(axis.low, int) and isinstance(axis.high, int):
        return IntDistribution(axis.low, axis.high, log=axis.log)
    return FloatDistribution(axis.low, axis.high, log=axis.log)


def _parameter(axis: list[Any] | Range, choice: Any) -> Any:
    return axis.index(choice) if isinstance(axis, list) else choice


def _choice(axis: list[Any] | Range, parameter: Any) -> Any:
    """A drawn fraction gets three digits, which is enough to matter and few enough for a name."""
    if isinstance(axis, list):
        return axis[parameter]
    return parameter if isinstance(parameter, int) else min(max(float(f"{parameter:.3g}"), axis.low), axis.high)
