"""Turns config files and overrides into single settings that remember where they were written."""

import json
import os
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from pydantic import SecretStr

from regraft import limits
from regraft.config import keys
from regraft.config.keys import Key
from regraft.config.paths import A_SET, anchor_paths
from regraft.config.setting import Setting
from regraft.config.yaml_text import Unquoted, from_json, parse_yaml
from regraft.decoding import read_text
from regraft.errors import InputError
from regraft.home import user_path


def mapping_settings(content: dict[str, Any], origin: str) -> Iterator[Setting]:
    yield from _split(Setting((), from_json(content), origin, Path.cwd()), file=None)


def file_settings(path: Path, prefix: Key = (), deferred: bool = False) -> Iterator[Setting]:
    try:
        if path.stat().st_size > limits.CONFIG_BYTES:
            raise InputError(
                f"{path} is over {limits.CONFIG_BYTES:,} bytes, and so no config. Data goes under data.train."
            )
        content = parse_yaml(read_text(path), str(path))
    except OSError as error:
        raise InputError(f"Cannot read the config file {path}: {error.strerror}. Check the path.") from None
    if not isinstance(content, dict | None):
        raise InputError(f"{path} is not a config: it must hold 'key: value' lines. Data files go under data.train.")
    yield from _split(Setting(prefix, content or {}, str(path), path.absolute().parent, deferred), file=str(path))


def override_settings(dotted_key: str, value: Any, deferred: bool = False) -> Iterator[Setting]:
    """An override's value is text as typed on a command line, or a JSON-like value."""
    key, origin = keys.from_dotted(dotted_key), f"--{dotted_key}"
    _require_known(key, origin)
    if isinstance(value, SecretStr):
        value = value.get_secret_value()
    if not isinstance(value, str):
        value = parse_yaml(json.dumps(value, default=os.fspath, ensure_ascii=False), origin)
    elif value == "null" and keys.takes_null(key):
        value = None
    elif value.startswith(("[", "{")) and keys.takes_collection(key) and not _is_a_template(key, value):
        value = parse_yaml(value, origin)
    else:
        value = Unquoted(value)
    yield from _split(Setting(key, value, origin, Path.cwd(), deferred), file=None)


def _is_a_template(key: Key, value: str) -> bool:
    """In a space, braces may also hold a range."""
    return value.startswith("{") and ":" not in value and not keys.takes_collection(keys.meant(key))


def _split(setting: Setting, file: str | None) -> Iterator[Setting]:
    """Breaks mappings up, so that a later layer can change one key and leave its neighbours."""
    key, written = setting.key, setting.written
    if key[:2] in keys.SPACES:
        yield from _split_space(setting, file)
        return
    is_mapping = keys.is_free_form(key) or keys.holds_names(key)
    if written is None and (keys.holds_names(key) or (keys.is_section(key) and not keys.holds_names(key[:-1]))):
        return
    if isinstance(written, dict) and (keys.is_section(key) or (is_mapping and written)):
        for name, item in written.items():
            origin = _origin_of(name, setting, file)
            inner = (*key, *name.split(".")) if keys.is_section(key) else (*key, name)
            inner = keys.from_dotted(".".join(inner)) if inner[:2] in keys.SPACES else inner
            _require_known(inner, origin)
            yield from _split(replace(setting, key=inner, written=item, origin=origin), file)
    elif key == ("train", "deepspeed") and isinstance(written, str) and not setting.is_waiting:
        yield from file_settings(setting.folder / user_path(setting.value), key, setting.deferred)
    elif keys.generic(key) == A_SET and isinstance(written, str | list):
        yield anchor_paths(replace(setting, key=(*key, "path")))
    else:
        yield anchor_paths(setting)


def _split_space(setting: Setting, file: str | None) -> Iterator[Setting]:
    """Into entries under dotted keys, however the file has nested them."""
    space, within, written = setting.key[:2], setting.key[2:], setting.written
    meant = keys.meant(setting.key)
    _require_known(meant, setting.origin)
    holds_keys = keys.is_section(meant) or keys.is_free_form(meant) or keys.holds_names(meant)
    if isinstance(written, dict) and written and holds_keys and not keys.is_a_range(written):
        for name, item in written.items():
            inner = (*space, ".".join((*within, name)))
            yield from _split_space(
                replace(setting, key=inner, written=item, origin=_origin_of(name, setting, file)), file
            )
    elif keys.is_section(meant):
        raise InputError(f"{setting.origin}: {'.'.join(setting.key)} is a section. Put keys with choices under it.")
    elif within or written is not None:
        yield anchor_paths(setting)


def _origin_of(name: str, mapping: Setting, file: str | None) -> str:
    return f"{file} line {mapping.written.lines[name]}" if file else mapping.origin


def _require_known(key: Key, origin: str) -> None:
    if not keys.is_known(key):
        raise InputError(f"{origin}: unknown key '{'.'.join(key)}'. Did you mean '{keys.nearest(key)}'?")
