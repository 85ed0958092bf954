"""Generated LoRA in a file."""

import json
import re
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file, save

from regraft.errors import InputError, first_line
from regraft.lora.generated import GeneratedLora
from regraft.lora.pickles import load_pickled_weights
from regraft.records import write_atomically

FORMAT_VERSION = 1

_TENSOR = re.compile(r"(?P<module>.+)[./](lora_)?(?P<side>[AB])(\.weight)?|(?P<first>[AB])[./](?P<rest>.+)")
_READERS: dict[str, Callable[[str], Any]] = {
    "layout": str,
    "scale": float,
    "alpha": float,
    "layers": lambda text: [int(layer) for layer in json.loads(text)],
}


def save_generated(generated: GeneratedLora, base: Mapping[str, str], path: Path) -> None:
    tensors = {f"{name}.{side}": tensor for name, pair in generated.tensors.items() for side, tensor in pair.items()}
    numbers = {"format_version": FORMAT_VERSION, "scale": generated.scale, "layers": generated.layers}
    metadata = {key: json.dumps(value) for key, value in numbers.items()}
    path.parent.mkdir(parents=True, exist_ok=True)
    write_atomically(path, save(tensors, metadata={**metadata, "layout": generated.layout, **base}))


def read_generated(path: Path, flags: Mapping[str, Any]) -> tuple[GeneratedLora, dict[str, str]]:
    """With the file's metadata. `flags` state what that does not, and may not contradict it."""
    tensors, metadata = _load(path)
    stated, given = _stated_in(path, metadata), {key: value for key, value in flags.items() if value is not None}
    for key in given:
        own = {"scale", "alpha"}.intersection(stated) if key in ("scale", "alpha") else {key}.intersection(stated)
        if own and stated.get(key) != given[key]:
            raise InputError(f"{path} states its {min(own)} as {stated[min(own)]}. Remove --{key}.")
    known = stated | given
    if "layout" not in known:
        raise InputError(f"{path} does not state B's orientation. Pass --layout text-to-lora or --layout doc-to-lora.")
    if not known.keys() & {"scale", "alpha"}:
        raise InputError(f"{path} does not state its scale. Pass --alpha, or the factor before B @ A as --scale.")
    return GeneratedLora(tensors=_by_module(path, tensors), **known), metadata


def _load(path: Path) -> tuple[dict[str, Any], dict[str, str]]:
    if not path.is_file():
        raise InputError(f"{path} is not a file. Name a .safetensors or .pt file of stacked tensors.")
    if path.suffix.lower() != ".safetensors":
        return dict(_flattened(load_pickled_weights(path))), {}
    try:
        with safe_open(path, "pt") as file:
            return load_file(path), file.metadata() or {}
    except SafetensorError as error:
        raise InputError(f"{path} is damaged: {first_line(error)}. Restore the file.") from None


def _flattened(content: Any, name: str = "") -> Iterator[tuple[str, Any]]:
    if not isinstance(content, dict):
        yield name, content
        return
    for key, item in content.items():
        yield from _flattened(item, f"{name}.{key}".removeprefix("."))


def _stated_in(path: Path, metadata: Mapping[str, str]) -> dict[str, Any]:
    try:
        if int(metadata.get("format_version", FORMAT_VERSION)) > FORMAT_VERSION:
            raise InputError(f"{path} was written by a newer regraft. Upgrade it.")
        return {key: read(metadata[key]) for key, read in _READERS.items() if key in metadata}
    except (ValueError, TypeError) as error:
        raise InputError(f"The metadata of {path} cannot be read: {first_line(error)}. Correct it.") from None


def _by_module(path: Path, tensors: Mapping[str, Any]) -> dict[str, dict[str, torch.Tensor]]:
    pairs: dict[str, dict[str, torch.Tensor]] = {}
    for name, tensor in tensors.items():
        if not (found := _TENSOR.fullmatch(name)) or not isinstance(tensor, torch.Tensor):
            raise InputError(f"{path} holds '{name}'. It should hold only tensors, named as in q_proj.A and q_proj.B.")
        pairs.setdefault(found["module"] or found["rest"], {})[found["side"] or found["first"]] = tensor
    return pairs
