"""Layers the settings, validates them and explains what is wrong, for a run here or for a deployment's worker."""

import json
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from itertools import chain
from pathlib import Path
from typing import Any

from pydantic import ValidationError
from pydantic_core import ErrorDetails

from regraft.config import keys
from regraft.config.keys import Key
from regraft.config.overrides import (
    Setting,
    escape_references,
    file_settings,
    local_paths,
    mapping_settings,
    override_settings,
    with_names_on_servers,
)
from regraft.config.schema import Config
from regraft.config.schema.embedding import SolvedExample
from regraft.config.schema.evaluation import Guard, SuiteConfig
from regraft.config.schema.training import PROMPT_KEYS
from regraft.config.schema.types import NAME_RULE, Query, Section, Source, TracesSource, WeightedQuery
from regraft.config.yaml_text import guess_types, map_text
from regraft.errors import InputError, first_line, suggest
from regraft.redaction import holds_secret, redact_tokens
from regraft.system.encoding import read_text
from regraft.system.folders import user_path

Files = Iterable[str | Path] | str | Path
_WRONG_KEYS = ("missing", "extra_forbidden")
_LIST_ITEMS: dict[Key, tuple[str, list[type[Section]]]] = {
    ("data", "train"): ("source", [Source, WeightedQuery, TracesSource]),
    ("gate", "guards"): ("guard", [Guard]),
    ("evaluate", "suites"): ("suite", [SuiteConfig]),
    ("embedding", "examples"): ("solved example", [SolvedExample]),
}


def load_config(files: Files = (), overrides: Mapping[str, Any] | None = None) -> Config:
    """Later files win over earlier ones, and overrides, such as `{"train.lr": 1e-4}`, win over all files."""
    return load_deployed_config({}, files, overrides or {})


def load_deployed_config(deployed: dict[str, Any], files: Files, overrides: Mapping[str, Any]) -> Config:
    """`deployed` is a whole config, as a deployment holds it. It is the lowest layer."""
    config = _validate(_keep_winners([*mapping_settings(deployed, "the parameter 'config'"), *layer(files, overrides)]))
    if config.data.train is None:
        raise InputError(_not_set("data.train"))
    return config


def load_config_without_training(files: Files, overrides: Mapping[str, Any]) -> Config:
    """For the commands that are given their model, and so need neither `model.base` nor `data.train`."""
    config = _validate(layer(files, {**overrides, "model.base": "unused"}))
    # The base may be the teacher, and decides how one is asked.
    return _validate(layer(files, overrides)) if config.has_a_teacher else config


def layer(files: Files, overrides: Mapping[str, Any], deferred: bool = False) -> list[Setting]:
    paths = [files] if isinstance(files, str | Path) else files
    layers = chain(
        *(file_settings(user_path(path), deferred=deferred) for path in paths),
        *(override_settings(key, value, deferred) for key, value in overrides.items()),
    )
    return _keep_winners(layers)


def validate_deferred(settings: list[Setting]) -> None:
    """Finds all that is wrong, except in values that wait for a variable."""
    waiting = {setting.key for setting in settings if setting.is_unresolved}
    try:
        Config.model_validate(nest(settings))
    except ValidationError as error:
        if errors := [found for found in error.errors() if _key_of(found) not in waiting]:
            raise InputError(explain(errors, settings)) from None
    if nest(settings)["data"].get("train") is None:
        raise InputError(_not_set("data.train"))


def _validate(settings: list[Setting]) -> Config:
    try:
        config = Config.model_validate(nest(settings))
    except ValidationError as error:
        raise InputError(explain(error.errors(), settings)) from None
    # Through JSON, to shed the parser's own subclasses of str and dict.
    config._references = {s.key: json.loads(json.dumps(s.written)) for s in settings if s.written != s.value}
    return config


def _keep_winners(layers: Iterable[Setting]) -> list[Setting]:
    winners: list[Setting] = []
    for setting in layers:
        winners = [earlier for earlier in winners if not keys.overlap(earlier.key, setting.key)]
        winners.append(setting)
    return with_names_on_servers(winners)


