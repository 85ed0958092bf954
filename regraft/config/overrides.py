"""Turns config files and overrides into single settings, with their origin, `${NAME}` references and paths."""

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
from regraft.config.schema.distillation import names_a_text_file
from regraft.config.schema.evaluation import model_and_label, names_a_model, names_a_task_file
from regraft.config.yaml_text import Unquoted, from_json, map_text, parse_yaml
from regraft.errors import InputError
from regraft.system.encoding import CONFIG_BYTES, read_text
from regraft.system.folders import user_path

REFERENCE = re.compile(r"\$(?P<escaped>\$)?\{(?P<name>[A-Za-z_]\w*)(?::-(?P<default>[^}]*))?\}")
A_SET = ("evaluate", "sets", keys.ANY_NAME)
_ITEM_PATHS = ("path", "url", "metric", "task")
_MODEL_AT: dict[Key, Key] = {
    ("distill", "url"): ("distill", "teacher"),
    ("document", "writer_url"): ("document", "writer"),
    ("evaluate", "judge", "url"): ("evaluate", "judge", "model"),
}
_SQLITE_FILE = re.compile(r"sqlite(\+\w+)?:///(?!/|file:)")
_LOCAL = re.compile(r"/|~/|(file|local)://|sqlite(\+\w+)?:///(?!\$)")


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
    unanchored: Any = None
    """As it was written, before a relative path in it was made absolute."""

    @property
    def value(self) -> Any:
        return map_text(self.written, self.expand)

    @property
    def is_unresolved(self) -> bool:
        """Whether its value cannot be known on this machine."""
        return self.deferred and any(not found["escaped"] for found in REFERENCE.finditer(json.dumps(self.written)))

    def expand(self, text: str) -> str:
        if self.deferred:
            return text
        expanded = REFERENCE.sub(self._look_up, text)
        return Unquoted(expanded) if isinstance(text, Unquoted) or REFERENCE.fullmatch(text) else expanded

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


def escape_references(text: str) -> str:
    return REFERENCE.sub(lambda reference: f"${reference[0]}", text)


def resolve_paths(setting: Setting) -> Setting:
    """Makes relative paths absolute, while it is still known which file named them."""
    anchored = _ANCHORS.get(keys.generic(keys.meant(setting.key)))
    if anchored is None:
        return setting

    def anchor(written: Any) -> Any:
        if isinstance(written, list):
            return [anchor(item) for item in written]
        if isinstance(written, dict):
            return {name: anchor(item) if name in _ITEM_PATHS else item for name, item in written.items()}
        value = setting.expand(written) if isinstance(written, str) else ""
        if not value or (value.startswith(("/", "~/")) and anchored is not _listed_adapters):
            return written
        if setting.deferred and (start := REFERENCE.match(value)):  # Only its default is known here.
            default = f":-{anchor(start['default'])}" if start["default"] else None
            return f"${{{start['name']}{default}}}{value[start.end() :]}" if default else written
        return anchored(written, value, setting.folder)

    return replace(setting, written=anchor(setting.written), unanchored=setting.written)


def with_names_on_servers(settings: list[Setting]) -> list[Setting]:
    """A model's name on a server is no path, even if a folder has that name."""
    served = {_MODEL_AT.get(setting.key) for setting in settings if setting.written}
    return [replace(one, written=one.unanchored) if one.key in served and one.unanchored else one for one in settings]


def local_paths(setting: Setting) -> Iterator[str]:
    """The files of this machine that an anchored setting names."""
    if keys.generic(keys.meant(setting.key)) not in _ANCHORS:
        return
    for item in setting.written if isinstance(setting.written, list) else [setting.written]:
        for text in (item.get(name) for name in _ITEM_PATHS) if isinstance(item, dict) else [item]:
            parts = (
                text.split(",")
                if isinstance(text, str) and re.search("metric|rewards|suites", setting.key[-1])
                else [text]
            )
            yield from (part for part in parts if isinstance(part, str) and _LOCAL.match(part.strip()))


Anchor = Callable[[str, str, Path], str]
"""Takes a text as it was written, the same with its references expanded, and the folder of its file."""


def _path_if(is_path: Callable[[str, Path], bool]) -> Anchor:
    return lambda written, value, folder: str(folder / written) if is_path(value, folder) else written


