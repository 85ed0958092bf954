"""Layers a config for another machine: one mapping that needs none of the files, with `${NAME}` left for the worker."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from regraft.config import keys
from regraft.config.keys import Key
from regraft.config.loading import Files, layer, nest, validate_deferred
from regraft.config.paths import local_paths
from regraft.config.schema import PROMPT_KEYS, Config
from regraft.config.setting import Setting, escape_references
from regraft.config.yaml_text import guess_types, map_text
from regraft.decoding import read_text
from regraft.errors import InputError, first_line
from regraft.home import user_path
from regraft.redaction import holds_secret, redact_tokens


@dataclass(frozen=True)
class Carried:
    name: str
    content: dict[str, Any]
    local_paths: dict[str, str]
    """By key, a path that only this machine may have."""


def carry_config(files: Files, overrides: Mapping[str, Any]) -> Carried:
    settings = [_with_template_read(setting) for setting in layer(files, overrides, deferred=True)]
    # The name also names the deployment, so it cannot wait for a worker.
    settings = [replace(s, written=replace(s, deferred=False).value) if s.key == ("name",) else s for s in settings]
    validate_deferred(settings)
    for setting in settings:
        refuse_secrets(setting.key, setting.written, setting.origin, "Prefect would store it")
    content = nest([replace(setting, written=_typed(setting)) for setting in settings])
    name = str(content.get("name", Config.model_fields["name"].default))
    paths = {".".join(setting.key): path for setting in settings for path in local_paths(setting)}
    return Carried(name, json.loads(json.dumps(content)), paths)


def _with_template_read(setting: Setting) -> Setting:
    path = setting.written
    if setting.key != ("data", "chat_template") or not any(local_paths(setting)) or setting.is_waiting:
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
