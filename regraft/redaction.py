"""Takes secrets out of text that is about to be shown or stored."""

import os
import re
from typing import Any

HIDDEN = "***"

_SECRET_NAME = re.compile(r"(^|_)(AUTH|CREDENTIALS?|PASS|PASSWD|PAT|SAS|SIG)(_|$)|KEY$|TOKEN$|SECRET|PASSWORD", re.I)
# Replacing a shorter value, such as "1" or "true", would garble the text around it.
_SHORTEST_SECRET = 8
_URL_LOGIN = re.compile(r"(?<=://)[^/\s]+(?=@)")
_URL_QUERY = re.compile(r"(://[^\s?]+\?)([^\s'\"]*=[^\s'\"]*)")
_HUB_TOKEN = re.compile(r"\bhf_[A-Za-z0-9]{20,}")
_REFERENCE = re.compile(r"\$\{\w+\}")


def redact(text: str) -> str:
    """Secret environment values become `${NAME}`; logins and query values in URLs, and hub tokens, become `***`."""
    for name, value in os.environ.items():
        if len(value) >= _SHORTEST_SECRET and value in text and _SECRET_NAME.search(name):
            text = text.replace(value, f"${{{name}}}")
    text = _URL_LOGIN.sub(lambda login: _hide_login(login[0]), text)
    text = _URL_QUERY.sub(lambda url: url[1] + _hide_query(url[2]), text)
    return _HUB_TOKEN.sub(HIDDEN, text)


def redact_all(value: Any) -> Any:
    """`redact` applied to every string in a JSON-like value."""
    if isinstance(value, dict):
        return {key: redact_all(item) for key, item in value.items()}
    if isinstance(value, list):
        return [redact_all(item) for item in value]
    return redact(value) if isinstance(value, str) else value


def _hide_login(login: str) -> str:
    user, colon, password = login.partition(":")
    if _REFERENCE.fullmatch(password if colon else user):
        return login
    # Some services take the token as the user name, so that goes too.
    return HIDDEN


def _hide_query(query: str) -> str:
    return re.sub(r"=([^&]*)", lambda value: value[0] if _REFERENCE.fullmatch(value[1]) else f"={HIDDEN}", query)
