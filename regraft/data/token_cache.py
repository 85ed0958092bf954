"""Keeps what each row was encoded to, so that the next night tokenises only the new ones."""

import logging
import marshal
from array import array
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Executor, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import fields
from itertools import compress
from operator import attrgetter
from pathlib import Path
from typing import BinaryIO, TypeVar

import numpy as np

from regraft.data.rows import Row, text_hash
from regraft.data.tokenize import Encoded, Encoder, Example, Question, ReadRow
from regraft.records import digest
from regraft.system import folders

log = logging.getLogger(__name__)

_ROWS, _INDEX = "rows.bin", "index.npy"
_ROWS_AT_ONCE, _CHARACTERS_AT_ONCE = 1024, 2**19
_FORMAT = 2
"""Of `marshal`. Later ones look for repeated objects, which takes twice as long."""
_OF_AN_EXAMPLE, _OF_A_QUESTION = (attrgetter(*(one.name for one in fields(kind))) for kind in (Example, Question))
_OTHERS = attrgetter(*(one.name for one in fields(Encoded)[2:]))
Item = TypeVar("Item")
Finish = Callable[[], Iterable[tuple[Row, Item, Encoded]]]


class TokenCache:
    """It reads the last preparation's rows, and writes this one's."""

    def __init__(self, encoder: Encoder, earlier: Path | None, file: BinaryIO, thread: Executor) -> None:
        self._encoder, self._file, self._thread = encoder, file, thread
        self._earlier = np.memmap(earlier / _ROWS, np.uint8, mode="r") if earlier else np.empty(0, np.uint8)
        self._keys, self._starts, self._ends = np.load(earlier / _INDEX) if earlier else np.zeros((3, 1), np.uint64)
        self._new_keys, self._new_sizes = array("Q"), array("Q")
        self.reused = 0

    def encode(self, rows: Iterable[tuple[Row, Item]]) -> Iterator[tuple[Row, Item, Encoded]]:
        """Each row comes with something of the caller's. The next rows are tokenised while the caller has these."""
        finish: Finish[Item] = list
        for following in self._started(rows):
            yield from finish()
            finish = following
        yield from finish()

    def _started(self, rows: Iterable[tuple[Row, Item]]) -> Iterator[Finish[Item]]:
        keys, read, items, characters = list[int](), list[ReadRow](), list[Item](), 0
        for row, item in rows:
            key, size = _key_and_size(row)
            keys.append(key)
            read.append(self._encoder.read(row))
            items.append(item)
            if len(keys) == _ROWS_AT_ONCE or (characters := characters + size) > _CHARACTERS_AT_ONCE:
                yield self._start(keys, read, items)
                keys, read, items, characters = [], [], [], 0
        yield self._start(keys, read, items)

    def _start(self, keys: list[int], read: list[ReadRow], items: list[Item]) -> Finish[Item]:
        wanted = np.array(keys, np.uint64)
        places = self._keys.searchsorted(wanted).clip(max=len(self._keys) - 1)
        are_new = (self._keys[places] != wanted).tolist()
        finish_new = self._encoder.start(list(compress(read, are_new)), self._thread)

        def finish() -> Iterable[tuple[Row, Item, Encoded]]:
            new, spans = (
                iter(finish_new()),
                zip(self._starts[places].tolist(), self._ends[places].tolist(), strict=True),
            )
            stored = [
                None if is_new else self._earlier.data[slice(*span)]
                for is_new, span in zip(are_new, spans, strict=True)
            ]
            encoded = [_parsed(one) if one else next(new) for one in stored]
            self._keep(keys, [one or _as_bytes(own) for one, own in zip(stored, encoded, strict=True)])
            self.reused += are_new.count(False)
            return zip([one.row for one in read], items, encoded, strict=True)

        return finish

    def _keep(self, keys: list[int], records: list[bytes | memoryview]) -> None:
        self._file.write(b"".join(records))
        self._new_keys.extend(keys)
        self._new_sizes.extend(map(len, records))

    def save_index(self, path: Path) -> None:
        keys, sizes = np.asarray(self._new_keys), np.asarray(self._new_sizes)
        order, ends = keys.argsort(), sizes.cumsum()
        np.save(path, np.stack([keys[order], (ends - sizes)[order], ends[order]]))


@contextmanager
def token_cache(encoder: Encoder, key: str) -> Iterator[TokenCache]:
    """`key` is a digest of all that the encoder depends on."""
    folder = folders.cache_entry(
        "tokens", digest(key, [one.name for kind in (Encoded, Question) for one in fields(kind)])
    )
    with (
        folders.locked(folder),
        folders.publish(folder, key) as out,
        (out / _ROWS).open("wb") as file,
        ThreadPoolExecutor(1) as thread,
    ):
        yield (cache := TokenCache(encoder, None if folders.find_damage(folder) else folder, file, thread))
        cache.save_index(out / _INDEX)
    if cache.reused:
        log.info("The tokens of %d rows are known from before.", cache.reused)


def _key_and_size(row: Row) -> tuple[int, int]:
    """A row's id ignores the order of nested keys, and its tokens do not."""
    try:
        return row.id, sum(map(str.__len__, row.fields.values()))
    except TypeError:
        return text_hash(text := repr(row.fields)), len(text)


def _as_bytes(encoded: Encoded) -> bytes:
    question = _OF_A_QUESTION(encoded.question) if encoded.question else None
    return marshal.dumps((list(map(_OF_AN_EXAMPLE, encoded.examples)), question, _OTHERS(encoded)), _FORMAT)


def _parsed(stored: memoryview) -> Encoded:
    sequences, question, others = marshal.loads(stored)
    return Encoded([Example(*one) for one in sequences], question and Question(*question), *others)
