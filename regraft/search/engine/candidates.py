"""The engine settings that are worth a trial: valid, distinct and likely to fit, the best guess first."""

from dataclasses import dataclass
from typing import Any

from regraft.config import Config
from regraft.config.choosing import Choices, with_choices
from regraft.config.spaces import DEEPSPEED, Space, tune_space, without_lists
from regraft.errors import InputError
from regraft.records import digest
from regraft.runs.run import Run
from regraft.search.engine.estimate import Estimate
from regraft.search.names import name_of
from regraft.training.deepspeed_config import idle_offload, is_stage_open
from regraft.training.measures import Survey
from regraft.training.setup import Setup, make_setup
from regraft.training.sizing import MOST_TOKENS

TOKENS, CHECKPOINTING, ZERO = "train.micro_batch_tokens", "train.activation_checkpointing", "train.zero"
STAGE = f"{DEEPSPEED}.zero_optimization.stage"

_SIZES, _SMALLEST = 5, 32
_BUCKETS = {"reduce_bucket_size": 5_000_000, "stage3_prefetch_bucket_size": 500_000_000}
# The estimate can be this much too high, so what is just over gets its chance.
_MOST_SHARE_OF_ROOM = 1.15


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


def setup_with(run: Run, choices: Choices) -> Setup:
    return make_setup(configured(run.config, choices).train, run.plan, bool(run.config.model.quantization))


def setup_to_survey(run: Run) -> Setup:
    """What the space chooses is left to regraft, which shards a base that would not fit otherwise."""
    space = tune_space(run.config)
    left_open = {key: None if key.startswith(DEEPSPEED) else "auto" for key in space.axes if key != "train.fast_path"}
    return setup_with(run, space.fixed | left_open)


def default_space(run: Run, survey: Survey) -> Space:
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


def _sizes(survey: Survey, ranks: int) -> list[int]:
    """Powers of two, up to one that holds a rank's share of a step."""
    whole = 1 << (max(survey.step_tokens // ranks, 2 * _SMALLEST) - 1).bit_length()
    largest = min(whole, 4 * MOST_TOKENS[survey.device_type])
    return [size for halvings in reversed(range(_SIZES)) if (size := largest >> halvings) >= _SMALLEST]


def expand(run: Run, space: Space, survey: Survey) -> tuple[list[Candidate], dict[str, str]]:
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
        if estimate.share_of_room > _MOST_SHARE_OF_ROOM and not run.config.tune.exhaustive:
            pruned[name] = f"Too large: it needs about {estimate.memory / 2**30:.1f} GiB of {survey.room / 2**30:.1f}."
        elif (twin := kept.setdefault(_effect(estimate), Candidate(name, choices, estimate))).name != name:
            pruned[name] = f"The same as {twin.name}."
    return sorted(kept.values(), key=_promise), pruned


def _valid_setup(run: Run, choices: Choices) -> Setup:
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
    path = setup.fast_path and ("fast", setup.zero < 3 and setup.compile)
    return digest(setup.zero, zero, "nvme" in str(zero) and setup.deepspeed.get("aio"), size, checkpointing, path)


def _promise(candidate: Candidate) -> tuple[bool, float, int]:
    estimate = candidate.estimate
    return estimate.share_of_room > 1, estimate.time, estimate.memory
