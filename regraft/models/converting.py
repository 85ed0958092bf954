"""Makes one plain PEFT folder of an adapter that another tool saved in its own way."""

import re
import shutil

import torch
from safetensors.torch import load_file
from torch import Tensor, nn

from regraft.errors import InputError
from regraft.lora.adapter import ROWS_SUFFIX, rows_by_id, write_peft_files
from regraft.lora.files import ADAPTER_WEIGHTS, PREFIX, adapter_head, is_named, read_settings, tensor_shapes
from regraft.lora.pickles import load_pickled_weights
from regraft.lora.settings import Settings, with_targets
from regraft.models.base import NO_HEAD
from regraft.models.embeddings import grow_tables, input_table_name, is_tied, table_names
from regraft.models.fit import misfit
from regraft.models.jobs import ConversionJob
from regraft.models.loading import Model
from regraft.models.mapped import MappedModel
from regraft.models.saved import SavedAdapter
from regraft.models.tokenizer import load_tokenizer, tokenizer_files

Tensors = dict[str, Tensor]

_UNDER_ROWS = ".token_adapter.base_layer.weight"
_SPARE_COPY = re.compile(r"\.(original_module|modules_to_save|token_adapter\.(base_layer|trainable_tokens_original))\b")


@torch.no_grad()
def convert_adapter(job: ConversionJob) -> None:
    saved, base = job.saved, job.base
    model = MappedModel.of(base, None, job.out.parent).model
    grow_tables(model, len(load_tokenizer(saved.tokenizer or base.folder, base.trust_remote_code)))
    tensors, settings = _read_tensors(saved), read_settings(saved.folder) | base.pin.peft_settings
    if adapter_head(settings) == NO_HEAD != base.head:
        tensors, settings = _under_the_head(tensors, settings, model)
    tensors, settings = _without_wrappers(tensors, settings)
    if saved.table:
        tensors.setdefault(f"{input_table_name(model)}.weight", _read_table(saved))
    _fit_factors(tensors, model, job)
    copies = _fit_tables(tensors, model, job)
    settings |= _keep_only_changed_rows(tensors, copies, settings, model)
    write_peft_files(tensors.items(), settings, job.out)
    for path in tokenizer_files(saved.tokenizer) if saved.tokenizer else []:
        shutil.copyfile(path, job.out / path.name)


def _read_tensors(saved: SavedAdapter) -> Tensors:
    if saved.weights.name == ADAPTER_WEIGHTS:
        tensor_shapes(saved.folder)  # explains a damaged file
    tensors = load_file(saved.weights) if saved.weights.name == ADAPTER_WEIGHTS else load_pickled_weights(saved.weights)
    if not (isinstance(tensors, dict) and all(isinstance(tensor, Tensor) for tensor in tensors.values())):
        raise InputError(f"{saved.weights} does not hold tensors by name. Save the adapter again with PEFT.")
    return {name.removeprefix(PREFIX): tensor for name, tensor in tensors.items()}


def _read_table(saved: SavedAdapter) -> Tensor:
    assert saved.table
    table = load_pickled_weights(saved.table, nn.Embedding)
    if not isinstance(table, nn.Embedding):
        raise InputError(f"{saved.table} does not hold an nn.Embedding. Restore the file.")
    return table.weight.data


def _under_the_head(tensors: Tensors, settings: Settings, model: Model) -> tuple[Tensors, Settings]:
    """The adapter was made for the model without its head, whose modules have shorter names."""
    body = f"{model.base_model_prefix}."
    tensors = {body + name.removeprefix(body): tensor for name, tensor in tensors.items()}
    modules = {name.partition(".lora_")[0] for name in tensors if ".lora_" in name}
    return tensors, with_targets(settings, modules) | {"task_type": "CAUSAL_LM", "auto_mapping": None}


