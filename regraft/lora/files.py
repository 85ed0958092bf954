"""An adapter's files, as far as they can be read without torch: PEFT's config and tensor names, and start.json.

An adapter's folder is always whole against the original base. In each module the rank components of the stacked
adapters come first, then the negative of PiSSA's start, and last the trained ones. start.json says where each part
ends, so merging and serving need not know of this.
"""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from statistics import fmean
from typing import Any

from safetensors import SafetensorError, safe_open

from regraft.errors import InputError, first_line
from regraft.models.base import HEADS, Head
from regraft.records import Record, StoredRecord, digest, file_digest, read_json_object

ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_WEIGHTS = "adapter_model.safetensors"
PREFIX = "base_model.model."
"""Stands before a module's own name in a tensor's."""
_IN_A_LAYER = re.compile(r".*?\.(?P<layer>\d+)\.(?P<name>.+)")
Settings = dict[str, Any]
NO_TARGETS = "dummy-target-modules"
"""PEFT's word for an adapter that has only whole modules."""
_PLAIN_STARTS = ("gaussian", "eva", "orthogonal", "mica", "lora_ga")
_VARIANTS = {
    "lora_bias": "it trains biases",
    "alora_invocation_tokens": "it is an activated LoRA",
    "layer_replication": "it replicates layers",
    "use_bdlora": "it is block-diagonal",
    "use_qalora": "it is a QA-LoRA adapter",
    "arrow_config": "it routes between adapters",
    "kasa_config": "it is a KaSA adapter",
}
START = "start.json"


def read_settings(adapter: Path) -> dict[str, Any]:
    settings = read_json_object(adapter / ADAPTER_CONFIG)
    rank, alpha = settings.get("r", 1), settings.get("lora_alpha", 1)
    if settings.get("peft_type") == "LORA" and not (
        isinstance(rank, int) and rank > 0 and isinstance(alpha, int | float)
    ):
        raise InputError(
            f"{adapter / ADAPTER_CONFIG} has r as {rank!r} and lora_alpha as {alpha!r}. "
            "Write numbers without quotes, and for r a whole one above 0."
        )
    return settings


def adapter_head(settings: dict[str, Any]) -> Head | None:
    """The one that an adapter was made for, if its config says. Without a head, modules have shorter names."""
    return HEADS.get(settings.get("task_type") or "")


def tensor_shapes(adapter: Path) -> dict[str, tuple[int, ...]]:
    try:
        with safe_open(adapter / ADAPTER_WEIGHTS, "np") as file:
            return {name: tuple(file.get_slice(name).get_shape()) for name in file.keys()}  # noqa: SIM118
    except SafetensorError as error:
        raise InputError(
            f"{adapter / ADAPTER_WEIGHTS} is damaged: {first_line(error)}. Restore it, or name a checkpoint."
        ) from None


def adapter_digest(adapter: Path) -> str:
    """The same for a run's adapter, its last checkpoint and its copy in the registry."""
    return digest([file_digest(adapter / name) for name in (ADAPTER_CONFIG, ADAPTER_WEIGHTS)])


def is_named(module: str, name: str) -> bool:
    return module == name or module.endswith(f".{name}")


def layer_of(module: str) -> int | None:
    found = _IN_A_LAYER.fullmatch(module)
    return int(found["layer"]) if found else None


def is_in_layers(module: str, layers: list[int] | None) -> bool:
    """No choice of layers rules out a module that is in none."""
    return not layers or layer_of(module) in (None, *layers)


def name_in_layer(module: str) -> str:
    found = _IN_A_LAYER.fullmatch(module)
    return found["name"] if found else module


def in_layer_order(module: str) -> tuple[int, str]:
    """A key for sorting, by which layer 2 comes before layer 10."""
    layer = layer_of(module)
    return -1 if layer is None else layer, module


def unusual_traits(settings: Settings) -> Iterator[str]:
    """Why an adapter's B @ A is not simply what it adds to the base's weights. DoRA is left to the caller."""
    if settings.get("peft_type") != "LORA":
        yield f"its kind is {settings.get('peft_type')}, not LoRA"
    yield from (reason for setting, reason in _VARIANTS.items() if settings.get(setting))
    if settings.get("bias", "none") != "none":
        yield "it trains biases"
    if isinstance(start := settings.get("init_lora_weights"), str) and start.lower() not in _PLAIN_STARTS:
        yield f"its start, {start}, changes the base's weights"


