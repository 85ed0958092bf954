"""Finds the images among a message's parts, as each tool writes them."""

import base64
import binascii
import re
from collections.abc import Callable
from typing import Any

from regraft.images.files import ImageError
from regraft.images.marks import SLOT
from regraft.models.roles import CALL_ROLES, RESULT_ROLES

_TYPES = ("image", "image_url", "input_image")
_SOURCE_KEYS = ("bytes", "data", "base64", "image_url", "image", "source", "url", "path", "value")
_DATA_URL = re.compile(r"data:[^,]{0,200},", re.I)
_BASE64_OF_AN_IMAGE = re.compile(r"(/9j/|iVBORw0K|R0lGOD|UklGR|Qk|SUkq|TU0A)[A-Za-z0-9+/=\s]{40,}")


def source_in(value: Any) -> str | None:
    """The path, the URL or the encoded bytes, however deep a tool wraps them. Bytes win over a name beside them."""
    if isinstance(value, dict):
        return next(filter(None, (source_in(value.get(key)) for key in _SOURCE_KEYS)), None)
    return value.strip() or None if isinstance(value, str) else None


def map_images(value: Any, change: Callable[[str], Any]) -> Any:
    """In each message in `value`, a part with an image is replaced by what `change` makes of its source.

    TRL's part has no source, and becomes a slot. A tool's result and a call's arguments are any JSON, and stay.
    """
    if isinstance(value, list):
        return [map_images(item, change) for item in value]
    if not isinstance(value, dict):
        return value
    if not value.keys() & {"role", "from", "parts"}:
        return {key: map_images(item, change) for key, item in value.items()}
    if str(value.get("role") or value.get("from")).lower() in (*CALL_ROLES, *RESULT_ROLES):
        return value
    contents = (key for key in ("content", "parts", "value") if isinstance(value.get(key), list))
    return value | {key: [_of_a_part(part, change) for part in value[key]] for key in contents}


def _of_a_part(part: Any, change: Callable[[str], Any]) -> Any:
    fields = part if isinstance(part, dict) else {}
    inline = fields.get("inlineData") or fields.get("inline_data")  # Gemini's
    if isinstance(inline, dict) and str(inline.get("mimeType") or inline.get("mime_type")).startswith("image/"):
        fields = {"type": "image", "source": inline}
    if fields.get("type") not in _TYPES:
        return part
    return change(source) if (source := source_in(fields)) else text_part(SLOT)


def text_part(text: str) -> dict[str, str]:
    return {"type": "text", "text": text}


def inline_bytes(source: str) -> bytes | None:
    """Of a data URL, or of bare base64. None for a path or any other URL."""
    start = _DATA_URL.match(source)
    if not (start or _BASE64_OF_AN_IMAGE.fullmatch(source)):
        return None
    try:
        return base64.b64decode(source[start.end() if start else 0 :])
    except (binascii.Error, ValueError):
        raise ImageError("is not valid base64. Encode it again") from None


def as_a_data_url(content: bytes, kind: str = "application/octet-stream") -> str:
    return f"data:{kind};base64,{base64.b64encode(content).decode()}"
