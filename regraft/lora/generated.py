"""LoRA as hypernetworks generate it: for each module of a layer, one A and one B that are stacked over the layers."""

import json
import math
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, get_args

import peft
import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file, save
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from regraft.errors import InputError, first_line, suggest
from regraft.lora import Layout
from regraft.lora.adapter import Adapter, Update, is_transposed, load_pickled_weights, widths
from regraft.lora.files import is_named, layer_of, name_in_layer, with_targets
from regraft.records import write_atomically

_SHAPES = {
    "text-to-lora": "A as [layers, rank, inputs] and B as [layers, outputs, rank]",
    "doc-to-lora": "A as [documents, layers, rank, inputs] and B as [documents, layers, rank, outputs]",
}
FORMAT_VERSION = 1
_TENSOR = re.compile(r"(?P<module>.+)[./](lora_)?(?P<side>[AB])(\.weight)?|(?P<first>[AB])[./](?P<rest>.+)")
_METADATA_READERS: dict[str, Callable[[str], Any]] = {
    "layout": str,
    "scale": float,
    "alpha": float,
    "layers": lambda text: [int(layer) for layer in json.loads(text)],
}


@dataclass(frozen=True, kw_only=True)
class GeneratedLora:
    """Shapes cannot tell a square B from its transpose, nor a scale, so both are stated."""

    tensors: Mapping[str, Mapping[str, Tensor]]
    """By a module's name within a layer, as in `{"q_proj": {"A": a, "B": b}}`."""
    layout: Layout
    """In both, A is [layers, rank, inputs]. B is [layers, outputs, rank] in text-to-lora, and [layers, rank, outputs]
    in doc-to-lora, where an axis of documents may come first."""
    scale: float | None = None
    """The factor before B @ A."""
    alpha: float | None = None
    """In place of the scale, which is then alpha / sqrt(rank) in text-to-lora, and alpha itself in doc-to-lora."""
    layers: Sequence[int] | None = None
    """The model's layer for each place in the stack. None is all of them."""

    def __post_init__(self) -> None:
        if self.layout not in get_args(Layout):
            raise InputError(f"There is no layout '{self.layout}'. {suggest(str(self.layout), get_args(Layout))}")
        stated = [number for number in (self.scale, self.alpha) if number is not None]
        if len(stated) != 1 or not 0 < stated[0] < math.inf:
            raise InputError("The scale of generated LoRA cannot be guessed. State either scale or alpha, above 0.")
        if not self.tensors or any(set(pair) != {"A", "B"} for pair in self.tensors.values()):
            raise InputError("Generated LoRA needs an A and a B for each module, and nothing else. Check the names.")


def import_lora(
    generated: GeneratedLora, model: nn.Module, document: int | None = None
) -> tuple[peft.LoraConfig, dict[str, Tensor]]:
    """The config and the state dict with which PEFT applies `generated` to `model`, which may be on the meta device."""
    adapter = unstack(generated, model, document)
    return peft.LoraConfig(**adapter.peft_settings()), adapter.peft_tensors()


def export_lora(
    config: peft.LoraConfig, state: Mapping[str, Tensor], layout: Layout, layers: Sequence[int] | None = None
) -> GeneratedLora:
    """From what `peft.get_peft_model_state_dict` returns. `layers` are by default all that the adapter has."""
    return stack(Adapter.of(state, config.to_dict(), "the adapter"), layout, layers)


def stack(adapter: Adapter, layout: Layout, layers: Sequence[int] | None) -> GeneratedLora:
    by_name = _updates_by_name(adapter)
    adapted = sorted({layer for updates in by_name.values() for layer in updates})
    layers = adapted if layers is None else list(layers)
    if not layers or set(layers) - set(adapted):
        raise InputError(
            f"{adapter.title} adapts the layers {adapted}, and {layers} were asked for. Choose among them."
        )
    scale = next(iter(adapter.updates.values())).scale
    chosen = {name: [updates.get(layer) for layer in layers] for name, updates in by_name.items()}
    tensors = {name: _stacked(name, updates, scale, layout) for name, updates in chosen.items() if any(updates)}
    return GeneratedLora(tensors=tensors, layout=layout, scale=scale, layers=layers)


def _updates_by_name(adapter: Adapter) -> dict[str, dict[int, Update]]:
    adapter.require_plain("stacked by layer")
    outside = [*adapter.rows, *(module for module in adapter.updates if layer_of(module) is None)]
    if outside:
        raise InputError(f"{adapter.title} changes {outside[0]}, which is in no layer. Use it as it is, or merge it.")
    by_name: dict[str, dict[int, Update]] = {}
    for module, update in adapter.updates.items():
        if by_name.setdefault(name_in_layer(module), {}).setdefault(layer_of(module) or 0, update) is not update:
            raise InputError(f"{adapter.title} adapts two lists of layers, as in {module}. Use it as it is.")
    return by_name


