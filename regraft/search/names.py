"""A trial's name, such as `zero=2,tokens=512`. It depends on the space and the choices, never on other trials."""

import json
import re
from collections import Counter
from typing import Any

from regraft.config import keys
from regraft.config.choosing import Choices
from regraft.config.spaces import Space
from regraft.records import digest
from regraft.redaction import redact

_SHORT = {"micro_batch_tokens": "tokens", "activation_checkpointing": "checkpointing", "stage": "zero"}
_LONGEST_VALUE, _LONGEST_NAME = 24, 120


def name_of(choices: Choices, space: Space) -> str:
    labels = _labels(sorted(space.axes, key=_place_in_the_schema))
    parts = (f"{labels[key]}={label_of(key, choices[key], space)}" for key in labels if choices[key] is not None)
    name = ",".join(parts) or "defaults"
    return name if len(name) <= _LONGEST_NAME else _marked(name[: _LONGEST_NAME - 7], name)


def label_of(key: str, value: Any, space: Space) -> str:
    """A choice that reads like another of its axis gets a mark."""
    text = _in_short(value)
    is_alike = sum(_in_short(other) == text for other in space.lists.get(key, [])) > 1
    return _marked(text, value) if is_alike else text


def _place_in_the_schema(dotted: str) -> tuple[int, str]:
    """So that a space which is written in another order has the same trials."""
    key = ("train", "zero") if dotted.endswith(".stage") else keys.from_dotted(dotted)
    return max(place for place, known in enumerate(keys.ANNOTATIONS) if key[: len(known)] == known), dotted


def _labels(axes: list[str]) -> dict[str, str]:
    short = {key: _SHORT.get(last := key.rpartition(".")[2], last).removesuffix("_size") for key in axes}
    uses = Counter(short.values())
    return {key: _plain(label if uses[label] == 1 else key) for key, label in short.items()}


def _in_short(value: Any) -> str:
    if isinstance(value, bool):
        return "on" if value else "off"
    if isinstance(value, int | float):
        return _number(value)
    if isinstance(value, dict | list):
        items = value.values() if isinstance(value, dict) else value
        return "+".join(_in_short(item) for item in items if item is not True)[:_LONGEST_VALUE] or "none"
    text = "none" if value is None else redact(str(value)).rstrip("/").rpartition("/")[2]
    return _plain(text)[:_LONGEST_VALUE] or "blank"


def _number(value: float) -> str:
    """In the fewest characters that lose nothing."""
    exact = next(text for digits in range(18) if float(text := f"{value:.{digits}e}") == float(value))
    scientific, plain = re.sub(r"e\+?(-?)0?(?=\d)", r"e\1", exact), json.dumps(value).removesuffix(".0")
    return plain if len(plain) <= 6 and "e" not in plain else min(scientific, plain, key=len)


def _plain(text: str) -> str:
    """Safe in a path, and in a query to MLflow."""
    return re.sub(r"[^\w.-]+", "_", text, flags=re.ASCII).strip("_")


def _marked(text: str, whole: Any) -> str:
    return f"{text}~{digest(whole)[:6]}"
