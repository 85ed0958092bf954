"""The tools that write an adapter, or its tensors stacked by layer."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from regraft.adapters.opening import Opened, new_path, write_adapter
from regraft.errors import InputError
from regraft.lora.adapter import Adapter
from regraft.lora.choices import Layout
from regraft.lora.combining import Recipe, combine
from regraft.lora.files import adapter_head
from regraft.lora.generated import stack, unstack
from regraft.lora.generated_files import read_generated, save_generated
from regraft.lora.resizing import RankRule, resize, what_is_kept
from regraft.lora.start import Kept
from regraft.models.base import LM_HEAD
from regraft.models.card import read_card
from regraft.models.targets import skeleton
from regraft.promotion.locating import Loading
from regraft.records import Record
from regraft.runs.adapters import named_base

log = logging.getLogger(__name__)


class Made(Record):
    adapter_dir: Path
    parameters: int
    modules: dict[str, Kept]


class Exported(Record):
    file: Path
    layout: Layout
    scale: float | None
    layers: Sequence[int] | None
    shapes: dict[str, list[int]]


def resize_adapter(name: str, rank_for: RankRule, out: Path, loading: Loading) -> Made:
    opened = Opened.named(name, loading)
    out = new_path(out, [opened])
    return _written(*resize(opened.adapter, rank_for), [opened], out, loading)


def combine_adapters(names: Sequence[str], recipe: Recipe, out: Path, loading: Loading) -> Made:
    inputs = [Opened.named(name, loading) for name in names]
    out = new_path(out, inputs)
    if len({adapter_head(one.adapter.settings) or LM_HEAD for one in inputs}) > 1:
        raise InputError("An embedder's adapter cannot be combined with a language model's. Name adapters of one kind.")
    return _written(*combine([one.adapter for one in inputs], recipe), inputs, out, loading)


def import_adapter(file: Path, stated: Mapping[str, Any], document: int | None, out: Path, loading: Loading) -> Made:
    out = new_path(out, [])
    generated, metadata = read_generated(file, stated)
    if not (name := loading.base or metadata.get("base")):
        raise InputError(f"{file} names no base model. Pass --base.")
    base = named_base(name, None if loading.base else metadata.get("revision"), loading.trust_remote_code)
    adapter = unstack(generated, skeleton(base), document)
    whole = {module: what_is_kept(one, one.rank) for module, one in adapter.updates.items()}
    return _written(replace(adapter, settings=adapter.settings | base.pin.peft_settings), whole, [], out, loading)


def export_adapter(name: str, layout: Layout, layers: Sequence[int] | None, out: Path, loading: Loading) -> Exported:
    opened = Opened.named(name, loading)
    out, settings = new_path(out, [opened]), opened.adapter.settings
    if out.suffix != ".safetensors" or out.is_dir():
        raise InputError(f"--out {out} is to be one file. Name one that ends in .safetensors.")
    if (card := read_card(opened.folder)) and card.quantization:
        log.warning("%s was trained on a base rounded to 4 bits, which the file does not say.", name)
    generated = stack(opened.adapter, layout, layers)
    base = {"base": settings.get("base_model_name_or_path"), "revision": settings.get("revision")}
    save_generated(generated, {key: text for key, text in base.items() if text}, out)
    shapes = {f"{name}.{side}": list(pair[side].shape) for name, pair in generated.tensors.items() for side in pair}
    return Exported(file=out, layout=layout, scale=generated.scale, layers=generated.layers, shapes=shapes)


def _written(adapter: Adapter, kept: dict[str, Kept], inputs: Sequence[Opened], out: Path, loading: Loading) -> Made:
    write_adapter(adapter, inputs, out, loading.trust_remote_code)
    return Made(adapter_dir=out, parameters=adapter.parameters, modules=kept)
