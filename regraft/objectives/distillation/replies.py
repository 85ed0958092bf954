"""Every reply that a model has given under one name. They may have been paid for, so they are no part of the cache.

A file has a line for each, which is added as soon as the reply has come. Its fields are named as an outcome's are, so
`regraft erase` finds them.
"""

import json
import logging
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from regraft.data.rows import Fields
from regraft.errors import InputError, RegraftError
from regraft.inference.chat_server import Reply
from regraft.records import write_atomically
from regraft.runs.folder import REPLIES
from regraft.system.folders import home
from regraft.system.remote_storage import Remote

log = logging.getLogger(__name__)

_FORMAT = 1


def add_reply(file: Path, key: str, row: Fields, reply: Reply) -> None:
    entry = {"format_version": _FORMAT, "key": key, "row": row, "prediction": reply.text, "cut_short": reply.cut_short}
    _append(file, json.dumps(entry).encode())


def _append(file: Path, line: bytes) -> None:
    """In one write, so that processes need no lock. The break comes first, to end a line that a kill has cut."""
    descriptor = os.open(file, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o666)
    try:
        os.write(descriptor, b"\n" + line)
    finally:
        os.close(descriptor)


class Replies:
    def __init__(self, name: str, model: str, storage: str | None) -> None:
        """`model` is a digest. With `storage` the file has a copy there, for workers that begin with an empty disk."""
        self.file = home(REPLIES, name) / f"{model[:24]}.jsonl"
        self._copy = Remote.open(storage, "storage") / REPLIES / name / self.file.name if storage else None

    def read(self) -> dict[str, Reply]:
        """Of two replies the first counts, so that a row keeps its answer.

        One that was erased for quoting another row counts as empty, so that it is not written again.
        """
        entries = (entry for entry in reversed(_entries(self._own()).values()) if "row" in entry)
        return {entry["key"]: Reply(entry.get("prediction", ""), entry["cut_short"]) for entry in entries}

    def fetch(self) -> None:
        if self._copy and (stored := self._copy.read()):
            write_atomically(self.file, _merged(self._own(), stored))

    def share(self) -> None:
        if self._copy and self.file.exists():
            try:
                self._copy.write(_merged(self._copy.read() or b"", self._own()))
            except RegraftError as error:
                log.warning("The replies are only on this disk. %s", error)

    def _own(self) -> bytes:
        return self.file.read_bytes() if self.file.exists() else b""


def asked_rows(name: str) -> Iterator[Fields]:
    """All that any model has been asked about under this name."""
    for file in sorted(home(REPLIES, name).glob("*.jsonl")):
        yield from (one["row"] for one in _entries(file.read_bytes()).values() if "row" in one)


def _entries(content: bytes) -> dict[bytes, dict[str, Any]]:
    """By their lines."""
    found = {}
    for line in content.splitlines():
        with suppress(ValueError):
            found[line] = json.loads(line)
    if any(entry["format_version"] > _FORMAT for entry in found.values()):
        raise InputError(f"The replies in {home(REPLIES)} were written by a newer regraft. Upgrade it.")
    return found


def _merged(*contents: bytes) -> bytes:
    """What has been erased in one is not brought back by another that has not heard of that."""
    files = list(map(_entries, contents))
    erased = [{entry["key"] for entry in own.values() if entry.get("is_erased")} for own in files]
    unheard = [set().union(*erased) - own for own in erased]
    lines = (
        line for own, gone in zip(files, unheard, strict=True) for line, one in own.items() if one["key"] not in gone
    )
    return b"\n".join(dict.fromkeys(lines))
