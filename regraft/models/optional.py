"""Packages that only some runs need."""

from importlib.util import find_spec

from regraft.errors import InputError


def require_bitsandbytes() -> None:
    if not find_spec("bitsandbytes"):
        raise InputError("model.quantization needs bitsandbytes. Install it, or regraft with its 'qlora' extra.")
