"""Every reply that a model has given under one name. They may have been paid for, so they are no part of the cache.

A file has a line for each, which is added as soon as the reply has come. Its fields are named as an outcome's are, so
`regraft erase` finds them.
"""

import json
import logging
import os
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

from regraft.data.rows import Fields
from regraft.errors import InputError, RegraftError
from regraft.inference.chat_server import Reply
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
        if not self.file.exists():
            return {}
        with self.file.open("rb") as lines:
            # Of two replies the first counts, so that a row keeps its answer.
            return dict(reversed([(key, reply) for key, reply, _ in self._entries(lines)]))

    def fetch(self) -> None:
        """A key that is here is not taken again, since it may have been erased."""
        if self._copy and (stored := self._copy.read()):
            own = self.file.read_bytes().splitlines() if self.file.exists() else []
            known = {key for key, _, _ in self._entries(own)}
            for line in (line for key, _, line in self._entries(stored.splitlines()) if key not in known):
                _append(self.file, line)

    def share(self) -> None:
        if self._copy and self.file.exists():
            try:
                self._copy.write(self.file.read_bytes())
            except RegraftError as error:
                log.warning("The replies are only on this disk. %s", error)

    def _entries(self, lines: Iterable[bytes]) -> Iterator[tuple[str, Reply, bytes]]:
        """An erased reply counts as empty, so that it is not asked for again."""
        for line in lines:
            with suppress(ValueError):
                entry = json.loads(line)
                if entry["format_version"] > _FORMAT:
                    raise InputError(f"{self.file} was written by a newer regraft. Upgrade it.")
                yield entry["key"], Reply(entry.get("prediction", ""), entry["cut_short"]), line
