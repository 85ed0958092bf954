"""An adapter in memory: each module's low-rank update, PEFT's tensors and files, and its frozen and trained parts."""

import json
import math
import pickle
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from regraft.errors import InputError, first_line
from regraft.lora.files import (
    ADAPTER_CONFIG,
    ADAPTER_WEIGHTS,
    PREFIX,
    Settings,
    Stacked,
    Start,
    in_layer_order,
    is_named,
    rank_of,
    read_settings,
    scale_of,
    tensor_shapes,
    unusual_traits,
    with_sizes,
    with_targets,
)
from regraft.records import digest

Rows = dict[int, Tensor]
"""By token id. They take the place of the base's rows."""
ROWS_SUFFIX = ".token_adapter.trainable_tokens_delta"
_MAGNITUDE_SUFFIX = ".lora_magnitude_vector"
_FACTOR_SUFFIXES = {False: (".lora_A.weight", ".lora_B.weight"), True: (".lora_embedding_A", ".lora_embedding_B")}


def is_transposed(layer: Any) -> bool:
    return isinstance(layer, Conv1D | nn.Embedding)


def as_outputs_by_inputs(weight: Tensor, layer: Any) -> Tensor:
    """A view, and its own inverse."""
    return weight.T if is_transposed(layer) else weight


def widths(layer: Any) -> tuple[int, ...]:
    return tuple(as_outputs_by_inputs(layer.weight, layer).shape)


@dataclass(frozen=True)
class Update:
    """`scale * up @ down`. The shapes are the same for Conv1D and embedding matrices, whose weights are transposed."""

    down: Tensor
    """PEFT's A, as [rank, inputs]."""
    up: Tensor
    """PEFT's B, as [outputs, rank]."""
    scale: float
    is_for_an_embedding: bool = False

    @property
    def rank(self) -> int:
        return self.down.shape[0]

    @property
    def shape(self) -> tuple[int, int]:
        return self.up.shape[0], self.down.shape[1]

    def dense(self) -> Tensor:
        return self.scale * self.up @ self.down

    def to(self, device: torch.device) -> "Update":
        return replace(self, down=self.down.to(device), up=self.up.to(device))

    def times(self, weight: float) -> "Update":
        return replace(self, up=self.up * weight)

    def at_scale(self, scale: float) -> "Update":
        """The same matrix."""
        return replace(self.times(self.scale / scale), scale=scale)

    def part(self, start: int, stop: int | None = None) -> "Update":
        return replace(self, down=self.down[start:stop], up=self.up[:, start:stop])

    def singular_values(self) -> Tensor:
        return self._svd()[1]

    def resized(self, rank: int, random: torch.Generator) -> "Update":
        """The same matrix if the rank allows, and otherwise the nearest one."""
        smaller = self._truncated(rank) if rank < self.rank else self
        return joined([smaller, blank(self.shape, rank - smaller.rank, random)], self.scale)._revived(random)

    def _revived(self, random: torch.Generator) -> "Update":
        """Other tools pad with zeros in both factors, where neither would ever get a gradient."""
        is_alive = self.down.any(dim=1) | self.up.any(dim=0)
        return replace(self, down=torch.where(is_alive[:, None], self.down, blank(self.shape, self.rank, random).down))

    def _truncated(self, rank: int) -> "Update":
        # A gets the unit vectors, so that a rank component whose singular value is 0 can still learn.
        left, values, right = self._svd()
        return replace(self, down=right[:rank].float(), up=(left * values / self.scale)[:, :rank].float())

    def _svd(self) -> tuple[Tensor, Tensor, Tensor]:
        """Orthonormal bases of both factors leave a core of rank by rank, which has the product's singular values."""
        (of_up, up), (of_down, down) = torch.linalg.qr(self.up.double()), torch.linalg.qr(self.down.double().T)
        left, values, right = torch.linalg.svd(self.scale * up @ down.T, full_matrices=False)
        return of_up @ left, values, right @ of_down.T


def seeded(*parts: object) -> torch.Generator:
    return torch.Generator().manual_seed(int(digest(*parts)[:15], 16))


def blank(shape: tuple[int, int], rank: int, random: torch.Generator) -> Update:
    """Zero, and able to learn: A is drawn as PEFT draws it."""
    outputs, inputs = shape
    down = (2 * torch.rand(rank, inputs, generator=random) - 1) / math.sqrt(inputs)
    return Update(down, torch.zeros(outputs, rank), 1.0)


def joined(updates: Sequence[Update], scale: float) -> Update:
    """Their exact sum, with their rank components one after another."""
    down = torch.cat([update.down for update in updates])
    up = torch.cat([update.at_scale(scale).up for update in updates], dim=1)
    return replace(updates[0], down=down, up=up, scale=scale)


def truncated_svd(matrix: Tensor, rank: int, scale: float) -> Update:
    """The nearest matrix of at most this rank, in two factors of equal size."""
    left, values, right = torch.linalg.svd(matrix, full_matrices=False)
    sizes = (values[:rank] / scale).sqrt()
    return Update((sizes[:, None] * right[:rank]).cpu(), (left[:, :rank] * sizes).cpu(), scale)


Updates = dict[str, Update]


