"""A whole adapter in memory, from and to PEFT's tensors and files."""

import json
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor

from regraft.errors import InputError
from regraft.lora.files import (
    ADAPTER_CONFIG,
    ADAPTER_WEIGHTS,
    PREFIX,
    in_layer_order,
    is_named,
    read_settings,
    tensor_shapes,
)
from regraft.lora.settings import Settings, rank_of, scale_of, unusual_traits, with_sizes
from regraft.lora.update import Update

Rows = dict[int, Tensor]
"""By token id. They take the place of the base's rows."""

ROWS_SUFFIX = ".token_adapter.trainable_tokens_delta"
_MAGNITUDE_SUFFIX = ".lora_magnitude_vector"
_FACTOR_SUFFIXES = {False: (".lora_A.weight", ".lora_B.weight"), True: (".lora_embedding_A", ".lora_embedding_B")}


@dataclass(frozen=True)
class Adapter:
    """All in fp32, and by the base's own names. The tensors decide ranks, scales and token ids; `settings` the rest."""

    title: str
    settings: Settings
    updates: dict[str, Update]
    magnitudes: dict[str, Tensor] = field(default_factory=dict)
    """DoRA's, by module."""
    rows: dict[str, Rows] = field(default_factory=dict)
    """By table."""
    whole: dict[str, Tensor] = field(default_factory=dict)
    """The tensors of whole modules."""

    @classmethod
    def read(cls, folder: Path, title: str | None = None) -> "Adapter":
        tensor_shapes(folder)  # explains a damaged file
        return cls.of(load_file(folder / ADAPTER_WEIGHTS), read_settings(folder), title or str(folder))

    @classmethod
    def of(cls, tensors: Mapping[str, Tensor], settings: Settings, title: str) -> "Adapter":
        """From PEFT's state dict and config."""
        if trait := next(unusual_traits(settings), None):
            raise InputError(f"regraft can only merge and evaluate {title}, because {trait}. Merge it, and use that.")
        left = {name.removeprefix(PREFIX): tensor.detach().float().cpu() for name, tensor in tensors.items()}
        if spoilt := next((name for name, tensor in left.items() if not tensor.isfinite().all()), None):
            raise InputError(f"{title} has values that are not finite in {spoilt}. Use an earlier checkpoint.")
        updates, magnitudes = _take_updates(left, settings, title), _take(left, _MAGNITUDE_SUFFIX)
        rows = {table: rows_by_id(table, values, settings, title) for table, values in _take(left, ROWS_SUFFIX).items()}
        adapter = cls(title, settings, updates, magnitudes, rows, whole=left)
        if stray := next((name for name in left if not adapter._is_in_a_whole_module(name)), None):
            raise InputError(f"regraft can only merge and evaluate {title}, because it holds {stray}. Merge it.")
        return adapter

    @property
    def has_experts(self) -> bool:
        """The factors of stacked experts lie interleaved, so their product is no module's update."""
        return bool(self.settings.get("target_parameters"))

    @property
    def whole_modules(self) -> list[str]:
        return list(self.settings.get("modules_to_save") or [])

    @property
    def parameters(self) -> int:
        """As stored, which for whole tables that are tied is twice."""
        return sum(tensor.numel() for _, tensor in self._named_tensors())

    @property
    def token_ids(self) -> list[int]:
        return list(dict.fromkeys(token_id for rows in self.rows.values() for token_id in rows))

    def require_plain(self, to_be: str, with_dora: bool = False, with_whole_modules: bool = False) -> None:
        traits = {
            "it adapts stacked experts": self.has_experts,
            "it is a DoRA adapter, whose change to a weight is not of low rank": self.magnitudes and not with_dora,
            "it holds whole modules": self.whole and not with_whole_modules,
        }
        if reason := next((trait for trait, has_it in traits.items() if has_it), None):
            raise InputError(f"{self.title} cannot be {to_be}, because {reason}. Use it as it is, or merge it.")

    def peft_settings(self) -> Settings:
        ids = {table: list(rows) for table, rows in self.rows.items()}
        settings = self.settings | {"trainable_token_indices": ids or None, "init_lora_weights": True}
        if self.has_experts or not self.updates:
            return settings
        ranks = {module: update.rank for module, update in self.updates.items()}
        return with_sizes(settings, ranks, {module: update.scale for module, update in self.updates.items()})

    def peft_tensors(self) -> dict[str, Tensor]:
        return _for_peft(self._named_tensors())

    def save(self, folder: Path) -> None:
        write_peft_files(self._named_tensors(), self.peft_settings(), folder)

    def _named_tensors(self) -> Iterator[tuple[str, Tensor]]:
        for module, update in self.updates.items():
            down, up = _FACTOR_SUFFIXES[update.is_for_a_table]
            yield from ((module + down, update.down), (module + up, update.up))
        yield from ((module + _MAGNITUDE_SUFFIX, vector) for module, vector in self.magnitudes.items())
        yield from ((table + ROWS_SUFFIX, torch.stack(list(rows.values()))) for table, rows in self.rows.items())
        yield from self.whole.items()

    def _is_in_a_whole_module(self, tensor: str) -> bool:
        is_a_tied_head = self.settings.get("ensure_weight_tying") and tensor == "lm_head.weight"
        return is_a_tied_head or any(f".{module}." in f".{tensor}" for module in self.whole_modules)


