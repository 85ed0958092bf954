"""Layers the settings, validates them, and explains what is wrong."""

import json
from collections.abc import Iterable, Mapping
from itertools import chain
from pathlib import Path
from typing import Any

from pydantic import ValidationError
from pydantic_core import ErrorDetails

from regraft.config import keys
from regraft.config.judging import Guard
from regraft.config.keys import Key
from regraft.config.layers import Setting, file_settings, override_settings
from regraft.config.schema import Config, Source
from regraft.config.types import NAME_RULE, Section
from regraft.errors import InputError, suggest
from regraft.home import user_path

Files = Iterable[str | Path] | str | Path

_LIST_ITEMS: dict[Key, tuple[str, type[Section]]] = {
    ("data", "train"): ("source", Source),
    ("gate", "guards"): ("guard", Guard),
}


def load_config(files: Files = (), overrides: Mapping[str, Any] | None = None) -> Config:
    """Later files win over earlier ones, and overrides, such as `{"train.lr": 1e-4}`, win over all files."""
    config = _load(files, overrides or {})
    if config.data.train is None:
        raise InputError(_not_set("data.train"))
    return config


def load_config_without_training(files: Files, overrides: Mapping[str, Any]) -> Config:
    """For the commands that are given their model, and so need neither `model.base` nor `data.train`."""
    return _load(files, {**overrides, "model.base": "unused"})


def _load(files: Files, overrides: Mapping[str, Any]) -> Config:
    paths = [files] if isinstance(files, str | Path) else files
    layers = chain(
        *(file_settings(user_path(path)) for path in paths),
        *(override_settings(key, value) for key, value in overrides.items()),
    )
    settings = _keep_winners(layers)
    try:
        config = Config.model_validate(_nest(settings))
    except ValidationError as error:
        raise InputError(_explain(error.errors(), settings)) from None
    # Through JSON, to shed the parser's own subclasses of str and dict.
    config._references = {s.key: json.loads(json.dumps(s.written)) for s in settings if s.written != s.value}
    return config


def _keep_winners(layers: Iterable[Setting]) -> list[Setting]:
    winners: list[Setting] = []
    for setting in layers:
        winners = [earlier for earlier in winners if not _overlap(earlier.key, setting.key)]
        winners.append(setting)
    return winners


def _overlap(one: Key, other: Key) -> bool:
    return one[: len(other)] == other[: len(one)]


def _nest(settings: list[Setting]) -> dict[str, Any]:
    # With the required sections present, a missing key is reported by its full name.
    tree: dict[str, Any] = {"model": {}, "data": {}}
    for setting in settings:
        section = tree
        for name in setting.key[:-1]:
            section = section.setdefault(name, {})
        section[setting.key[-1]] = setting.value
    return tree


def _explain(errors: list[ErrorDetails], settings: list[Setting]) -> str:
    """One message, about the first key that is wrong."""
    key = _key_of(errors[0])
    name = ".".join(key)
    setting = next((setting for setting in settings if setting.key == key), None)
    if errors[0]["type"] == "value_error":
        problem = str(errors[0]["ctx"]["error"])
        return f"{f'{setting.origin}: ' if setting else ''}{problem}{'' if problem.endswith('?') else '.'}"
    if setting is None:
        return _not_set(name)
    remedy = _remedy([error for error in errors if _key_of(error) == key], setting)
    return f"{setting.origin}: {name} cannot be {json.dumps(setting.written, ensure_ascii=False)}. {remedy}"


def _not_set(name: str) -> str:
    return f"{name} is not set. Add it to a config file, or pass --{name}=VALUE."


def _key_of(error: ErrorDetails) -> Key:
    location = tuple(map(str, error["loc"]))
    prefixes = (location[:depth] for depth in range(len(location), 0, -1))
    return next((prefix for prefix in prefixes if keys.generic(prefix) in keys.ANNOTATIONS), ())


def _remedy(errors: list[ErrorDetails], setting: Setting) -> str:
    if keys.is_section(setting.key):
        return "It is a section: put keys under it."
    for error in errors:
        if error["type"] == "extra_forbidden":
            (kind, item), unknown = _LIST_ITEMS[setting.key], str(error["loc"][-1])
            return f"A {kind} has no key '{unknown}'. {suggest(unknown, item.model_fields)}"
        if error["type"] == "string_pattern_mismatch":
            return f"{NAME_RULE}."
    if isinstance(setting.written, dict) and not keys.takes_collection(setting.key):
        return "YAML reads braces as a mapping: put the value in quotes."
    # A union fails once for each alternative. Those that the value had the right shape for say the most.
    specific = [error for error in errors if not error["type"].endswith("_type")] or errors
    demands = dict.fromkeys(_demand(error) for error in specific)
    return f"It should {' or '.join(demands)}."


def _demand(error: ErrorDetails) -> str:
    if error["type"] == "missing":
        return f"have a value for '{error['loc'][-1]}'"
    return error["msg"].partition("should ")[2].partition(", unable")[0] or error["msg"]
