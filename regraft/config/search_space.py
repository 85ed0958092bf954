"""What a search may choose from, and how a trial's choices are laid over a config."""

import json
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from itertools import product
from pathlib import Path
from typing import Any, Self

from pydantic import ValidationError, model_validator

from regraft.config import keys
from regraft.config.loading import explain, refuse_secrets
from regraft.config.overrides import Setting
from regraft.config.schema import TASK_SECTIONS, Config
from regraft.config.schema.types import Section
from regraft.config.yaml_text import from_json
from regraft.errors import InputError

Choices = dict[str, Any]
"""Values by dotted key, as they were written: text from the environment is still its `${NAME}`."""
DEEPSPEED = "train.deepspeed"
ENGINE_KEYS = ("train.zero", "train.micro_batch_tokens", "train.activation_checkpointing", "train.compile")
SWITCHES = ("train.fast_path", "train.cuda_graphs")
"""They are on unless they are switched off, and have no "auto"."""
_ENGINE_SECTIONS = (f"{DEEPSPEED}.zero_optimization", f"{DEEPSPEED}.aio")
_OF_SPEED = (*ENGINE_KEYS, *SWITCHES, *_ENGINE_SECTIONS)
_LOSSY = ("zero_quantized", "zeropp_loco", "zenflow")
_OF_ROWS = (
    *(
        "data.train",
        "data.eval",
        "data.corpus",
        "data.encoding",
        "data.eval_fraction",
        "data.group_by",
        "data.split_by_date",
    ),
    *("lora.continue_from", "lora.stack_on"),
    *("distill.teacher", "distill.context", "distill.max_new_tokens", "distill.labels", "distill.url", "document"),
)
_OF_THE_MODEL = (
    "seed",
    "task",
    "model",
    "data",
    *TASK_SECTIONS,
    "distill.answer_weight",
    "distill.top_k",
    "lora",
    "train",
)
_OF_RUNNING = (
    *(*_OF_SPEED, DEEPSPEED, "train.tune", "train.ranks", "train.hostfile", "model.trust_remote_code"),
    *("train.save_every", "train.save_every_minutes", "train.keep_checkpoints", "train.stall_minutes"),
)
_EXAMPLES = {"tune": "train.micro_batch_tokens: [512, 2048]", "sweep": "train.lr: [1e-4, 1e-3]"}
_MOST_COMBINATIONS = 10_000


class ConflictError(InputError):
    """Each value is valid, but not together with the others."""


def with_choices(config: Config, choices: Mapping[str, Any], origin: str = "a trial") -> Config:
    leaves = (leaf for key, value in choices.items() for leaf in _leaves(keys.from_dotted(key), from_json(value)))
    settings = [Setting(key, value, origin, Path()) for key, value in leaves]
    content, references = config.model_dump(exclude_unset=True), dict(config._references)
    for setting in settings:
        content = laid_over(content, nested(setting.key, setting.value))
        references = {key: text for key, text in references.items() if not keys.overlap(key, setting.key)}
        if setting.written != setting.value:
            references[setting.key] = json.loads(json.dumps(setting.written))
    try:
        chosen = Config.model_validate(content)
    except ValidationError as error:
        own = [found for found in error.errors() if not keys.is_section(tuple(map(str, found["loc"])))]
        raise (InputError if own else ConflictError)(explain(own or error.errors(), settings)) from None
    chosen._references = references
    return chosen


def _leaves(key: keys.Key, value: Any) -> Iterator[tuple[keys.Key, Any]]:
    if not (isinstance(value, dict) and value):
        yield key, value
        return
    for name, item in value.items():
        yield from _leaves((*key, name), item)


def nested(key: keys.Key, value: Any) -> Any:
    return {key[0]: nested(key[1:], value)} if key else value


def laid_over(lower: Any, upper: Any) -> Any:
    if not (isinstance(lower, dict) and isinstance(upper, dict) and upper):
        return upper
    return lower | {name: laid_over(lower.get(name), item) for name, item in upper.items()}


