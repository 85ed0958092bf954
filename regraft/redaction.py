"""Makes text safe to show or store: without secrets, and unable to act as Markdown or to move a cursor."""

import hashlib
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from urllib.parse import unquote

HIDDEN = "***"
_SECRET_NAME = re.compile(r"(^|_)(AUTH|CREDENTIALS?|PASS|PASSWD|PAT|SAS|SIG)(_|$)|KEY$|TOKEN$|SECRET|PASSWORD", re.I)
_SECRET_PARAMETER = re.compile(rf"{_SECRET_NAME.pattern}|SIGNATURE|PWD", re.I)
_CONNECTION_PASSWORD = re.compile(r"odbc_connect=.*\b(PWD|PASSWORD)=(?!\$\{)", re.I)
# Replacing a shorter value, such as "1" or "true", would garble the text around it.
_SHORTEST_SECRET = 8
# A password may hold a slash. In a web address, digits before one are a port; a database's password may hold anything.
_URL_LOGIN = re.compile(
    r"(?<=://)(?:(?<!http://)(?<!https://)[^/\s:@]*:[^@\n]*(?:@[^/\s]*)?|[^/\s]+|[^/\s:]+:(?!\d+/)\S+?)(?=@)"
)
_URL_QUERY = re.compile(r"(https?://[^\s?#]+[?#]|://[^\s?]+\?(?=\S*=))([^\s'\"]+)")
_HUB_TOKEN = re.compile(r"\bhf_[A-Za-z0-9]{20,}")
_REFERENCE = re.compile(r"\$\{\w+\}")
_LONGEST_QUOTE = 60
_may_quote: ContextVar[bool] = ContextVar("may_quote", default=True)
may_quote = _may_quote.get
_MARKUP = re.compile(r"([\\`*_\[\]<>|&~#!])")


def redact(text: str) -> str:
    """As `redact_tokens`, and the logins and query values of URLs become `***`."""
    text = _URL_LOGIN.sub(lambda login: _hide_login(login[0]), redact_tokens(text))
    return _URL_QUERY.sub(lambda url: url[1] + "&".join(map(_hide_parameter, url[2].split("&"))), text)


def redact_tokens(text: str) -> str:
    """Secret environment values become `${NAME}`, and hub tokens become `***`."""
    for name, value in os.environ.items():
        if len(value) >= _SHORTEST_SECRET and value in text and _SECRET_NAME.search(name):
            text = text.replace(value, f"${{{name}}}")
    return _HUB_TOKEN.sub(HIDDEN, text)


def is_secret_name(name: str) -> bool:
    return bool(_SECRET_NAME.search(name))


def holds_secret(text: str) -> bool:
    """Whether a URL in it has a password, or a query value with a secret's name, that is not a `${NAME}` reference."""
    if _CONNECTION_PASSWORD.search(unquote(text)):
        return True
    logins = (login[0] for login in _URL_LOGIN.finditer(text) if ":" in login[0] or text.startswith("http"))
    parameters = (parameter for url in _URL_QUERY.finditer(text) for parameter in url[2].split("&"))
    named = (part for part in parameters if _SECRET_PARAMETER.search(part.partition("=")[0]))
    return any(_hide_login(login) != login for login in logins) or any(_hide_parameter(part) != part for part in named)


def _hide_login(login: str) -> str:
    user, colon, password = login.partition(":")
    if _REFERENCE.fullmatch(password if colon else user):
        return login
    # Some services take the token as the user name, so that goes too.
    return HIDDEN


def _hide_parameter(parameter: str) -> str:
    name, equals, value = parameter.partition("=")
    if _REFERENCE.fullmatch(value if equals else name):
        return parameter
    return f"{name}={HIDDEN}" if equals else HIDDEN


@contextmanager
def quoting(is_allowed: bool) -> Iterator[None]:
    """Whether messages may quote the data inside. They reach MLflow, Prefect and whoever is notified."""
    token = _may_quote.set(is_allowed)
    try:
        yield
    finally:
        _may_quote.reset(token)


def quoted(text: str) -> str:
    """Text from the data, for a message."""
    if not may_quote() or is_fingerprint(text):
        return fingerprint(text)
    return repr(text if len(text) <= _LONGEST_QUOTE else text[: _LONGEST_QUOTE - 1] + "…")


def fingerprint(text: str) -> str:
    """Stands in for a text that must not leave the machine: the start of its SHA-256."""
    return text if is_fingerprint(text) else "#" + hashlib.sha256(text.encode(errors="replace")).hexdigest()[:8]


def is_fingerprint(text: str) -> bool:
    return bool(re.fullmatch(r"#[0-9a-f]{8}", text))


_VISIBLE = {code: repr(chr(code))[1:-1] for code in [*range(32), *range(127, 160)]} | {ord("\n"): "↵\n"}


def plain(text: str) -> str:
    return _MARKUP.sub(r"\\\1", " ".join(text.split()))


def code(text: str) -> str:
    """Also fit for a table's cell."""
    text = " ".join(text.split())
    return plain(text) if "`" in text or "|" in text else f"`{text}`"


def padded(markdown: str) -> str:
    """MLflow's UI draws a table with no space between its columns."""
    return "\n".join(
        line.replace(" | ", " &emsp; | ") if line.startswith("|") else line for line in markdown.split("\n")
    )


def visible(text: str) -> str:
    """For a terminal, with every control character and line break shown."""
    return text.translate(_VISIBLE)


def harmless(text: str) -> str:
    """For a terminal, with nothing that could move the cursor."""
    return text.translate({code: shown for code, shown in _VISIBLE.items() if chr(code) not in "\n\t"})
