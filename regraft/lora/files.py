"""PEFT's files and names, as far as they can be read without torch."""

import re
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open

from regraft.errors import InputError, first_line
from regraft.models.base import HEADS, Head
from regraft.records import digest, file_digest, read_json_object

ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_WEIGHTS = "adapter_model.safetensors"
PREFIX = "base_model.model."
"""Stands before a module's own name in a tensor's."""

_IN_A_LAYER = re.compile(r".*?\.(?P<layer>\d+)\.(?P<name>.+)")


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
