"""What a sweep's trials share, which choices to try next, and which trials to stop early.

None of it comes from the evaluation rows. The choices follow from the recorded trials alone, so a sweep can resume.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import chain
from typing import Any

import optuna
from optuna.distributions import BaseDistribution, CategoricalDistribution, FloatDistribution, IntDistribution
from optuna.trial import FrozenTrial, TrialState

from regraft.config import Config
from regraft.config.schema import TASK_SECTIONS
from regraft.config.schema.training import SweepConfig
from regraft.config.search_space import Choices, Range, Space, sweep_space, with_choices
from regraft.data.chat import read_chat_template
from regraft.data.row_ids import rows_digest
from regraft.data.sources import DataFiles
from regraft.data.split import Grouper, split_alike, split_for_validation
from regraft.errors import InputError
from regraft.evaluation.eval_sets import EvalSet
from regraft.models.base import pin_base
from regraft.objectives.interface import Objective
from regraft.objectives.registry import resolve_objective
from regraft.records import digest
from regraft.registry.parents import find_parents, parents_in_a_request
from regraft.runs.current_rows import CurrentFiles
from regraft.runs.identity import eval_set_digest, settings_digest
from regraft.runs.run import Run
from regraft.runs.validation import RunInputs
from regraft.search.trials import Search, Trial, name_of

_TRIALS = 20
_RANDOM_BEFORE_TPE, _FINISHED_BEFORE_STOPPING = 5, 3
# Draws that may repeat a trial before the next way of drawing takes over.
_TPE_DRAWS, _RANDOM_DRAWS = 10, 200
_STATES = {"ok": TrialState.COMPLETE, "running": TrialState.RUNNING}
_WITHOUT_JUDGING: Choices = {
    "evaluate.sets": {},
    "evaluate.suites": [],
    "evaluate.slices": [],
    "evaluate.templates": {},
    "evaluate.template": None,
    "evaluate.metrics": [],
    "gate.guards": [],
    "data.eval": None,
}
_OF_READING, _LENGTH = ("task", "data"), "data.max_length"
_OF_THE_TOKENS = ("model.base", "model.revision", "model.new_tokens", "task", "data.completion", "data.text")


optuna.logging.set_verbosity(optuna.logging.ERROR)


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


@dataclass(frozen=True)
class Sweep:
    config: Config
    """With the sweep's metric as its only one."""
    space: Space
    files: DataFiles
    """With the validation rows as the held-out ones."""
    request: str
    """A digest under which MLflow remembers the parents, so that a sweep's own winner does not start another."""

    @cached_property
    def reference(self) -> Run:
        """It is not trained, but all trials are scored on its evaluation set."""
        return self.run_with({})

    @property
    def eval_set(self) -> EvalSet:
        return self.reference.eval_sets[0]

    @property
    def metric(self) -> str:
        return self.reference.config.gate.metric

    @cached_property
    def search(self) -> Search:
        config, varied = self.config, [self.config, *self.space.configs(self.config)]
        settings = config.sweep.model_dump(include={"space", "stop_early"})
        # What is "auto" comes to another value with other choices, so the stated settings count too.
        stated = config.train.model_dump(include={"epochs", "max_steps", "lr"})
        # A choice may name a model or a file whose content changes.
        bases = {pin_base(model).revision for model in {digest(one.model): one.model for one in varied}.values()}
        templates = {read_chat_template(one.data.chat_template) or "" for one in varied}
        trials = self.reference.id, rows_digest(self.files.train), stated, settings, sorted(bases), sorted(templates)
        return Search(model=config.name, kind="sweep", key=digest(trials, eval_set_digest(self.eval_set), self.metric))

    def run_with(self, choices: Choices) -> Run:
        return self.inputs_for(with_choices(self.config, choices, "sweep.space"), self.files).run

    def inputs_for(self, config: Config, files: DataFiles) -> RunInputs:
        in_full = config.retrain.model_copy(update={"incremental": False})
        inputs = RunInputs(config.model_copy(update={"retrain": in_full}), files)
        if config.lora.parents:
            inputs.parents = find_parents(config.name, config.lora, self.request, inputs.base)
        return inputs


def plan_sweep(config: Config) -> Sweep:
    """Finds bad input before any trial, also what would stop the winner's run, such as a broken evaluation file."""
    space = sweep_space(config)
    method_and_count(config.sweep, space)
    metric = {"gate.metric": config.sweep.metric} if config.sweep.metric else {}
    own = with_choices(config, _shared_choices(space) | _WITHOUT_JUDGING | metric, "sweep.space")
    files = CurrentFiles(config)
    objective = _require_one_objective(own, space, files)
    winners = with_choices(config, _shared_choices(space))
    if objective.has_a_teacher:
        RunInputs(winners, files).dry_run.validate()
    if not files.held_out:
        _require_one_split(space.within(*_OF_READING).configs(own), objective, files)
    fraction, task = own.sweep.validation_fraction, [own.task, type(objective).__name__]
    fit, validation = split_for_validation(
        own.data, RunInputs(own, files).split_files, _grouper(own, objective, files), fraction, task
    )
    settings = settings_digest(own, pin_base(own.model), parents_in_a_request(own.name, own.lora))
    request = digest(rows_digest(fit + validation), settings, own.sweep.space)
    sweep = Sweep(own, space, files.with_split(fit, validation), request)
    _require_one_measure(sweep)
    sweep.inputs_for(winners, files).validate()
    return sweep


def _grouper(config: Config, objective: Objective, files: DataFiles) -> Grouper:
    return Grouper(objective.row_layout(config, files.first_row()), config.data.group_by)


def _shared_choices(space: Space) -> Choices:
    """Those that say how rows are read. The evaluation set has room for the longest rows that any trial takes."""
    lengths = [choices[_LENGTH] for choices in space.within(_LENGTH).variations()]
    return space.within(*_OF_READING).first | ({_LENGTH: max(lengths)} if lengths else {})


def _require_one_objective(config: Config, space: Space, files: DataFiles) -> Objective:
    configs = [config, *space.within("task", *TASK_SECTIONS).configs(config)]
    objective, *others = {resolve_objective(one, lambda: files.first_row().fields) for one in configs}
    if others:
        raise InputError("sweep.space: its choices lead to different objectives. Set task in the config.")
    return objective


def _require_one_split(configs: list[Config], objective: Objective, files: DataFiles) -> None:
    """Otherwise the winner could be evaluated on rows that chose it."""
    if not split_alike([_grouper(config, objective, files) for config in configs], files.train):
        raise InputError(
            "sweep.space: its templates would hold out different rows. "
            "Set data.eval, or data.group_by to a column that tells the rows apart."
        )


def _require_one_measure(sweep: Sweep) -> None:
    is_by_token = sweep.metric in ("loss", "perplexity") and sweep.reference.objective.has_token_loss
    for key in sweep.space.within(*_OF_THE_TOKENS).axes if is_by_token else ():
        raise InputError(
            f"sweep.space: with another {key}, the {sweep.metric} is over other tokens. "
            "Set sweep.metric to one of the answers, such as exact_match, or to loss_per_byte."
        )
