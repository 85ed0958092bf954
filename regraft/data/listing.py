"""Which files of a folder, a glob or a data set on the hub are data, and for which side."""

import glob
import logging
import re
from pathlib import PurePosixPath
from typing import Any, Literal

from regraft.data.readers import SUFFIXES, WORKBOOK, format_suffix
from regraft.errors import InputError

log = logging.getLogger(__name__)

Side = Literal["train", "eval", "corpus"]

_NOT_DATA = re.compile(r"(^|/)(\.|~\$|_temporary/)|(^|/)(readme|licen[cs]e|dataset_infos?|_success)(\.[^/]*)?$", re.I)
_SPLIT_NAMES = {"train": ["train|training"], "eval": ["validation|valid|val|dev", "test|eval"]}


def list_files(filesystem: Any, path: str, url: str, side: Side, where: str) -> list[str]:
    if url.startswith(("http://", "https://")) or filesystem.isfile(path):
        return [path]
    if filesystem.isdir(path):
        names = _data_files(filesystem.find(path), path.rstrip("/"), url)
        names = _pick_split(names, path, side, where) if url.startswith("hf://") and side != "corpus" else names
    elif glob.has_magic(path):
        names = _data_files([name for name in filesystem.glob(path) if filesystem.isfile(name)], _fixed_part(path), url)
    else:
        return [filesystem.info(path)["name"]]  # raises, with the reason
    if not names:
        raise InputError(f"{where} holds no data files. They must end in one of {', '.join(SUFFIXES)}.")
    return sorted(names)


def _fixed_part(pattern: str) -> str:
    return re.split(r"[*?\[]", pattern)[0].rpartition("/")[0]


def _data_files(names: list[str], root: str, url: str) -> list[str]:
    candidates = [name for name in names if not _NOT_DATA.search(name.removeprefix(root))]
    unreadable = sorted(name for name in candidates if not format_suffix(name))
    if unreadable:
        log.warning("%s: files of unknown format are skipped (%d, first: %s).", url, len(unreadable), unreadable[0])
    readable = [name for name in candidates if format_suffix(name)]
    exports = [name for name in readable if format_suffix(name) != WORKBOOK]
    if exports and exports != readable:
        log.warning("%s: workbooks beside other data files are skipped. If one is not their source, name it.", url)
    return exports or readable


def _pick_split(names: list[str], root: str, side: Side, where: str) -> list[str]:
    """A hub data set holds all its splits and subsets side by side. Reading them all would train on the test rows."""

    def named(words: str) -> list[str]:
        pattern = re.compile(rf"(?<![a-z])({words})(?![a-z])", re.I)
        return [name for name in names if pattern.search(name.removeprefix(root))]

    chosen = next(filter(None, map(named, _SPLIT_NAMES[side])), [])
    if not chosen and any(named(words) for choices in _SPLIT_NAMES.values() for words in choices):
        raise InputError(f"{where} has no split for this purpose. Name its files with a glob.")
    subsets = sorted({str(PurePosixPath(name).parent) for name in chosen})
    if len(subsets) > 1:
        raise InputError(f"{where} has several subsets. Name one of: hf://{', hf://'.join(subsets)}.")
    return chosen or names
