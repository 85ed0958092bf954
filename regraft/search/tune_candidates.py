"""The engine settings that are worth a trial, and their order: the best guess, then one change at a time."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain
from statistics import fmean
from typing import Any

from regraft.config import Config
from regraft.config.search_space import DEEPSPEED, SWITCHES, Choices, Space, tune_space, with_choices, without_lists
from regraft.errors import InputError
from regraft.records import digest
from regraft.runs.run import Run
from regraft.search.memory_estimate import Estimate
from regraft.search.trials import Trial, best_of, name_of
from regraft.training.engine_setup import EngineSetup, idle_offload, is_stage_open, make_setup
from regraft.training.launch import MemorySurvey
from regraft.training.memory import MOST_TOKENS

TOKENS, CHECKPOINTING, ZERO = "train.micro_batch_tokens", "train.activation_checkpointing", "train.zero"
STAGE = f"{DEEPSPEED}.zero_optimization.stage"
_SIZES, _SMALLEST = 5, 32
_BUCKETS = {"reduce_bucket_size": 5_000_000, "stage3_prefetch_bucket_size": 500_000_000}
# The estimate can be this much too high, so what is just over gets its chance.
_MOST_MEMORY_SHARE = 1.15
_CLOSE, _MOST_LEADERS, _MEASUREMENTS = 0.95, 3, 2


@dataclass(frozen=True)
class Candidate:
    name: str
    choices: Choices
    estimate: Estimate


def configured(config: Config, choices: Choices) -> Config:
    """The stage has two keys, and a choice of one holds for both."""
    stages = [choices[key] for key in (ZERO, STAGE) if key in choices]
    both = {ZERO: "auto" if stages[0] is None else stages[0], STAGE: stages[-1]} if stages else {}
    return with_choices(without_lists(config), choices | both, "tune.space")


def setup_with(run: Run, choices: Choices) -> EngineSetup:
    return make_setup(configured(run.config, choices).train, run.plan, bool(run.config.model.quantization))


def setup_to_survey(run: Run) -> EngineSetup:
    """What the space chooses is left to regraft, which shards a base that would not fit otherwise."""
    space = tune_space(run.config)
    left_open = {key: None if key.startswith(DEEPSPEED) else "auto" for key in space.axes if key not in SWITCHES}
    return setup_with(run, space.fixed | left_open)


def default_space(run: Run, survey: MemorySurvey) -> Space:
    """What the config leaves on "auto", as far as it can matter on this hardware."""
    train, on_gpu, is_alone = run.config.train, survey.device_type == "cuda", run.setup.ranks == 1
    axes: dict[str, Any] = {}
    if is_stage_open(train) and (on_gpu or not is_alone):
        axes[ZERO] = [0, 2, 3] if is_alone else [0, 1, 2, 3]
    if train.micro_batch_tokens == "auto":
        axes[TOKENS] = ["auto"] * run.objective.caches_gradients + _sizes(survey, run.setup.ranks)
    if train.activation_checkpointing == "auto":
        axes[CHECKPOINTING] = [False, True]
    if train.compile == "auto" and on_gpu:
        axes["train.compile"] = [False, True]
    offloads = {offload: {"device": "cpu", "pin_memory": True} for offload in ("offload_optimizer", "offload_param")}
    stated = (train.deepspeed or {}).get("zero_optimization") or {}
    for name, value in ((offloads if on_gpu else {}) | ({} if is_alone else _BUCKETS)).items():
        if stated.get(name) in (None, "auto"):
            axes[f"{DEEPSPEED}.zero_optimization.{name}"] = [None, value]
    if not axes:
        raise InputError("The config leaves nothing to tune. Put engine settings back on auto, or set tune.space.")
    return Space("tune.space", axes, {})


def _sizes(survey: MemorySurvey, ranks: int) -> list[int]:
    """Powers of two, up to one that holds a process's share of a step."""
    whole = 1 << (max(survey.step_tokens // ranks, 2 * _SMALLEST) - 1).bit_length()
    largest = min(whole, 4 * MOST_TOKENS[survey.device_type])
    return [size for halvings in reversed(range(_SIZES)) if (size := largest >> halvings) >= _SMALLEST]


def expand(run: Run, space: Space, survey: MemorySurvey) -> tuple[list[Candidate], dict[str, str]]:
    """Returns those that are left, and by name why each of the others is not."""
    kept: dict[str, Candidate] = {}
    pruned: dict[str, str] = {}
    for choices in space.grid():
        name = name_of(choices, space)
        try:
            estimate = Estimate(survey, _valid_setup(run, choices))
        except InputError as error:
            pruned[name] = f"Invalid: {error}"
            continue
        if estimate.memory_share > _MOST_MEMORY_SHARE and not run.config.tune.exhaustive:
            needed, available = estimate.memory / 2**30, survey.available / 2**30
            pruned[name] = f"Too large: it needs about {needed:.1f} GiB of memory; {available:.1f} GiB is available."
        elif (twin := kept.setdefault(_effect(estimate), Candidate(name, choices, estimate))).name != name:
            pruned[name] = f"The same as {twin.name}."
    return sorted(kept.values(), key=_promise), pruned


def _valid_setup(run: Run, choices: Choices) -> EngineSetup:
    if problem := idle_offload(configured(run.config, choices).train):
        raise InputError(problem)
    return setup_with(run, choices)


def _effect(estimate: Estimate) -> str:
    """A digest that is equal for settings which do the same work."""
    setup, survey, (tokens, checkpointing) = estimate.setup, estimate.survey, estimate.sizes
    idle = {0: ("",), 3: ("allgather_", "reduce_scatter")}.get(setup.zero, ("stage3_", "sub_group_size"))
    zero = {key: value for key, value in setup.deepspeed["zero_optimization"].items() if not key.startswith(idle)}
    # Without chunks each label's logits count as a token of their own, and the plain path pads.
    whole_step = survey.step_tokens + survey.step_labels * (setup.zero == 3 or not survey.chunked_logits)
    size = "auto" if setup.micro_batch_tokens == "auto" else min(tokens, whole_step) if setup.fast_path else tokens
    has_graphs = setup.cuda_graphs and survey.device_type == "cuda" and not checkpointing
    path = setup.fast_path and ("fast", setup.zero < 3 and (setup.compile, has_graphs))
    return digest(setup.zero, zero, "nvme" in str(zero) and setup.deepspeed.get("aio"), size, checkpointing, path)


def _promise(candidate: Candidate) -> tuple[bool, float, int]:
    estimate = candidate.estimate
    return estimate.memory_share > 1, estimate.time, estimate.memory


def speed_of(trial: Trial) -> float:
    return fmean(trial.measured)


class HillClimb:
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
