"""Finds the encoding of a file that a person has saved."""

import logging
import math
from pathlib import Path

from regraft.errors import InputError, first_line

log = logging.getLogger(__name__)

_MARKED = ["utf_32", "utf_16"]
"""charset-normalizer takes these only behind a byte-order mark."""


def read_text(path: Path) -> str:
    """For a config, a template or a hostfile."""
    try:
        return path.read_text(find_encoding(path.read_bytes(), str(path)))
    except UnicodeError as error:
        raise InputError(f"{path} is not text in one encoding: {first_line(error)}. Save it as UTF-8.") from None


def find_encoding(sample: bytes, label: str, stated: str | None = None, key: str = "") -> str:
    """A file that is not Unicode is in the `stated` encoding, which `key` sets, or else in Windows-1252."""
    from charset_normalizer import from_bytes  # `--help` should not wait for it.

    wide = ["utf_16_be" if sample.startswith(b"\0") else "utf_16_le"]
    candidates = [*_MARKED, *(wide if b"\0" in sample[:4] else ["utf_8", "cp1252"])]
    # The first that fits is taken. Left to rank them, the library misreads short files and unusual symbols.
    matches = from_bytes(sample, cp_isolation=candidates, threshold=math.inf, preemptive_behaviour=False)
    fitting = {name for match in matches for name in match.could_be_from_charset}
    found = next((name for name in candidates if name in fitting), None)
    if stated and (found in (None, "cp1252") or sample.isascii()):
        return stated
    if found == "cp1252":
        remedy = f"set {key} or save it as UTF-8" if key else "save it as UTF-8"
        log.warning("%s is not Unicode, and is read as Windows-1252. If its letters come out wrong, %s.", label, remedy)
    return "utf-8-sig" if found in (None, "utf_8") else str(found)
