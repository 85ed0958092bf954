"""Keeps encoded images, within a limit on disk and a smaller one in memory."""

import hashlib
import logging
import os
import time
from collections import OrderedDict
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cached_property
from pathlib import Path

from safetensors import SafetensorError
from safetensors.torch import load, save
from torch import Tensor

from regraft.errors import InputError
from regraft.records import write_into_cache
from regraft.system.folders import home

log = logging.getLogger(__name__)

CACHE_SIZE = "REGRAFT_IMAGE_CACHE_GB"
_USUAL_GB, _BYTES_IN_MEMORY = 20.0, 2**26
_CHECKSUM_BYTES = 16

Tensors = list[Tensor]


class FeatureCache:
    """On disk, up to a size. The latest few are in memory too, and a request's image is only there."""

    def __init__(self) -> None:
        self._recent, self._opened_at = OrderedDict[str, Tensors](), time.time()
        self._room, self._has_warned = 0, False
        """The bytes that may be written before the folder is measured again."""

    def get(self, name: str, compute: Callable[[], Tensors], may_store: bool) -> Tensors:
        if name not in self._recent:
            if (tensors := self._read(name) if may_store else None) is None:
                tensors = [one.detach().cpu().contiguous() for one in compute()]
                if may_store:
                    self._write(name, tensors)
            self._remember(name, tensors)
        self._recent.move_to_end(name)
        return self._recent[name]

    def _remember(self, name: str, tensors: Tensors) -> None:
        self._recent[name] = tensors
        while len(self._recent) > 1 and sum(t.nbytes for own in self._recent.values() for t in own) > _BYTES_IN_MEMORY:
            self._recent.popitem(last=False)

    @cached_property
    def _folder(self) -> Path:
        return home("cache", "image_features")

    def _read(self, name: str) -> Tensors | None:
        with suppress(OSError, SafetensorError):  # It is computed again.
            content = (self._folder / name).read_bytes()
            if content[:_CHECKSUM_BYTES] == _checksum(content[_CHECKSUM_BYTES:]):
                os.utime(self._folder / name)
                by_place = load(content[_CHECKSUM_BYTES:])
                return [by_place[str(place)] for place in range(len(by_place))]
        return None

    def _write(self, name: str, tensors: Tensors) -> None:
        content = save({str(place): tensor.clone() for place, tensor in enumerate(tensors)})
        if self._make_room(_CHECKSUM_BYTES + len(content)):
            write_into_cache(self._folder / name, _checksum(content) + content)

    def _make_room(self, size: int) -> bool:
        """What this process has used stays. Otherwise each epoch would push out what the next one needs first."""
        if self._room < size and not self._has_warned:
            oldest_first = sorted(_stats(self._folder), key=lambda entry: entry[1].st_mtime)
            self._room = _most_bytes() - sum(stat.st_size for _, stat in oldest_first)
            for path, stat in oldest_first:
                if self._room >= size + _most_bytes() // 20 or stat.st_mtime >= self._opened_at:
                    break
                path.unlink(missing_ok=True)
                self._room += stat.st_size
        if self._room >= size:
            # Other processes write too, so the folder is measured again after a small part of the room.
            self._room = min(self._room - size, _most_bytes() // 20)
            return True
        if not self._has_warned:
            log.warning("The cache of encoded images is full, so some are encoded each time. Raise %s.", CACHE_SIZE)
        self._has_warned = True
        return False


def _most_bytes() -> int:
    try:
        return int(float(os.environ.get(CACHE_SIZE) or _USUAL_GB) * 1e9)
    except (ValueError, OverflowError):
        raise InputError(f"{CACHE_SIZE} is not a number. Set it to the gigabytes to use, such as 20.") from None


def _stats(folder: Path) -> Iterator[tuple[Path, os.stat_result]]:
    for path in folder.iterdir():
        with suppress(FileNotFoundError):
            yield path, path.stat()


def _checksum(content: bytes) -> bytes:
    return hashlib.sha256(content).digest()[:_CHECKSUM_BYTES]