def write_peft_files(tensors: Iterable[tuple[str, Tensor]], settings: Settings, folder: Path) -> None:
    """From tensors under the base's own names."""
    save_file(_for_peft(tensors), folder / ADAPTER_WEIGHTS, metadata={"format": "pt"})
    # Keys stay in their order, since the first rank pattern that matches counts.
    (folder / ADAPTER_CONFIG).write_text(json.dumps(settings, indent=2, default=sorted))


def _for_peft(tensors: Iterable[tuple[str, Tensor]]) -> dict[str, Tensor]:
    # safetensors takes no views, and no tensor twice.
    return {PREFIX + name: tensor.contiguous().clone() for name, tensor in tensors}


def _take(tensors: dict[str, Tensor], suffix: str) -> dict[str, Tensor]:
    return {name.removesuffix(suffix): tensors.pop(name) for name in list(tensors) if name.endswith(suffix)}


def _take_updates(tensors: dict[str, Tensor], settings: Settings, title: str) -> dict[str, Update]:
    updates = {}
    for is_for_a_table, suffixes in _FACTOR_SUFFIXES.items():
        downs, ups = (_take(tensors, suffix) for suffix in suffixes)
        if unpaired := downs.keys() ^ ups.keys():
            raise InputError(f"{title} has only one of A and B for {min(unpaired)}. Restore it.")
        for module, down in downs.items():
            updates[module] = Update(down, ups[module], scale_of(module, settings), is_for_a_table)
            _require_sound(updates[module], module, settings, title)
    return {module: updates[module] for module in sorted(updates, key=in_layer_order)}


def _require_sound(update: Update, module: str, settings: Settings, title: str) -> None:
    rank = update.rank if settings.get("target_parameters") else rank_of(module, settings)
    if not (update.down.ndim == update.up.ndim == 2 and update.rank == update.up.shape[1] == rank and update.scale):
        raise InputError(
            f"{title}: for {module}, A is {list(update.down.shape)} and B {list(update.up.shape)}, which are no two "
            f"matrices of the rank {rank} with a scale, as {ADAPTER_CONFIG} has it. Restore the adapter's files."
        )


def rows_by_id(table: str, values: Tensor, settings: Settings, title: str) -> Rows:
    ids = settings.get("trainable_token_indices") or []
    if isinstance(ids, dict):  # A tied head goes unnamed, and has the input table's ids.
        ids = next((own for name, own in ids.items() if is_named(table, name)), None) or next(iter(ids.values()))
    if len(ids) != len(values):
        raise InputError(f"{title} has {len(values)} rows of {table} for {len(ids)} token ids. Restore its files.")
    return dict(zip(ids, values, strict=True))