class Range(Section):
    low: int | float
    high: int | float
    log: bool = False

    @model_validator(mode="after")
    def _rises(self) -> Self:
        if self.low >= self.high or (self.log and self.low <= 0):
            raise ValueError
        return self


@dataclass(frozen=True)
class Space:
    section: str
    """The config key that gives it, for messages."""
    axes: dict[str, list[Any] | Range]
    fixed: Choices

    @property
    def lists(self) -> dict[str, list[Any]]:
        return {key: axis for key, axis in self.axes.items() if isinstance(axis, list)}

    @property
    def size(self) -> float:
        return math.prod(len(axis) if isinstance(axis, list) else math.inf for axis in self.axes.values())

    @property
    def first(self) -> Choices:
        return self.fixed | {key: _ends(axis)[0] for key, axis in self.axes.items()}

    def grid(self) -> list[Choices]:
        """In the order in which the space was written, with the last axis changing fastest."""
        if ranges := [key for key in self.axes if key not in self.lists]:
            raise InputError(f"{self.section}: {ranges[0]} is a range, which makes no grid. List its values.")
        if self.size > _MOST_COMBINATIONS:
            raise InputError(
                f"{self.section} has {self.size:,} combinations, and the limit is {_MOST_COMBINATIONS:,}. List fewer."
            )
        return [self.fixed | dict(zip(self.axes, values, strict=True)) for values in product(*self.lists.values())]

    def admits(self, choices: Choices, config: Config) -> bool:
        return self.conflict_in(choices, config) is None

    def conflict_in(self, choices: Choices, config: Config) -> str | None:
        """A value that is wrong by itself is an error. A conflict between values only rules out their combination."""
        try:
            with_choices(config, choices, self.section)
        except ConflictError as error:
            return str(error)
        return None

    def within(self, *sections: str) -> "Space":
        """With only the axes of these keys and sections."""
        return replace(self, axes={key: axis for key, axis in self.axes.items() if _is_under(key, sections)})

    def configs(self, config: Config) -> list[Config]:
        """One for each of the variations that is valid."""
        return [with_choices(config, choices) for choices in self.variations() if self.admits(choices, config)]

    def variations(self) -> Iterator[Choices]:
        """Each choice and each end of a range once, beside the first of every other axis."""
        return (self.first | {key: value} for key, axis in self.axes.items() for value in _ends(axis))


def tune_space(config: Config) -> Space:
    """With no axes if the config leaves the space to regraft."""
    listed = _lists_in(_with_references(config, "train", "deepspeed"))
    space = _space_of("tune.space", listed | _with_references(config, "tune", "space"))
    for key in [*space.fixed, *space.axes]:
        if not _is_under(key, _OF_SPEED) or any(word in f"{key}{space.axes.get(key)}" for word in _LOSSY):
            raise InputError(
                f"tune.space: {key} is not among the settings that change only speed: {', '.join(_OF_SPEED)}. "
                "Remove it. 'regraft sweep' searches those that change the model."
            )
    space.grid()
    return _checked(space, config) if space.axes or space.fixed else space


def sweep_space(config: Config) -> Space:
    space = _space_of("sweep.space", _with_references(config, "sweep", "space"))
    for key in [*space.fixed, *space.axes]:
        if _is_under(key, _OF_ROWS):
            raise InputError(f"sweep.space: {key} would change the rows on which trials are compared. Remove it.")
        if _is_under(key, _OF_RUNNING) or not _is_under(key, _OF_THE_MODEL):
            hint = " 'regraft tune' searches for speed." * _is_under(key, _OF_SPEED)
            raise InputError(f"sweep.space: {key} does not change the model. Remove it.{hint}")
    return _checked(space, config)


