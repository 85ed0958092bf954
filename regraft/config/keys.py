"""What the schema says about a dotted key."""

import difflib
from collections.abc import Iterator
from typing import Any, get_args, get_origin

from regraft.config.schema import Config, Section

Key = tuple[str, ...]


def _walk(section: type[Section], prefix: Key = ()) -> Iterator[tuple[Key, Any]]:
    for name, field in section.model_fields.items():
        yield (*prefix, name), field.annotation
        if _is_section_type(field.annotation):
            yield from _walk(field.annotation, (*prefix, name))  # type: ignore[arg-type]


def _is_section_type(annotation: Any) -> bool:
    return isinstance(annotation, type) and issubclass(annotation, Section)


def _mentions(annotation: Any, kind: type) -> bool:
    if kind in (annotation, get_origin(annotation)):
        return True
    return get_origin(annotation) not in (list, dict) and any(_mentions(part, kind) for part in get_args(annotation))


ANNOTATIONS = dict(_walk(Config))


def is_section(key: Key) -> bool:
    return not key or _is_section_type(ANNOTATIONS.get(key))


def is_free_form(key: Key) -> bool:
    """Whether the key is, or lies inside, a mapping whose keys belong to another tool."""
    return any(_mentions(ANNOTATIONS.get(key[:depth]), dict) for depth in range(1, len(key) + 1))


def is_known(key: Key) -> bool:
    return key in ANNOTATIONS or is_free_form(key)


def takes_collection(key: Key) -> bool:
    return is_section(key) or is_free_form(key) or any(_mentions(ANNOTATIONS[key], kind) for kind in (list, tuple))


def takes_null(key: Key) -> bool:
    return _mentions(ANNOTATIONS.get(key), type(None))


def nearest(key: Key) -> str:
    """The known key that was most likely meant: a slip of the finger, a longer name, or the wrong section."""

    def likeness(known: Key) -> float:
        spelling = difflib.SequenceMatcher(None, key[-1], known[-1]).ratio()
        initials = "".join(word[:1] for word in key[-1].split("_"))
        abbreviates = known[-1] == initials or known[-1] in key[-1].split("_")
        return max(spelling, 0.75 * abbreviates) + 0.2 * (known[:-1] == key[:-1])

    return ".".join(max(ANNOTATIONS, key=likeness))