@dataclass(frozen=True)
class Adapter:
    """All in fp32, and by the base's own names. The tensors decide ranks, scales and token ids; `settings` the rest."""

    title: str
    settings: Settings
    updates: dict[str, Update]
    magnitudes: dict[str, Tensor] = field(default_factory=dict)
    """DoRA's, by module."""
    rows: dict[str, Rows] = field(default_factory=dict)
    """By embedding matrix."""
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
        rows = {
            matrix: rows_by_id(matrix, values, settings, title) for matrix, values in _take(left, ROWS_SUFFIX).items()
        }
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
        """As stored, which for whole embedding matrices that are tied is twice."""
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
        ids = {matrix: list(rows) for matrix, rows in self.rows.items()}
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
            down, up = _FACTOR_SUFFIXES[update.is_for_an_embedding]
            yield from ((module + down, update.down), (module + up, update.up))
        yield from ((module + _MAGNITUDE_SUFFIX, vector) for module, vector in self.magnitudes.items())
        yield from ((matrix + ROWS_SUFFIX, torch.stack(list(rows.values()))) for matrix, rows in self.rows.items())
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
    for is_for_an_embedding, suffixes in _FACTOR_SUFFIXES.items():
        downs, ups = (_take(tensors, suffix) for suffix in suffixes)
        if unpaired := downs.keys() ^ ups.keys():
            raise InputError(f"{title} has only one of A and B for {min(unpaired)}. Restore it.")
        for module, down in downs.items():
            updates[module] = Update(down, ups[module], scale_of(module, settings), is_for_an_embedding)
            _require_sound(updates[module], module, settings, title)
    return {module: updates[module] for module in sorted(updates, key=in_layer_order)}


def _require_sound(update: Update, module: str, settings: Settings, title: str) -> None:
    rank = update.rank if settings.get("target_parameters") else rank_of(module, settings)
    if not (update.down.ndim == update.up.ndim == 2 and update.rank == update.up.shape[1] == rank and update.scale):
        raise InputError(
            f"{title}: for {module}, A is {list(update.down.shape)} and B {list(update.up.shape)}, which are no two "
            f"matrices of the rank {rank} with a scale, as {ADAPTER_CONFIG} has it. Restore the adapter's files."
        )


def rows_by_id(matrix: str, values: Tensor, settings: Settings, title: str) -> Rows:
    ids = settings.get("trainable_token_indices") or []
    if isinstance(ids, dict):  # A tied head goes unnamed, and has the input embedding matrix's ids.
        ids = next((own for name, own in ids.items() if is_named(matrix, name)), None) or next(iter(ids.values()))
    if len(ids) != len(values):
        raise InputError(f"{title} has {len(values)} rows of {matrix} for {len(ids)} token ids. Restore its files.")
    return dict(zip(ids, values, strict=True))


def split(adapter: Adapter, start: Start) -> tuple[Adapter, Adapter]:
    """The frozen part, which training adds to the base, and the part that it trains."""
    frozen = _between(adapter, {}, {module: start.frozen_rank(module) for module in adapter.updates})
    trained = _between(adapter, {module: update.rank for module, update in frozen.items()}, None)
    magnitudes = {module: vector for module, vector in adapter.magnitudes.items() if module in trained}
    rows = _rows(adapter, set(adapter.token_ids).difference(start.stacked_ids))
    return (
        Adapter(adapter.title, adapter.settings, frozen, rows=_rows(adapter, set(start.stacked_ids))),
        replace(
            adapter, settings=with_targets(adapter.settings, trained), updates=trained, magnitudes=magnitudes, rows=rows
        ),
    )


def stacked_parts(adapter: Adapter, start: Start) -> Iterator[tuple[Stacked, Updates]]:
    passed = dict.fromkeys(adapter.updates, 0)
    for stacked in start.stack:
        ends = {module: rank + stacked.ranks.get(module, 0) for module, rank in passed.items()}
        yield stacked, _between(adapter, passed, ends)
        passed = ends


def own_part(adapter: Adapter, start: Start) -> Updates:
    """What the adapter adds to its stack, PiSSA's start included."""
    stack = start.model_copy(update={"pissa_ranks": {}})
    return _between(adapter, {module: stack.frozen_rank(module) for module in adapter.updates}, None)


def trained_part(folded: Tensor, like: Tensor) -> Tensor:
    """A view. What is trained comes last along every axis, token rows included."""
    return folded[tuple(slice(-size, None) for size in like.shape)]


def _between(adapter: Adapter, starts: Mapping[str, int], ends: Mapping[str, int] | None) -> Updates:
    parts = {name: one.part(starts.get(name, 0), ends[name] if ends else None) for name, one in adapter.updates.items()}
    return {module: update for module, update in parts.items() if update.rank}


def _rows(adapter: Adapter, ids: set[int]) -> dict[str, Rows]:
    chosen = {matrix: {n: row for n, row in rows.items() if n in ids} for matrix, rows in adapter.rows.items()}
    return {matrix: rows for matrix, rows in chosen.items() if rows}


def load_pickled_weights(path: Path, *allowed: type) -> Any:
    """Tensors, plain containers, and instances of the `allowed` classes."""
    try:
        with torch.serialization.safe_globals(list(allowed)):
            return torch.load(path, "cpu", weights_only=True)
    except pickle.UnpicklingError:
        raise InputError(f"{path} holds more than weights, so it is not unpickled. Save it as safetensors.") from None
    except Exception as error:  # A damaged file can raise anything.
        raise InputError(f"{path} is damaged: {first_line(error)}. Restore the file.") from None
