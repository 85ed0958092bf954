"""Finds the encoding of a file that a person has saved: UTF-8, UTF-16, UTF-32 or Windows-1252."""

import codecs
import logging
import re
from collections.abc import Iterable
from pathlib import Path

from regraft.errors import InputError

log = logging.getLogger(__name__)

_MARKS = {"utf-32": (codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE), "utf-16": (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)}
_UNMARKED_WIDE = ["utf_16_le", "utf_16_be"]
_SAMPLE_BYTES = 2**16
_OTHER_ALPHABET = re.compile(rb"[\xc0-\xff]{5}")


def read_text(path: Path) -> str:
    content = path.read_bytes()
    try:
        text = content.decode(find_encoding([content], str(path)))
    except UnicodeError:
        raise InputError(f"{path} is not whole UTF-16 text. Save it as UTF-8.") from None
    return text.replace("\r\n", "\n").replace("\r", "\n")


def find_encoding(chunks: Iterable[bytes], label: str) -> str:
    """Reads all the chunks, since a file can be plain ASCII up to its last line."""
    utf8, survey = codecs.getincrementaldecoder("utf-8")("surrogateescape"), _Survey()
    wide = None
    for number, chunk in enumerate(chunks):
        wide = _wide_encoding(chunk) if number == 0 else wide
        if not wide:
            survey.see(chunk, utf8.decode(chunk))
    survey.see(b"", utf8.decode(b"", final=True))
    return wide or survey.encoding(label)


def _wide_encoding(start: bytes) -> str | None:
    if marked := next((encoding for encoding, marks in _MARKS.items() if start.startswith(marks)), None):
        return marked
    return _likeliest(start[:_SAMPLE_BYTES], _UNMARKED_WIDE) if b"\0" in start[:4] else None


def _likeliest(sample: bytes, encodings: list[str]) -> str | None:
    from charset_normalizer import from_bytes  # A config error should not wait for it.

    best = from_bytes(sample, cp_isolation=encodings, preemptive_behaviour=False, enable_fallback=False).best()
    return best.encoding if best else None


class _Survey:
    """What stands against UTF-8 in a file, and what for it."""

    def __init__(self) -> None:
        self._line, self._bad_line, self._sample = 1, 0, b""
        self._has_latin_utf8, self._lead_of_utf8 = False, 0

    def see(self, chunk: bytes, as_utf8: str) -> None:
        if not as_utf8.isascii():
            # Windows-1252 can be valid UTF-8 by chance, as ß“ is, but then hardly as a Latin letter or punctuation.
            self._has_latin_utf8 = self._has_latin_utf8 or bool(re.search("[\x80-\u017f\u2000-\u21ff]", as_utf8))
            undecoded = len(as_utf8) - len(as_utf8.encode(errors="ignore").decode())
            self._lead_of_utf8 += len(as_utf8) - len(as_utf8.encode("ascii", "ignore")) - 2 * undecoded
            if not self._bad_line and (bad := re.search("[\udc80-\udcff]", as_utf8)):
                self._bad_line = self._line + as_utf8.count("\n", 0, bad.start())
            if self._bad_line and len(self._sample) < _SAMPLE_BYTES:
                self._sample += b"\n".join(line for line in chunk.splitlines() if not line.isascii()) + b"\n"
        self._line += as_utf8.count("\n")

    def encoding(self, label: str) -> str:
        if not self._bad_line:
            return "utf-8-sig"
        # Read as Windows-1252, a UTF-8 file with one broken byte would have all its other letters spoilt.
        word = re.search(rb"\S{0,12}[\x80-\xff]\S{0,12}", self._sample)
        if (
            not word
            or self._has_latin_utf8
            or self._lead_of_utf8 > 0
            or _OTHER_ALPHABET.search(self._sample)
            or not _likeliest(self._sample, ["cp1252"])
        ):
            raise InputError(
                f"{label} line {self._bad_line}: not UTF-8, UTF-16 or Windows-1252 text. Save it as UTF-8."
            )
        message = "%s is read as Windows-1252. If %r on line %d is wrong, save it as UTF-8."
        log.warning(message, label, word[0].decode("cp1252", "replace"), self._bad_line)
        return "cp1252"
