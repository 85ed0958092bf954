"""What an adapter is made of."""

from collections.abc import Iterator
from typing import Any

from regraft.adapters.opening import Opened
from regraft.lora.adapter import Adapter
from regraft.lora.files import layer_of, name_in_layer
from regraft.lora.start import Start, read_start
from regraft.lora.update import Update
from regraft.models.card import read_card
from regraft.models.tokenizer import has_tokenizer, load_tokenizer
from regraft.records import Record


class Module(Record):
    name: str
    layer: int | None
    inputs: int
    outputs: int
    rank: int
    scale: float
    singular_values: list[float]
    """Of the scaled update. Empty for stacked experts, whose factors hold several updates."""


class Inspection(Record):
    base: str | None
    revision: str | None
    methods: list[str]
    targets: list[str]
    layers: list[int]
    parameters: int
    added_tokens: dict[str, int]
    whole_modules: list[str]
    parents: dict[str, Any]
    modules: list[Module]


def inspect_adapter(opened: Opened, trust_remote_code: bool) -> Inspection:
    adapter, start = opened.adapter, read_start(opened.folder)
    modules = [_module(name, update, adapter) for name, update in adapter.updates.items()]
    return Inspection(
        base=adapter.settings.get("base_model_name_or_path"),
        revision=adapter.settings.get("revision"),
        methods=list(_methods(adapter, start)),
        targets=sorted({name_in_layer(module.name) for module in modules}),
        layers=sorted({module.layer for module in modules if module.layer is not None}),
        parameters=adapter.parameters,
        added_tokens=_added_tokens(opened, trust_remote_code),
        whole_modules=adapter.whole_modules,
        parents=start.summary(),
        modules=modules,
    )


def _module(name: str, update: Update, adapter: Adapter) -> Module:
    is_experts = adapter.has_experts and "experts" in name.split(".")[-2:]
    return Module(
        name=name,
        layer=layer_of(name),
        inputs=update.shape[1],
        outputs=update.shape[0],
        rank=update.rank,
        scale=update.scale,
        singular_values=[] if is_experts else update.singular_values().tolist(),
    )


def _methods(adapter: Adapter, start: Start) -> Iterator[str]:
    if adapter.updates:
        yield "rsLoRA" if adapter.settings.get("use_rslora") else "LoRA"
    more = {"DoRA": adapter.magnitudes, "PiSSA": start.pissa_ranks, "whole modules": adapter.whole}
    yield from filter(more.get, more)


def _added_tokens(opened: Opened, trust_remote_code: bool) -> dict[str, int]:
    """Of another tool's adapter: the tokenizer's added tokens that it has rows for, or all if it has whole tables."""
    if not has_tokenizer(opened.folder):
        return {}
    added, adapter = load_tokenizer(opened.folder, trust_remote_code).get_added_vocab(), opened.adapter
    card, ids = read_card(opened.folder), set(adapter.token_ids)
    if card:
        return {token: number for token, number in added.items() if token in card.vocabulary.new_tokens}
    has_table = any(
        tensor.ndim == 2 and len(tensor) > max(added.values(), default=0) for tensor in adapter.whole.values()
    )
    return {token: number for token, number in added.items() if number in ids or has_table}
