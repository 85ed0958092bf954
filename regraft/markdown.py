"""Keeps a user's text as text in Markdown."""

import re

_MARKUP = re.compile(r"([\\`*_\[\]<>|&~#!])")


def plain(text: str) -> str:
    return _MARKUP.sub(r"\\\1", " ".join(text.split()))


def code(text: str) -> str:
    """Also fit for a table's cell."""
    text = " ".join(text.split())
    return plain(text) if "`" in text or "|" in text else f"`{text}`"