def without_lists(config: Config) -> Config:
    """For all that comes before the search: the lists in its DeepSpeed JSON are left to DeepSpeed's defaults."""
    return with_choices(config, dict.fromkeys(_lists_in(config.train.deepspeed)))


def refuse_lists(deepspeed: dict[str, Any] | None) -> None:
    for key in _lists_in(deepspeed):
        raise InputError(f"{key} is a list. Choose one value, or have 'regraft tune' or train.tune: true choose.")


def _with_references(config: Config, section: str, name: str) -> Any:
    """Choices are shown and stored, so text from the environment stays its reference. Numbers are resolved."""

    def merged(value: Any, written: Any) -> Any:
        if isinstance(value, dict) and isinstance(written, dict):
            return {key: merged(item, written[key]) for key, item in value.items()}
        if isinstance(value, list) and isinstance(written, list):
            return list(map(merged, value, written))
        return written if isinstance(value, str) else value

    return merged(config.model_dump()[section][name], config.as_written()[section][name])


def _lists_in(settings: Mapping[str, Any] | None, prefix: str = DEEPSPEED) -> dict[str, list[Any]]:
    found: dict[str, list[Any]] = {}
    for name, value in (settings or {}).items():
        key = f"{prefix}.{name}"
        if isinstance(value, dict):
            found |= _lists_in(value, key)
        elif _is_under(key, _ENGINE_SECTIONS) and _is_an_axis(key, value):
            found[key] = value
    return found


def _space_of(section: str, entries: Mapping[str, Any]) -> Space:
    space = Space(section, {}, {})
    for key, value in entries.items():
        refuse_secrets(keys.from_dotted(key), value, section, "the search would store it")
        if keys.is_a_range(value) or (isinstance(value, dict) and not keys.takes_collection(keys.from_dotted(key))):
            space.axes[key] = _range_of(section, key, value)
        elif not _is_an_axis(key, value):
            space.fixed[key] = value
        elif value:
            space.axes[key] = [item for at, item in enumerate(value) if item not in value[:at]]
        else:
            raise InputError(f"{section}: {key} has no choices. List some, or remove it.")
    return space


def _is_an_axis(key: str, value: Any) -> bool:
    """Where a key's own value is a list, as with Adam's betas, only a list of lists is."""
    takes_a_list = keys.takes_list(keys.from_dotted(key)) or ".leaf_module." in key
    return isinstance(value, list) and (not takes_a_list or any(isinstance(item, list) for item in value))


def _range_of(section: str, key: str, written: dict[str, Any]) -> Range:
    try:
        span = Range.model_validate(written)
    except ValidationError:
        raise InputError(
            f"{section}: {key} is no range. Write it as {{low: 1e-5, high: 1e-2, log: true}}, with low below high, "
            "and above 0 if log is true."
        ) from None
    if keys.takes_list(keys.from_dotted(key)):
        raise InputError(f"{section}: {key} takes a list, and so no range. Give it a list of lists.")
    is_whole = not keys.takes_fraction(keys.from_dotted(key)) and span.low % 1 == span.high % 1 == 0
    kind = int if is_whole else float
    return span.model_copy(update={"low": kind(span.low), "high": kind(span.high)})


def _checked(space: Space, config: Config) -> Space:
    if space.size < 2:
        lists = [key for key, value in space.fixed.items() if isinstance(value, list)]
        hint = f" One list is one value of {lists[0]}: give it a list of lists." if lists else ""
        example = _EXAMPLES[space.section.partition(".")[0]]
        raise InputError(f"{space.section} leaves nothing to search. Give a key choices, as in {example}.{hint}")
    for choices in space.variations():
        space.conflict_in(choices, config)
    return space


def _ends(axis: list[Any] | Range) -> list[Any]:
    return axis if isinstance(axis, list) else [axis.low, axis.high]


def _is_under(key: str, sections: tuple[str, ...]) -> bool:
    return any(key == section or key.startswith(f"{section}.") for section in sections)
