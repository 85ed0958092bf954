"""Expands files, folders, globs and URLs into local files whose content is known."""

import glob
import logging
import re
import tempfile
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any, Literal

import fsspec

from regraft.config.schema import Source, Sources
from regraft.data.readers import SUFFIXES, format_suffix
from regraft.errors import InputError, RegraftError, TransientError, first_line
from regraft.home import home
from regraft.records import digest, file_digest
from regraft.redaction import redact

log = logging.getLogger(__name__)

Side = Literal["train", "eval"]

_NOT_DATA = re.compile(r"(^|/)[._]|(^|/)(readme|licen[cs]e|dataset_infos?)\.[^/]*$", re.I)
_SPLIT_NAMES = {"train": ["train|training"], "eval": ["validation|valid|val|dev", "test|eval"]}
_CONTENT_TAGS = ("ETag", "etag", "md5Hash", "blob_id")


@dataclass(frozen=True)
class DataFile:
    label: str
    """The name for messages, free of secrets."""
    path: Path
    suffix: str
    weight: float
    digest: str


def find_files(sources: Sources | list[str] | None, side: Side) -> list[DataFile]:
    listed = sources if isinstance(sources, list) else [sources] if sources else []
    weighted = [Source(path=source) if isinstance(source, str) else source for source in listed]
    return [file for source in weighted for file in _expand(source, side)]


def _expand(source: Source, side: Side) -> list[DataFile]:
    where = f"data.{side}: {source.path}"
    try:
        filesystem, path = fsspec.core.url_to_fs(source.path, skip_instance_cache=True, use_listings_cache=False)
    except (ImportError, ValueError) as error:
        raise InputError(f"{where} cannot be opened: {first_line(error)}. Check the URL's scheme.") from None
    try:
        return [_fetch(filesystem, name, source, side) for name in _list(filesystem, path, source.path, side)]
    except RegraftError:
        raise
    except Exception as error:  # Each filesystem has its own kinds. Their text can hold the URL, hence `from None`.
        raise _explain(error, where) from None


def _explain(error: Exception, where: str) -> RegraftError:
    cause = error.__cause__ or error
    status = getattr(cause, "status", None) or getattr(getattr(cause, "response", None), "status_code", None)
    if isinstance(error, PermissionError) or status in (401, 403):
        return InputError(f"{where} may not be read. Check its name, its permissions and your credentials.")
    # fsspec's HTTP filesystem calls every failure "not found", also a server that is down.
    if status == 404 or (isinstance(cause, FileNotFoundError | NotADirectoryError) and status is None):
        return InputError(f"{where} does not exist. Check the path; a relative one starts at the file that names it.")
    return TransientError(f"{where} cannot be fetched: {first_line(cause)}. Check the server and the network.")


def _list(filesystem: Any, path: str, url: str, side: Side) -> list[str]:
    if url.startswith(("http://", "https://")) or filesystem.isfile(path):
        return [path]
    if filesystem.isdir(path):
        names = [name for name in filesystem.find(path) if _is_data(name.removeprefix(path.rstrip("/")))]
        names = _pick_split(names, path, url, side) if url.startswith("hf://") else names
    elif glob.has_magic(path):
        names = [name for name in filesystem.glob(path) if _is_data(PurePosixPath(name).name)]
    else:
        return [filesystem.info(path)["name"]]  # raises, with the reason
    if not names:
        raise InputError(f"data.{side}: {url} holds no data files. They must end in one of {', '.join(SUFFIXES)}.")
    return sorted(names)


def _is_data(name: str) -> bool:
    if format_suffix(name) and not _NOT_DATA.search(name):
        return True
    log.debug("Not a data file, skipped: %s", name)
    return False


def _pick_split(names: list[str], root: str, url: str, side: Side) -> list[str]:
    """A hub data set holds all its splits and subsets side by side. Reading them all would train on the test rows."""

    def named(words: str) -> list[str]:
        pattern = re.compile(rf"(?<![a-z])({words})(?![a-z])", re.I)
        return [name for name in names if pattern.search(name.removeprefix(root))]

    chosen = next(filter(None, map(named, _SPLIT_NAMES[side])), [])
    if not chosen and any(named(words) for choices in _SPLIT_NAMES.values() for words in choices):
        raise InputError(f"data.{side}: {url} has no split for this purpose. Name its files with a glob.")
    subsets = sorted({str(PurePosixPath(name).parent) for name in chosen})
    if len(subsets) > 1:
        raise InputError(f"data.{side}: {url} has several subsets. Name one of: hf://{', hf://'.join(subsets)}.")
    return chosen or names


def _fetch(filesystem: Any, name: str, source: Source, side: Side) -> DataFile:
    is_local = "file" in filesystem.protocol
    label = redact(name if is_local else filesystem.unstrip_protocol(name))
    suffix = format_suffix(name.partition("?")[0] if name.startswith("http") else name)
    if not suffix:
        raise InputError(f"data.{side}: the format of {label} is unknown. Its name must end in {', '.join(SUFFIXES)}.")
    path = Path(name) if is_local else _download(filesystem, name, label)
    return DataFile(label, path, suffix, source.weight, file_digest(path))


def _download(filesystem: Any, name: str, label: str) -> Path:
    """Copies a remote file into the cache, unless the store vouches that the copy there is current."""
    details = filesystem.info(name)
    tag = next((str(details[key]) for key in _CONTENT_TAGS if details.get(key)), None)
    folder = home("cache", "downloads")
    tagged = folder / digest(filesystem.unstrip_protocol(name), tag)
    if tag and tagged.is_file():
        return tagged
    log.info("Downloading %s.", label)
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        partial = Path(scratch, "download")
        filesystem.get_file(name, str(partial))
        return partial.replace(tagged if tag else folder / file_digest(partial))
