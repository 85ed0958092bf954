"""The keys whose values can be paths, and what those are relative to."""

import re
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from regraft.config import keys
from regraft.config.keys import Key
from regraft.config.setting import REFERENCE, Setting
from regraft.home import user_path

A_SET = ("evaluate", "sets", keys.ANY_NAME)
_ITEM_PATHS = ("path", "url", "metric")
_SQLITE_FILE = re.compile(r"sqlite(\+\w+)?:///(?!/|file:)")
_LOCAL = re.compile(r"/|~/|(file|local)://|sqlite(\+\w+)?:///(?!\$)")


def anchor_paths(setting: Setting) -> Setting:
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

    return replace(setting, written=anchor(setting.written))


def local_paths(setting: Setting) -> Iterator[str]:
    """The files of this machine that an anchored setting names."""
    if keys.generic(keys.meant(setting.key)) not in _ANCHORS:
        return
    for item in setting.written if isinstance(setting.written, list) else [setting.written]:
        for text in (item.get(name) for name in _ITEM_PATHS) if isinstance(item, dict) else [item]:
            parts = text.split(",") if isinstance(text, str) and "metric" in setting.key[-1] else [text]
            yield from (part for part in parts if isinstance(part, str) and _LOCAL.match(part.strip()))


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
    ("model", "base"): _path_if(lambda value, folder: value.startswith(".") or (folder / value).is_dir()),
    ("lora", "continue_from"): _adapters,
    ("lora", "stack_on"): _listed_adapters,
    ("train", "hostfile"): _path_if(lambda *_: True),
    ("evaluate", "metrics"): _own_functions,
    (*A_SET, "metrics"): _own_functions,
    ("gate", "metric"): _own_functions,
    ("sweep", "metric"): _own_functions,
    ("gate", "guards"): _own_functions,
}