def _own_functions(written: str, value: str, folder: Path) -> str:
    """`module:function` means the file module.py beside the config, if there is one. A model may be a folder there."""

    def anchored(metric: str) -> str:
        if names_a_model(name := metric.strip()):
            is_here = not name.startswith(("models:", "/", "~/")) and _is_a_folder(model_and_label(name)[0], folder)
            return f"{folder}/{name}" if is_here else metric
        module, colon, function = metric.strip().rpartition(":")
        file = folder / user_path(f"{module.removesuffix('.py')}.py")
        return f"{file}:{function}" if colon and (module.endswith(".py") or file.is_file()) else metric

    changed = ",".join(map(anchored, value.split(",")))
    return written if changed == value else changed


def _task_files(written: str, value: str, folder: Path) -> str:
    tasks = [
        str(folder / user_path(one)) if names_a_task_file(one) else one for one in map(str.strip, value.split(","))
    ]
    return ",".join(tasks) if any(map(names_a_task_file, tasks)) else written


def _is_a_text_file(context: str, folder: Path) -> bool:
    """With a space in it, it could be a sentence."""
    return names_a_text_file(context) or (names_a_text_file(f"/{context}") and os.path.isfile(folder / context))  # noqa: PTH113


def _is_a_folder(model: str, folder: Path) -> bool:
    return model.startswith(".") or (folder / model).is_dir()


def _data_files(written: str, value: str, folder: Path) -> str:
    if (scheme := _SQLITE_FILE.match(written)) and _SQLITE_FILE.match(value) and "///$" not in value:
        return f"{scheme[0]}{folder / written[scheme.end() :]}"
    return written if "://" in value else str(folder / written)


def _adapters(written: str, value: str, folder: Path) -> str:
    """What is no folder here is left as a run's name, or an address in the registry."""
    is_path = not value.startswith(("models:", "${")) and ("/" in value or (folder / value).is_dir())
    return str(folder / written) if is_path and not value.startswith(("/", "~/")) else written


def _listed_adapters(written: str, value: str, folder: Path) -> str:
    if "," not in written:
        return _adapters(written, value, folder)
    return ",".join(_adapters(name, name, folder) for name in map(str.strip, written.split(",")) if name)


_ANCHORS: dict[Key, Anchor] = {
    ("storage",): _data_files,
    ("data", "train"): _data_files,
    ("data", "eval"): _data_files,
    ("data", "corpus"): _data_files,
    (*A_SET, "path"): _data_files,
    ("data", "chat_template"): _path_if(lambda value, _: value != "default" and "{" not in value),
    ("model", "base"): _path_if(_is_a_folder),
    ("evaluate", "judge", "model"): _path_if(lambda value, folder: "/" in value and _is_a_folder(value, folder)),
    ("distill", "teacher"): _path_if(_is_a_folder),
    ("distill", "context"): _path_if(_is_a_text_file),
    ("document", "writer"): _path_if(_is_a_folder),
    ("rl", "rewards"): _own_functions,
    ("lora", "continue_from"): _adapters,
    ("lora", "stack_on"): _listed_adapters,
    ("train", "hostfile"): _path_if(lambda *_: True),
    ("evaluate", "metrics"): _own_functions,
    ("evaluate", "suites"): _task_files,
    (*A_SET, "metrics"): _own_functions,
    ("gate", "metric"): _own_functions,
    ("sweep", "metric"): _own_functions,
    ("gate", "guards"): _own_functions,
}


def mapping_settings(content: dict[str, Any], origin: str) -> Iterator[Setting]:
    yield from _split(Setting((), from_json(content), origin, Path.cwd()), file=None)


def file_settings(path: Path, prefix: Key = (), deferred: bool = False) -> Iterator[Setting]:
    try:
        if path.stat().st_size > CONFIG_BYTES:
            raise InputError(f"{path} is over {CONFIG_BYTES:,} bytes, and so no config. Data goes under data.train.")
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
    elif key == ("train", "deepspeed") and isinstance(written, str) and not setting.is_unresolved:
        yield from file_settings(setting.folder / user_path(setting.value), key, setting.deferred)
    elif keys.generic(key) == A_SET and isinstance(written, str | list):
        yield resolve_paths(replace(setting, key=(*key, "path")))
    else:
        yield resolve_paths(setting)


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
        yield resolve_paths(setting)


def _origin_of(name: str, mapping: Setting, file: str | None) -> str:
    return f"{file} line {mapping.written.lines[name]}" if file else mapping.origin


def _require_known(key: Key, origin: str) -> None:
    if not keys.is_known(key):
        raise InputError(f"{origin}: unknown key '{'.'.join(key)}'. Did you mean '{keys.nearest(key)}'?")
