"""Turns config files and overrides into single settings that remember where they were written."""

import json
import os
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from pydantic import SecretStr

from regraft.config import keys
from regraft.config.keys import Key
from regraft.config.yaml_text import Unquoted, from_json, map_text, parse_yaml
from regraft.errors import InputError
from regraft.home import user_path

_REFERENCE = re.compile(r"\$(?P<escaped>\$)?\{(?P<name>[A-Za-z_]\w*)(?::-(?P<default>[^}]*))?\}")
_ITEM_PATHS = ("path", "url", "metric")
_SQLITE_FILE = re.compile(r"sqlite(\+\w+)?:///(?!/|file:)")
_LOCAL = re.compile(r"/|~/|(file|local)://|sqlite(\+\w+)?:///(?!\$)")
_A_SET = ("evaluate", "sets", keys.ANY_NAME)


@dataclass(frozen=True)
class Setting:
    key: Key
    written: Any
    """The value, with `${NAME}` references still in it."""
    origin: str
    folder: Path
    """What a relative path in the value is relative to."""
    deferred: bool = False
    """Whether its references are left for another machine to resolve."""

    @property
    def value(self) -> Any:
        return map_text(self.written, self.expand)

    def expand(self, text: str) -> str:
        if self.deferred:
            return text
        expanded = _REFERENCE.sub(self._look_up, text)
        return Unquoted(expanded) if isinstance(text, Unquoted) or _REFERENCE.fullmatch(text) else expanded

    def _look_up(self, reference: re.Match[str]) -> str:
        name, default = reference["name"], reference["default"]
        if reference["escaped"]:
            return reference[0][1:]
        if default is not None:
            return os.environ.get(name) or default
        if name not in os.environ:
            raise InputError(
                f"{self.origin}: {'.'.join(self.key)} needs the environment variable {name}, which is not set. "
                f"Set it, give a default as ${{{name}:-value}}, or write $${{{name}}} to keep the text."
            )
        return os.environ[name]


def has_reference(written: Any) -> bool:
    return any(not reference["escaped"] for reference in _REFERENCE.finditer(json.dumps(written)))


def escape_references(text: str) -> str:
    return _REFERENCE.sub(lambda reference: f"${reference[0]}", text)


def local_paths(setting: Setting) -> Iterator[str]:
    """The files of this machine that an anchored setting names."""
    if keys.generic(setting.key) not in _ANCHORS:
        return
    for item in setting.written if isinstance(setting.written, list) else [setting.written]:
        for text in (item.get(name) for name in _ITEM_PATHS) if isinstance(item, dict) else [item]:
            parts = text.split(",") if isinstance(text, str) and "metric" in setting.key[-1] else [text]
            yield from (part for part in parts if isinstance(part, str) and _LOCAL.match(part.strip()))


def mapping_settings(content: dict[str, Any], origin: str) -> Iterator[Setting]:
    yield from _split(Setting((), from_json(content), origin, Path.cwd()), file=None)


def file_settings(path: Path, prefix: Key = (), deferred: bool = False) -> Iterator[Setting]:
    try:
        content = parse_yaml(path.read_text(encoding="utf-8-sig"), str(path))
    except OSError as error:
        raise InputError(f"Cannot read the config file {path}: {error.strerror}. Check the path.") from None
    except UnicodeDecodeError:
        raise InputError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
    if not isinstance(content, dict | None):
        raise InputError(f"{path} is not a config: it must hold 'key: value' lines. Data files go under data.train.")
    yield from _split(Setting(prefix, content or {}, str(path), path.absolute().parent, deferred), file=str(path))


def override_settings(dotted_key: str, value: Any, deferred: bool = False) -> Iterator[Setting]:
    """An override's value is text as typed on a command line, or a JSON-like value."""
    key, origin = tuple(dotted_key.split(".")), f"--{dotted_key}"
    _require_known(key, origin)
    if isinstance(value, SecretStr):
        value = value.get_secret_value()
    if not isinstance(value, str):
        value = parse_yaml(json.dumps(value, default=os.fspath, ensure_ascii=False), origin)
    elif value == "null" and keys.takes_null(key):
        value = None
    elif value.startswith(("[", "{")) and keys.takes_collection(key):
        value = parse_yaml(value, origin)
    else:
        value = Unquoted(value)
    yield from _split(Setting(key, value, origin, Path.cwd(), deferred), file=None)


