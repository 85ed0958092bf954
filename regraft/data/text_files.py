"""Opens a data file as text, however it is compressed and encoded, and holds it to the limits."""

import gzip
import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache, partial
from pathlib import Path
from typing import TextIO

from regraft import limits
from regraft.decoding import find_encoding
from regraft.errors import InputError

_GZIP = b"\x1f\x8b"
_BLOCK_BYTES, _BLOCKS_SAMPLED = 2**16, 16
_OPEN_CHARACTER = re.compile(rb".[\x80-\xff]|[\xd8-\xdb].", re.S)  # in UTF-8 or UTF-16


@dataclass(frozen=True)
class File:
    path: Path
    label: str
    encoding: str | None = None
    """As `data.encoding`."""

    def text(self) -> TextIO:
        """Every kind of line end reads as "\\n", inside a quoted cell too."""
        details = self.path.stat()
        encoding = _encoding_of(self, details.st_size, details.st_ctime_ns)
        return (
            gzip.open(self.path, "rt", encoding=encoding)
            if self.begins_with(_GZIP)
            else self.path.open(encoding=encoding)
        )

    def lines(self) -> Iterator[str]:
        with self.text() as stream:
            for number, line in enumerate(iter(partial(stream.readline, limits.ROW_CHARACTERS + 1), ""), 1):
                if len(line) > limits.ROW_CHARACTERS:
                    raise too_large(self.at(number))
                yield line

    def at(self, line: int) -> str:
        return f"{self.label} line {line}"

    def begins_with(self, magic: bytes) -> bool:
        with self.path.open("rb") as stream:
            return stream.read(len(magic)) == magic

    def require_plausible(self, compressed: int, expanded: int) -> None:
        if limits.expands_too_far(compressed, expanded):
            raise InputError(
                f"{self.label} expands to over {limits.EXPANSION} times its size, which is the limit. "
                "If that is real data, save it without compression."
            )


def too_large(origin: str) -> InputError:
    return InputError(
        f"{origin}: a row may have {limits.ROW_CHARACTERS:,} characters, and this one has more. "
        "Look for a quotation mark that is not closed, or cut the text into rows or lines."
    )


@lru_cache(maxsize=4096)
def _encoding_of(file: File, size: int, changed_at: int) -> str:
    """Remembered, since a file is opened several times. It can be plain ASCII up to its last line."""
    sample: list[bytes] = []
    for block in _blocks(file):
        if not sample or (len(sample) < _BLOCKS_SAMPLED and not block.isascii()):
            sample.append(block)
    return find_encoding(b"".join(sample), file.label, file.encoding, "data.encoding")


def _blocks(file: File) -> Iterator[bytes]:
    """None ends inside a character."""
    with file.path.open("rb") as stored:
        stream = gzip.GzipFile(fileobj=stored) if file.begins_with(_GZIP) else stored
        while block := bytearray(stream.read(_BLOCK_BYTES)):
            file.require_plausible(stored.tell(), stream.tell())
            while _OPEN_CHARACTER.match(block[-2:]) and len(block) < limits.MIB and (more := stream.read(4)):
                block += more
            yield bytes(block)
