"""Has PEFT make the adapter that the `lora` keys describe."""

from dataclasses import dataclass, replace
from typing import Any

import peft
import torch
from torch import nn
from transformers.pytorch_utils import Conv1D

from regraft.config.schema import LoraConfig
from regraft.errors import InputError, first_line
from regraft.lora.adapter import Adapter
from regraft.lora.files import is_in_layers, is_named
from regraft.lora.settings import NO_TARGETS
from regraft.models.base import Head
from regraft.models.embeddings import table_names, tables_of
from regraft.models.jobs import AdapterJob
from regraft.models.loading import POOLER, Model, without_bitsandbytes


@dataclass(frozen=True)
class WholeModules:
    names: list[str]
    """The outermost modules that have parameters of their own."""

    @classmethod
    def of(cls, model: Model, lora: LoraConfig, inherited: list[str], has_rows: bool) -> "WholeModules":
        named = [*([] if lora.whole_modules == "all" else lora.whole_modules), *inherited]
        owners = [name for name, module in model.named_modules() if name and list(module.parameters(recurse=False))]
        chosen = {name for name in owners if lora.whole_modules == "all" or any(f".{n}." in f".{name}." for n in named)}
        if has_rows and chosen.intersection(table_names(model)):  # PEFT cannot train rows beside a whole table.
            chosen.update(table_names(model))
        return cls(sorted(name for name in chosen if not any(name.startswith(f"{outer}.") for outer in chosen)))

    def hold(self, module: str) -> bool:
        return any(f"{module}.".startswith(f"{name}.") for name in self.names)


def add_blank_adapter(model: Model, job: AdapterJob, whole: WholeModules, token_ids: list[int]) -> Adapter:
    """PEFT's layers stay in `model`."""
    config = _peft_config(model, job.lora, job.base.head, whole, token_ids)
    torch.manual_seed(job.seed)
    try:
        with without_bitsandbytes(model):
            wrapped = peft.get_peft_model(model, config)
    except (ValueError, TypeError) as error:
        raise InputError(f"lora.targets: PEFT cannot adapt these layers: {first_line(error)}. List others.") from None
    # PEFT takes a tied head off its list, and for some names then cannot tie it again when it loads the adapter.
    settings = wrapped.peft_config["default"].to_dict() | {"modules_to_save": whole.names or None}
    blank = Adapter.of(peft.get_peft_model_state_dict(wrapped, save_embedding_layers=False), settings, "the adapter")
    if job.lora.layers and blank.has_experts:
        raise InputError("lora.layers rules out LoRA on stacked experts. List other layers in lora.targets.")
    return replace(blank, settings=settings | {"inference_mode": True})


def _peft_config(
    model: Model, lora: LoraConfig, head: Head, whole: WholeModules, token_ids: list[int]
) -> peft.LoraConfig:
    targets, tables = _targets(model, lora, whole), table_names(model)
    settings: dict[str, Any] = {
        "task_type": head.peft_task_type,
        "r": lora.rank,
        "lora_alpha": int(lora.alpha) if lora.alpha.is_integer() else lora.alpha,
        "lora_dropout": lora.dropout,
        "use_rslora": lora.rslora,
        "use_dora": lora.dora,
        "target_modules": targets,
        "exclude_modules": (_never_called(model) or None) if targets == "all-linear" else None,
        "rank_pattern": dict(sorted(lora.ranks.items(), key=lambda item: -len(item[0]))),  # The first match counts.
        "modules_to_save": list(whole.names) or None,
        "ensure_weight_tying": all(map(whole.hold, tables)) and _tables_agree(model),
        # Both tables are named: given a plain list, PEFT leaves the rows of an untied head untrained.
        "trainable_token_indices": dict.fromkeys(tables, token_ids) if token_ids else None,
    }
    return peft.LoraConfig(**settings)


def _targets(model: Model, lora: LoraConfig, whole: WholeModules) -> str | list[str]:
    """As configured where possible, since PEFT finds stacked experts only by their short names."""
    if lora.targets == "all-linear":
        left_out = {*table_names(model), *_never_called(model)}
        names = [n for n, layer in model.named_modules() if isinstance(layer, nn.Linear | Conv1D) and n not in left_out]
    else:
        names = [name for name, _ in model.named_modules() if any(is_named(name, one) for one in lora.targets)]
    names = [name for name in names if not whole.hold(name)]
    if whole.names and not names:
        return NO_TARGETS
    return [name for name in names if is_in_layers(name, lora.layers)] if lora.layers else lora.targets


def _tables_agree(model: Model) -> bool:
    """A parent may have parted them."""
    weights = [table.weight for table in tables_of(model)]
    return bool(getattr(model.config, "tie_word_embeddings", False)) and len(weights) == 2 and torch.equal(*weights)


def _never_called(model: Model) -> list[str]:
    """LoRA would do nothing on these: Mamba reads their weights without calling them, and no vector needs a pooler."""
    mixers = [name for name, module in model.named_modules() if type(module).__name__.endswith("Mixer")]
    poolers = [name for name, _ in model.named_modules() if name.startswith(f"{POOLER}.")]
    return [*(f"{name}.{layer}" for name in mixers for layer in ("out_proj", "dt_proj")), *poolers]