def _split(setting: Setting, file: str | None) -> Iterator[Setting]:
    """Breaks mappings up, so that a later layer can change one key and leave its neighbours."""
    key, written = setting.key, setting.written
    is_mapping = keys.is_free_form(key) or keys.holds_names(key)
    if written is None and (keys.holds_names(key) or (keys.is_section(key) and not keys.holds_names(key[:-1]))):
        return
    if isinstance(written, dict) and (keys.is_section(key) or (is_mapping and written)):
        for name, item in written.items():
            origin = f"{file} line {written.lines[name]}" if file else setting.origin  # type: ignore[attr-defined]
            inner = (*key, *name.split(".")) if keys.is_section(key) else (*key, name)
            _require_known(inner, origin)
            yield from _split(replace(setting, key=inner, written=item, origin=origin), file)
    elif (
        key == ("train", "deepspeed") and isinstance(written, str) and not (setting.deferred and has_reference(written))
    ):
        yield from file_settings(setting.folder / user_path(setting.value), key, setting.deferred)
    elif keys.generic(key) == _A_SET and isinstance(written, str | list):
        yield _anchor_paths(replace(setting, key=(*key, "path")))
    else:
        yield _anchor_paths(setting)


def _require_known(key: Key, origin: str) -> None:
    if not keys.is_known(key):
        raise InputError(f"{origin}: unknown key '{'.'.join(key)}'. Did you mean '{keys.nearest(key)}'?")


def _anchor_paths(setting: Setting) -> Setting:
    """Makes relative paths absolute, while it is still known which file named them."""
    anchored = _ANCHORS.get(keys.generic(setting.key))
    if anchored is None:
        return setting

    def anchor(written: Any) -> Any:
        if isinstance(written, list):
            return [anchor(item) for item in written]
        if isinstance(written, dict):
            return {name: anchor(item) if name in _ITEM_PATHS else item for name, item in written.items()}
        value = setting.expand(written) if isinstance(written, str) else ""
        if not value or value.startswith(("/", "~/")):
            return written
        if setting.deferred and (start := _REFERENCE.match(value)):  # Only its default is known here.
            default = f":-{anchor(start['default'])}" if start["default"] else None
            return f"${{{start['name']}{default}}}{value[start.end() :]}" if default else written
        return anchored(written, value, setting.folder)

    return replace(setting, written=anchor(setting.written))


Anchor = Callable[[str, str, Path], str]
"""Takes a text as it was written, the same with its references expanded, and the folder of its file."""


def _path_if(is_path: Callable[[str, Path], bool]) -> Anchor:
    return lambda written, value, folder: str(folder / written) if is_path(value, folder) else written


def _own_functions(written: str, value: str, folder: Path) -> str:
    """`module:function` means the file module.py beside the config, if there is one."""

    def anchored(metric: str) -> str:
        module, colon, function = metric.strip().rpartition(":")
        file = folder / user_path(f"{module.removesuffix('.py')}.py")
        return f"{file}:{function}" if colon and (module.endswith(".py") or file.is_file()) else metric

    changed = ",".join(map(anchored, value.split(",")))
    return written if changed == value else changed


def _data_files(written: str, value: str, folder: Path) -> str:
    if (scheme := _SQLITE_FILE.match(written)) and _SQLITE_FILE.match(value) and "///$" not in value:
        return f"{scheme[0]}{folder / written[scheme.end() :]}"
    return written if "://" in value else str(folder / written)


_ANCHORS: dict[Key, Anchor] = {
    ("storage",): _data_files,
    ("data", "train"): _data_files,
    ("data", "eval"): _data_files,
    (*_A_SET, "path"): _data_files,
    ("data", "chat_template"): _path_if(lambda value, _: value != "default" and "{" not in value),
    ("model", "base"): _path_if(lambda value, folder: value.startswith(".") or (folder / value).is_dir()),
    ("evaluate", "metrics"): _own_functions,
    (*_A_SET, "metrics"): _own_functions,
    ("gate", "metric"): _own_functions,
    ("gate", "guards"): _own_functions,
}
