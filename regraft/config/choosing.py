"""Lays a trial's choices over a config, with the same result as a later config file would have."""

import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from regraft.config import keys
from regraft.config.loading import explain
from regraft.config.schema import Config
from regraft.config.setting import Setting
from regraft.config.yaml_text import from_json
from regraft.errors import InputError

Choices = dict[str, Any]
"""Values by dotted key, as they were written: text from the environment is still its `${NAME}`."""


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
