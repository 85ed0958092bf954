"""Keeps a user's text as text, in Markdown and on a terminal."""

import re

_VISIBLE = {code: repr(chr(code))[1:-1] for code in [*range(32), *range(127, 160)]} | {ord("\n"): "↵\n"}
_MARKUP = re.compile(r"([\\`*_\[\]<>|&~#!])")


def plain(text: str) -> str:
    return _MARKUP.sub(r"\\\1", " ".join(text.split()))


def code(text: str) -> str:
    """Also fit for a table's cell."""
    text = " ".join(text.split())
    return plain(text) if "`" in text or "|" in text else f"`{text}`"


def visible(text: str) -> str:
    """For a terminal, with every control character and line break shown."""
    return text.translate(_VISIBLE)


def harmless(text: str) -> str:
    """For a terminal, with nothing that could move the cursor."""
    return text.translate({code: shown for code, shown in _VISIBLE.items() if chr(code) not in "\n\t"})