def _without_wrappers(tensors: Tensors, settings: Settings) -> tuple[Tensors, Settings]:
    """Of a resized table PEFT saves all that its wrappers hold. This leaves the one table that the model used."""
    kept = {name: tensor for name, tensor in tensors.items() if not _SPARE_COPY.search(name)}
    for name, tensor in tensors.items():
        if ".modules_to_save." in name:
            kept.setdefault(name.replace(".modules_to_save.", "."), tensor)
        elif name.endswith(_UNDER_ROWS) and (table := name.removesuffix(_UNDER_ROWS)) + ROWS_SUFFIX in tensors:
            rows = rows_by_id(table, kept.pop(table + ROWS_SUFFIX), settings, "The adapter")
            trained = torch.stack(list(rows.values()))
            kept[f"{table}.weight"] = tensor.to(trained.dtype).index_put((torch.tensor(list(rows)),), trained)
    has_rows = any(name.endswith(ROWS_SUFFIX) for name in kept)
    return kept, settings if has_rows else settings | {"trainable_token_indices": None}


def _fit_tables(tensors: Tensors, model: Model, job: ConversionJob) -> dict[str, Tensor]:
    """Gives stored tables the base's length, since trainers pad and trim them. Returns the base's, by stored name."""
    copies, tables = {}, table_names(model)
    for name, stored in tensors.items():
        table, _, attribute = name.replace(".base_layer.", ".").rpartition(".")
        if table in tables and attribute in ("weight", "bias"):
            own = copies[name] = getattr(model.get_submodule(table), attribute).to(stored.dtype)
            if stored.shape[1:] != own.shape[1:] or (len(stored) > len(own) and not job.saved.tokenizer):
                detail = f"{table} is {list(stored.shape)} in the adapter and {list(own.shape)} in the base"
                raise misfit(job.saved.folder, job.base.pin.source, detail)
            tensors[name] = torch.cat([stored[: len(own)], own[len(stored) :]])
    return copies


def _fit_factors(tensors: Tensors, model: Model, job: ConversionJob) -> None:
    """Likewise the factor that runs along a table's tokens."""
    for table in table_names(model) if job.saved.tokenizer else []:
        length = len(model.get_submodule(table).weight)
        if (down := tensors.get(name := f"{table}.lora_embedding_A")) is not None:
            tensors[name] = nn.functional.pad(down, (0, length - down.shape[1]))
        if (up := tensors.get(name := f"{table}.lora_B.weight")) is not None:
            tensors[name] = nn.functional.pad(up, (0, 0, 0, length - len(up)))


def _keep_only_changed_rows(tensors: Tensors, copies: Tensors, settings: Settings, model: Model) -> Settings:
    """PEFT saves a resized model's tables whole, although they were not trained. Returns the settings to change."""
    tables, whole = table_names(model), settings.get("modules_to_save") or []
    listed = [table for table in tables if any(is_named(table, name) for name in whole)]
    has_own_bias = any(not torch.equal(tensors[name], own) for name, own in copies.items() if name.endswith(".bias"))
    if listed or has_own_bias:
        others = [table for table in tables if table not in listed and f"{table}.weight" in tensors]
        return {"modules_to_save": [*whole, *others]}
    for name in [name for name, own in copies.items() if torch.equal(tensors[name], own)]:
        del tensors[name], copies[name]
    left = {name for name in tensors if name.startswith(tuple(f"{table}." for table in tables))}
    if not left or not left <= {f"{table}.weight" for table in tables}:  # A table with LoRA can have no rows.
        return {}
    ids = torch.stack([(tensors[name] != own).any(dim=1) for name, own in copies.items()]).any(dim=0).nonzero()[:, 0]
    changed = {name.removesuffix(".weight"): tensors.pop(name) for name in copies}
    if is_tied(model):  # PEFT stores the rows once.
        tables, changed = [input_table_name(model)], {input_table_name(model): next(iter(changed.values()))}
    for table in tables:
        tensors[table + ROWS_SUFFIX] = changed.get(table, model.get_submodule(table).weight)[ids].float()
    return {"trainable_token_indices": dict.fromkeys(tables, ids.tolist())}