def _stacked(name: str, updates: list[Update | None], scale: float, layout: Layout) -> dict[str, Tensor]:
    """Zeros fill up lower ranks, and layers without this module."""
    present = {place: update.at_scale(scale) for place, update in enumerate(updates) if update}
    (outputs, inputs), *others = {update.shape for update in present.values()}
    if others:
        raise InputError(f"{name} has other widths in other layers, so it cannot be stacked. Choose layers that agree.")
    rank = max(update.rank for update in present.values())
    down, up = torch.zeros(len(updates), rank, inputs), torch.zeros(len(updates), outputs, rank)
    for place, update in present.items():
        down[place, : update.rank], up[place, :, : update.rank] = update.down, update.up
    return {"A": down, "B": up} if layout == "text-to-lora" else {"A": down[None], "B": up.mT.contiguous()[None]}


def unstack(generated: GeneratedLora, model: nn.Module, document: int | None) -> Adapter:
    if isinstance(model, peft.PeftModel):
        raise InputError("Generated LoRA is fitted to a model without an adapter. Pass the base, or model.unload().")
    linear = {name: layer for name, layer in model.named_modules() if isinstance(layer, nn.Linear | Conv1D)}
    every_layer = sorted({layer for layer in map(layer_of, linear) if layer is not None})
    layers = every_layer if generated.layers is None else list(generated.layers)
    updates: dict[str, Update] = {}
    for name in generated.tensors:
        for layer, update in zip(layers, _unstacked(generated, name, len(layers), document), strict=True):
            module = _find_module(linear, name, layer)
            if updates.setdefault(module, update) is not update:
                raise InputError(f"The generated LoRA has {module} twice. Name each module and each layer once.")
            _require_fit(module, linear[module], update, generated.layout)
    has_conv1d = any(is_transposed(linear[module]) for module in updates)
    settings = {"peft_type": "LORA", "task_type": "CAUSAL_LM", "fan_in_fan_out": has_conv1d}
    return Adapter("the generated LoRA", with_targets(settings, updates), updates)


def _unstacked(generated: GeneratedLora, name: str, layers: int, document: int | None) -> list[Update]:
    pair, is_by_document = generated.tensors[name], generated.layout == "doc-to-lora"
    down, up = (_of_document(pair[side], document, is_by_document).detach().float().cpu() for side in "AB")
    if not down.ndim == up.ndim == 3 or down.shape[:2] != (len(up), up.shape[1 if is_by_document else 2]):
        raise InputError(
            f"{name} has A as {list(pair['A'].shape)} and B as {list(pair['B'].shape)}, but {generated.layout} has "
            f"{_SHAPES[generated.layout]}. Check the layout."
        )
    if len(down) != layers:
        raise InputError(f"{name} is stacked over {len(down)} layers, not {layers}. State the layers that it is for.")
    if not (down.numel() and down.isfinite().all() and up.isfinite().all()):
        raise InputError(f"{name} is empty, or has values that are not finite. Generate it again.")
    scale = generated.scale or (generated.alpha or 0) / (1 if is_by_document else math.sqrt(down.shape[1]))
    return [Update(a, b.T if is_by_document else b, scale) for a, b in zip(down, up, strict=True)]


def _of_document(tensor: Tensor, document: int | None, is_by_document: bool) -> Tensor:
    documents = tensor if is_by_document and tensor.ndim == 4 else tensor[None]
    if (document is None and len(documents) != 1) or not 0 <= (document or 0) < len(documents):
        raise InputError(f"Choose a document from 0 to {len(documents) - 1}: the tensors hold {len(documents)}.")
    return documents[document or 0]


def _find_module(linear: Mapping[str, nn.Module], name: str, layer: int) -> str:
    own = [module for module in linear if layer_of(module) == layer]
    found = [module for module in own if is_named(module, name)]
    if not own:
        raise InputError(f"The model has no layer {layer}. Layers count from 0.")
    if not found:
        raise InputError(f"The model's layer {layer} has no '{name}'. {suggest(name, map(name_in_layer, own))}")
    if len(found) > 1:
        raise InputError(f"'{name}' could be {found[0]} or {found[1]}. Name it as in {name_in_layer(found[0])}.")
    return found[0]


def _require_fit(module: str, layer: nn.Module, update: Update, layout: Layout) -> None:
    if widths(layer) != update.shape:
        raise InputError(
            f"{module} has the outputs and inputs {widths(layer)} in the model, but {update.shape} in the generated "
            f"LoRA, read as {layout}. Check the layout and the base."
        )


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
        return {key: read(metadata[key]) for key, read in _METADATA_READERS.items() if key in metadata}
    except (ValueError, TypeError) as error:
        raise InputError(f"The metadata of {path} cannot be read: {first_line(error)}. Correct it.") from None


def _by_module(path: Path, tensors: Mapping[str, Any]) -> dict[str, dict[str, torch.Tensor]]:
    pairs: dict[str, dict[str, torch.Tensor]] = {}
    for name, tensor in tensors.items():
        if not (found := _TENSOR.fullmatch(name)) or not isinstance(tensor, torch.Tensor):
            raise InputError(f"{path} holds '{name}'. It should hold only tensors, named as in q_proj.A and q_proj.B.")
        pairs.setdefault(found["module"] or found["rest"], {})[found["side"] or found["first"]] = tensor
    return pairs