def nest(settings: list[Setting]) -> dict[str, Any]:
    # With the required sections present, a missing key is reported by its full name.
    tree: dict[str, Any] = {"model": {}, "data": {}}
    for setting in settings:
        section = tree
        for name in setting.key[:-1]:
            section = section.setdefault(name, {})
        section[setting.key[-1]] = setting.value
    return tree


def explain(errors: list[ErrorDetails], settings: list[Setting]) -> str:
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
    if setting.key != ("data", "train") and any(error["loc"][-1] == "traces" for error in errors):
        return "Traces are only for data.train, since the gate must not judge by the champion's own answers."
    kind, shapes = _LIST_ITEMS.get(setting.key, ("query", [Query]))
    known = dict.fromkeys(name for shape in shapes for name in shape.model_fields)
    for error in errors:
        if error["type"] == "extra_forbidden" and (unknown := str(error["loc"][-1])) not in known:
            return f"A {kind} has no key '{unknown}'. {suggest(unknown, known)}"
        if error["type"] == "string_pattern_mismatch":
            return f"{NAME_RULE}."
    if isinstance(setting.written, dict) and not keys.takes_collection(setting.key):
        return "YAML reads braces as a mapping: put the value in quotes."
    if isinstance(setting.written, list) and not keys.takes_collection(setting.key):
        pair = " A classifier also takes two templates, each in quotes." * (setting.key[-1] == "prompt")
        return f"It takes one value.{pair} Choices to search go under sweep.space, or for speed under tune.space."
    # A union fails once for each alternative. Those that the value had the right shape for say the most.
    specific = [error for error in errors if not error["type"].endswith("_type")] or errors
    if kind in ("query", "source") and not (
        specific := [error for error in specific if error["type"] not in _WRONG_KEYS]
    ):
        return "Write a query as {sql: ..., url: ...}, and files as a path or, for training, as {path: ...}."
    demands = dict.fromkeys(_demand(error) for error in specific)
    return f"It should {' or '.join(demands)}."


def _demand(error: ErrorDetails) -> str:
    if error["type"] == "missing":
        return f"have a value for '{error['loc'][-1]}'"
    return error["msg"].partition("should ")[2].partition(", unable")[0] or error["msg"]


@dataclass(frozen=True)
class DeployedConfig:
    name: str
    content: dict[str, Any]
    local_paths: dict[str, str]
    """By key, a path that only this machine may have."""


def config_to_deploy(files: Files, overrides: Mapping[str, Any]) -> DeployedConfig:
    settings = [_with_template_read(setting) for setting in layer(files, overrides, deferred=True)]
    # The name also names the deployment, so it cannot wait for a worker.
    settings = [replace(s, written=replace(s, deferred=False).value) if s.key == ("name",) else s for s in settings]
    validate_deferred(settings)
    for setting in settings:
        refuse_secrets(setting.key, setting.written, setting.origin, "Prefect would store it")
    content = nest([replace(setting, written=_typed(setting)) for setting in settings])
    name = str(content.get("name", Config.model_fields["name"].default))
    paths = {".".join(setting.key): path for setting in settings for path in local_paths(setting)}
    return DeployedConfig(name, json.loads(json.dumps(content)), paths)


def _with_template_read(setting: Setting) -> Setting:
    path = setting.written
    if setting.key != ("data", "chat_template") or not any(local_paths(setting)) or setting.is_unresolved:
        return setting
    try:
        return replace(setting, written=escape_references(read_text(user_path(path))))
    except OSError as error:
        raise InputError(f"{setting.origin}: data.chat_template: {first_line(error)}. Name a Jinja file.") from None


def refuse_secrets(key: Key, written: Any, origin: str, harm: str) -> None:
    def check(text: str) -> None:
        if redact_tokens(text) != text or (keys.meant(key)[-1] not in PROMPT_KEYS and holds_secret(text)):
            raise InputError(
                f"{origin}: {'.'.join(key)} holds a secret, and {harm}. "
                "Write ${NAME} in its place, and set that variable on the workers."
            )

    map_text(written, check)


def _typed(setting: Setting) -> Any:
    """Numbers and booleans as such, where that cannot change how they are read."""
    if keys.is_free_form(setting.key):
        return guess_types(setting.written)
    return map_text(setting.written, lambda text: typed if json.dumps(typed := guess_types(text)) == text else text)
