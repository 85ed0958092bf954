"""Reads the tool calls in an answer, in the ways that chat templates write them."""

import json
import re
from collections import Counter
from collections.abc import Iterator
from typing import Any

Call = tuple[str, str]
"""A function's name, and its arguments as canonical JSON."""

_MARKER = re.compile(r"<tool_call>|\[TOOL_CALLS\]|<\|python_tag\|>|<function=")
_OPENING = re.compile(r'\{\s*"name"\s*:[^{]*"(arguments|parameters)"')
_START = re.compile(r"<function=(?P<tagged>[^>\s]+)>\s*|(?P<named>[\w.-]+)(\[CALL_ID\]\w*)?\[ARGS\]\s*|(?=\{)")
_PARAMETER = re.compile(r"<parameter=([^>\s]+)>\s*(.*?)\s*</parameter>", re.S)
# 1 and 1.0 are the same number in JSON. Python would also let true equal 1, so values are compared as text.
_DECODER = json.JSONDecoder(parse_float=lambda text: int(float(text)) if float(text).is_integer() else float(text))


def tool_call(prediction: str, reference: str) -> bool:
    """The same calls in any order. A call that cannot be read is wrong, also where none is expected."""
    predicted, expected = read_calls(prediction), read_calls(reference)
    return predicted is not None and expected is not None and Counter(predicted) == Counter(expected)


def read_calls(answer: str) -> list[Call] | None:
    """None when the answer begins a call that cannot be read."""
    text = answer.rpartition("</think>")[2]
    calls = list(_calls(text))
    readable = list(filter(None, calls))
    begun = max(text.count("<tool_call>"), text.count("<function="), bool(_MARKER.search(text)))
    return readable if len(readable) >= max(begun, len(calls)) else None


def _calls(text: str) -> Iterator[Call | None]:
    position = 0
    while start := _START.search(text, position):
        name = start["tagged"] or start["named"]
        value, end = _json_at(text, start.end())
        if start["tagged"] and value is None:
            body, closed, _ = text[start.end() :].partition("</function>")
            value = {key: _parsed(item) for key, item in _PARAMETER.findall(body)} if closed else None
            end = start.end() + len(body)
        if name and isinstance(value, dict):
            yield name, json.dumps(value, sort_keys=True)
        elif isinstance(value, dict):
            yield from _calls_in(value)
        elif name or _OPENING.match(text, start.end()):
            yield None
        position = max(end, start.start() + 1)


def _calls_in(value: Any) -> Iterator[Call]:
    if not isinstance(value, dict):
        return
    key = next((key for key in ("arguments", "parameters") if key in value), None)
    if key and isinstance(value.get("name"), str):
        yield value["name"], json.dumps(_parsed(value[key]), sort_keys=True)
    for inner in [value.get("function"), *(listed if isinstance(listed := value.get("tool_calls"), list) else [])]:
        yield from _calls_in(inner)


def _json_at(text: str, position: int) -> tuple[Any, int]:
    try:
        return _DECODER.raw_decode(text, position)
    except (ValueError, RecursionError):
        return None, position


def _parsed(value: Any) -> Any:
    """OpenAI's format holds the arguments as JSON inside a string."""
    if not isinstance(value, str):
        return value
    parsed, end = _json_at(value, 0)
    return parsed if value and end == len(value) else value
