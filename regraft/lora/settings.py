"""What adapter_config.json says of ranks, scales and variants, in both directions."""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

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