def rank_of(module: str, settings: Settings) -> int:
    return int(_by_pattern(module, settings.get("rank_pattern"), settings.get("r", 8)))


def scale_of(module: str, settings: Settings) -> float:
    alpha = _by_pattern(module, settings.get("alpha_pattern"), settings.get("lora_alpha", 8))
    return alpha / divisor(rank_of(module, settings), settings)


def divisor(rank: int, settings: Settings) -> float:
    return math.sqrt(rank) if settings.get("use_rslora") else rank


def with_sizes(settings: Settings, ranks: Mapping[str, int], scales: Mapping[str, float]) -> Settings:
    """`r` is the highest rank, which is what a server makes room for."""
    alphas = {module: _tidy(scales[module] * divisor(rank, settings)) for module, rank in ranks.items()}
    rank = max(ranks.values())
    alpha = Counter(alphas[module] for module in ranks if ranks[module] == rank).most_common(1)[0][0]
    patterns = {"rank_pattern": _exceptions(ranks, rank), "alpha_pattern": _exceptions(alphas, alpha)}
    return settings | {"r": rank, "lora_alpha": alpha, **patterns}


def with_targets(settings: Settings, modules: Iterable[str]) -> Settings:
    """By their full names, since without the base there is no telling what else a short one would match."""
    narrowing = dict.fromkeys(("exclude_modules", "layers_to_transform", "layers_pattern"))
    return settings | narrowing | {"target_modules": sorted(modules) or NO_TARGETS}


def _by_pattern(module: str, patterns: Mapping[str, float] | None, default: float) -> float:
    """PEFT's rule: the first pattern that matches the name's end."""
    matching = (value for pattern, value in (patterns or {}).items() if re.fullmatch(rf"(.*\.)?({pattern})", module))
    return next(matching, default)


def _exceptions(values: Mapping[str, float], usual: float) -> dict[str, float]:
    """Modules of one name share a pattern where they can, since PEFT tries every pattern on every module."""
    namesakes: dict[str, dict[str, float]] = defaultdict(dict)
    for module, value in values.items():
        namesakes[module.rpartition(".")[2]][module] = value
    patterns: dict[str, float] = {}
    for name, group in namesakes.items():
        patterns |= {name: max(group.values())} if len(set(group.values())) == 1 else group
    return {pattern: value for pattern, value in patterns.items() if value != usual}


def _tidy(alpha: float) -> float:
    rounded = float(f"{alpha:.13g}")
    return int(rounded) if rounded.is_integer() else rounded


class Kept(Record):
    """What resizing did to one module's update."""

    rank_before: int
    rank: int
    energy: float
    """The share of the squared singular values."""


class Ancestor(Record):
    title: str
    content: str


class Stacked(Ancestor):
    ranks: dict[str, int]


class Start(StoredRecord):
    continued: Ancestor | None = None
    kept: dict[str, Kept] = {}
    """Of the continued adapter, by module."""
    stack: list[Stacked] = []
    stacked_ids: list[int] = []
    """The tokens whose rows stayed frozen."""
    pissa_ranks: dict[str, int] = {}

    @property
    def has_frozen_part(self) -> bool:
        return bool(self.stack or self.pissa_ranks)

    def frozen_rank(self, module: str) -> int:
        return sum(stacked.ranks.get(module, 0) for stacked in self.stack) + self.pissa_ranks.get(module, 0)

    def summary(self) -> dict[str, object]:
        """For a result, and for `regraft adapter inspect`."""
        return self.model_dump(include={"continued": True, "kept": True, "stack": {"__all__": {"title", "content"}}})


def read_start(adapter: Path) -> Start:
    return Start.load_if_there(adapter / START) or Start()


def describe_loss(kept: dict[str, Kept]) -> str | None:
    """A sentence, unless every module is as it was."""
    if all(module.energy == 1 for module in kept.values()):
        return None
    worst = min(kept, key=lambda module: kept[module].energy)
    mean = fmean(module.energy for module in kept.values())
    return f"A module keeps {mean:.1%} of its energy on average, and {worst} the least: {kept[worst].energy:.1%}."
