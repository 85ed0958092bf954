"""Creates the adapter that training starts from: blank, by PiSSA or from its parents, with its frozen part."""

import logging
import re
from dataclasses import dataclass, replace
from typing import Any

import peft
import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from regraft.config.schema.training import LoraConfig
from regraft.errors import InputError, first_line
from regraft.lora.adapter import Adapter, Update, Updates, as_outputs_by_inputs, joined, seeded, truncated_svd
from regraft.lora.apply_adapter import without_bitsandbytes
from regraft.lora.arithmetic import what_is_kept
from regraft.lora.files import NO_TARGETS, START, Ancestor, Kept, Stacked, Start, is_in_layers, is_named, with_targets
from regraft.lora.jobs import PARAMETER_COUNTS, AdapterJob, ParameterCounts
from regraft.lora.parent_weights import ParentWeights
from regraft.models.base import Head
from regraft.models.embedding_matrices import embedding_matrices, embedding_names, grow_embeddings, start_rows
from regraft.models.loading import POOLER, MappedModel, Model, best_device
from regraft.models.metadata import METADATA_FILE, TrainedRows, save_trained_rows
from regraft.models.multimodal import frozen_towers, image_parts, text_modules
from regraft.models.tokenizer import load_tokenizer

log = logging.getLogger(__name__)

_SIZE_SETTINGS = ("r", "lora_alpha", "use_rslora", "rank_pattern", "alpha_pattern")


@dataclass(frozen=True)
class WholeModules:
    names: list[str]
    """The outermost modules that have parameters of their own."""

    @classmethod
    def of(cls, model: Model, lora: LoraConfig, required: list[str], has_rows: bool) -> "WholeModules":
        named = [*([] if lora.whole_modules == "all" else lora.whole_modules), *required]
        named += _projectors_without_layers(model) if "projector" in lora.vision else []
        modules = text_modules(model, lora.vision)
        owners = [name for name, module in modules.items() if name and list(module.parameters(recurse=False))]
        chosen = {name for name in owners if lora.whole_modules == "all" or any(f".{n}." in f".{name}." for n in named)}
        # PEFT cannot train rows beside a whole embedding matrix.
        if has_rows and chosen.intersection(embedding_names(model)):
            chosen.update(embedding_names(model))
        return cls(sorted(name for name in chosen if not any(name.startswith(f"{outer}.") for outer in chosen)))

    def hold(self, module: str) -> bool:
        return any(f"{module}.".startswith(f"{name}.") for name in self.names)


def _projectors_without_layers(model: Model) -> list[str]:
    """Gemma 3's is a bare matrix, which LoRA cannot adapt."""
    projectors = {name: model.get_submodule(name) for name in image_parts(model)["projector"]}
    return [name for name, one in projectors.items() if not any(isinstance(m, nn.Linear) for m in one.modules())]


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
    targets, matrices = _targets(model, lora, whole), embedding_names(model)
    settings: dict[str, Any] = {
        "task_type": head.peft_task_type,
        "r": lora.rank,
        "lora_alpha": int(lora.alpha) if lora.alpha.is_integer() else lora.alpha,
        "lora_dropout": lora.dropout,
        "use_rslora": lora.rslora,
        "use_dora": lora.dora,
        "target_modules": targets,
        "exclude_modules": _excluded(model, lora, _never_adapted(model) if targets == "all-linear" else []),
        "rank_pattern": dict(sorted(lora.ranks.items(), key=lambda item: -len(item[0]))),  # The first match counts.
        "modules_to_save": list(whole.names) or None,
        "ensure_weight_tying": all(map(whole.hold, matrices)) and _matrices_agree(model),
        # Both embedding matrices are named: given a plain list, PEFT leaves the rows of an untied head untrained.
        "trainable_token_indices": dict.fromkeys(matrices, token_ids) if token_ids else None,
    }
    return peft.LoraConfig(**settings)


def _targets(model: Model, lora: LoraConfig, whole: WholeModules) -> str | list[str]:
    """As configured where possible, since PEFT finds stacked experts only by their short names."""
    if lora.targets == "all-linear":
        left_out = {*embedding_names(model), *_never_adapted(model)}
        names = [
            n for n, layer in text_modules(model).items() if isinstance(layer, nn.Linear | Conv1D) and n not in left_out
        ]
    else:
        names = [name for name in text_modules(model) if any(is_named(name, one) for one in lora.targets)]
    names = [name for name in names if not whole.hold(name)]
    if whole.names and not names:
        return NO_TARGETS
    of_images = [name for name in _image_layers(model, lora) if not whole.hold(name)]
    if lora.layers:
        return [name for name in names if is_in_layers(name, lora.layers)] + of_images
    return lora.targets if lora.targets == "all-linear" else lora.targets + of_images


def _image_layers(model: Model, lora: LoraConfig) -> list[str]:
    """`lora.targets` and `lora.layers` choose among the language model's. A part in `lora.vision` is adapted whole."""
    of_text, modules = text_modules(model), text_modules(model, lora.vision)
    return [name for name, layer in modules.items() if name not in of_text and isinstance(layer, nn.Linear)]


def _matrices_agree(model: Model) -> bool:
    """A parent may have parted them."""
    weights = [matrix.weight for matrix in embedding_matrices(model)]
    return bool(getattr(model.config, "tie_word_embeddings", False)) and len(weights) == 2 and torch.equal(*weights)


def _excluded(model: Model, lora: LoraConfig, names: list[str]) -> list[str] | str | None:
    """As PEFT's `exclude_modules`. A tower's layers may have the short names of the language model's."""
    if not (others := frozen_towers(model, lora.vision)):
        return names or None
    return "|".join([*(rf"{re.escape(tower)}(\..*)?" for tower in others), *map(re.escape, names)])


def _never_adapted(model: Model) -> list[str]:
    """Mamba reads some weights without calling their layers, no vector needs a pooler, and a router picks experts."""
    routers = [
        name for name, one in model.named_modules() if isinstance(one, nn.Linear) and "Router" in type(one).__name__
    ]
    mixers = [name for name, module in model.named_modules() if type(module).__name__.endswith("Mixer")]
    poolers = [name for name, _ in model.named_modules() if name.startswith(f"{POOLER}.")]
    return [*(f"{name}.{layer}" for name in mixers for layer in ("out_proj", "dt_proj")), *poolers, *routers]


def create_adapter(job: AdapterJob) -> None:
    base, parent_weights = job.base, ParentWeights(job.parents)
    tokenizer = load_tokenizer(job.tokenizer, base.trust_remote_code, job.metadata.vocabulary.new_tokens)
    job.metadata.objective.prepare_tokenizer(tokenizer, job.metadata.prompt_format)
    model = MappedModel.of(base, None, job.out.parent).model
    grow_embeddings(model, len(tokenizer))
    adapter, start = _started(job, model, parent_weights, _original_subwords(job, tokenizer.get_vocab()))
    replace(adapter, settings=adapter.settings | base.pin.peft_settings).save(job.out)
    if start != Start():
        start.save(job.out / START)
    tokenizer.save_pretrained(job.out)
    job.metadata.save(job.out / METADATA_FILE)
    # The base may itself be a model that regraft trained.
    ancestors = job.data, base.folder, *(parent.folder for parent in job.parents.all)
    save_trained_rows(job.out, *(TrainedRows(folder).hashes for folder in ancestors))
    _count_parameters(model, len(start.stacked_ids)).save(job.out / PARAMETER_COUNTS)


def _started(
    job: AdapterJob, model: Model, parent_weights: ParentWeights, spellings: dict[int, list[int]]
) -> tuple[Adapter, Start]:
    trained_ids = sorted({*job.metadata.vocabulary.trained_ids, *parent_weights.trained_ids})
    stacked_ids = [token_id for token_id in parent_weights.token_ids if token_id not in trained_ids]
    required = [*parent_weights.whole_modules, *filter(None, [job.base.head.new_layer])]
    whole = WholeModules.of(model, job.lora, required, has_rows=bool(trained_ids or stacked_ids))
    parent_weights.write_into(model, whole.hold)
    start_rows(model, spellings)
    _start_new_layer(model, job)
    if any(map(whole.hold, embedding_names(model))):
        trained_ids = stacked_ids = []
    blank = add_blank_adapter(model, job, whole, stacked_ids + trained_ids)
    return AdapterInitialiser(job, model, blank, parent_weights).start(stacked_ids)


def _start_new_layer(model: Model, job: AdapterJob) -> None:
    """At random, unless the base or a parent has it. While it is near zero, nothing below it changes the output."""
    if job.base.head.new_layer and not (weight := model.get_submodule(job.base.head.new_layer).weight).any():
        weight.data = torch.randn(weight.shape, generator=seeded(job.seed, "head")) / weight.shape[1] ** 0.5


def _original_subwords(job: AdapterJob, vocabulary: dict[str, int]) -> dict[int, list[int]]:
    original = load_tokenizer(job.tokenizer, job.base.trust_remote_code)
    known = original.get_vocab()
    added = [token for token in job.metadata.vocabulary.new_tokens if token not in known]
    return {vocabulary[token]: original.encode(token, add_special_tokens=False) for token in added}


def _count_parameters(model: Model, frozen_rows: int) -> ParameterCounts:
    """A whole module counts once, although PEFT keeps the base's beside it."""
    weights = dict(model.named_parameters())
    frozen = sum(frozen_rows * weight.shape[1] for name, weight in weights.items() if "trainable_tokens_delta" in name)
    return ParameterCounts(
        trainable=sum(weight.numel() for weight in weights.values() if weight.requires_grad) - frozen,
        total=sum(weight.numel() for name, weight in weights.items() if ".modules_to_save." not in name) - frozen,
    )


class AdapterInitialiser:
    def __init__(self, job: AdapterJob, model: Model, blank: Adapter, parent_weights: ParentWeights) -> None:
        """`model` has PEFT's layers in it, and the base's weights inside those."""
        self._job, self._model, self._blank, self._parent_weights = job, model, blank, parent_weights
        # Drawn from the seed alone, new rank components would repeat those that the parent began with.
        self._random = seeded(job.seed, job.parents.identity)
        self._stack = [(stacked, self._not_whole(updates)) for stacked, updates in parent_weights.stack.values()]
        self._pissa: Updates = {}
        self._kept: dict[str, Kept] = {}

    def start(self, stacked_ids: list[int]) -> tuple[Adapter, Start]:
        self._refuse_what_cannot_continue()
        trained = {module: self._first_values(module, blank) for module, blank in self._blank.updates.items()}
        self._note_dropped()
        start = self._record(stacked_ids)
        adapter = self._folded(trained) if start.has_frozen_part else replace(self._blank, updates=trained)
        return replace(adapter, magnitudes=self._magnitudes(adapter.updates)), start

    def _refuse_what_cannot_continue(self) -> None:
        continued, blank = self._parent_weights.continued, self._blank
        if continued and continued.magnitudes and not self._job.lora.dora:
            raise InputError(f"{continued.title} is a DoRA adapter, and can only go on as one. Set lora.dora: true.")
        if continued and continued.has_experts and _expert_sizes(continued) != _expert_sizes(blank):
            raise InputError(
                f"{continued.title} adapts stacked experts, which cannot be resized. Continue it on its own base, with "
                f"the targets, the rank ({continued.settings['r']}) and the alpha ({continued.settings['lora_alpha']}) "
                "that it has."
            )
        if not (blank.updates or self._job.lora.whole_modules):
            raise InputError(
                "The parents hold every target as a whole module, which leaves LoRA nothing to adapt. To go on with "
                "full fine-tuning, set lora.whole_modules: all. For LoRA on top, name the merged model as model.base."
            )
        if blank.has_experts and (self._stack or self._job.lora.init == "pissa"):
            raise InputError("A stack and PiSSA rule out LoRA on stacked experts. List other layers in lora.targets.")

    def _first_values(self, module: str, blank: Update) -> Update:
        if own := self._parent_weights.own.get(module):
            return self._continued(module, own, blank)
        if self._job.lora.init != "pissa":
            return blank
        weight = self._weight(module, self._stacked(module)).to(best_device())
        start = replace(truncated_svd(weight, blank.rank, blank.scale), is_for_an_embedding=blank.is_for_an_embedding)
        self._pissa[module] = start.times(-1)
        return start.resized(blank.rank, self._random)

    def _continued(self, module: str, own: Update, blank: Update) -> Update:
        pissa_rank = self._parent_weights.start.pissa_ranks.get(module, 0)
        # PiSSA's trained factors hold a part of the base, so to shrink, their difference from the start is taken.
        if pissa_rank and blank.rank >= own.rank - pissa_rank:
            self._pissa[module], own = own.part(0, pissa_rank), own.part(pissa_rank)
        if self._parent_weights.continued and blank.rank < own.rank:
            self._parent_weights.continued.require_plain("shrunk", with_whole_modules=True)
        self._kept[module] = what_is_kept(own, blank.rank)
        return own.at_scale(blank.scale).resized(blank.rank, self._random)

    def _note_dropped(self) -> None:
        dropped = {
            name: own for name, own in self._not_whole(self._parent_weights.own).items() if name not in self._kept
        }
        self._kept |= {module: what_is_kept(own, 0) for module, own in dropped.items()}
        if dropped:
            log.warning(
                "%d continued modules are no longer targets and are dropped, such as %s.", len(dropped), min(dropped)
            )

    def _record(self, stacked_ids: list[int]) -> Start:
        continued = self._job.parents.continued
        return Start(
            continued=continued and Ancestor(title=continued.title, content=continued.content),
            kept=self._kept,
            stack=[Stacked(title=one.title, content=one.content, ranks=_ranks(own)) for one, own in self._stack],
            stacked_ids=stacked_ids,
            pissa_ranks=_ranks(self._pissa),
        )

    def _folded(self, trained: Updates) -> Adapter:
        """At the scale of the trained part, so that a checkpoint holds that part's very numbers."""
        layers = [*(updates for _, updates in self._stack), self._pissa, trained]
        parts = {module: [one[module] for one in layers if module in one] for layer in layers for module in layer}
        if both := parts.keys() & self._blank.rows.keys():
            raise InputError(
                f"lora.stack_on has LoRA on {min(both)}, which rules out token rows. Merge it as the base."
            )
        updates = {module: joined(own, own[-1].scale) for module, own in parts.items()}
        return replace(self._blank, settings=with_targets(self._blank.settings, updates), updates=updates)

    def _magnitudes(self, updates: Updates) -> dict[str, Tensor]:
        """With the lengths of the adapted weight's rows, DoRA starts as the same function as plain LoRA."""
        if not self._job.lora.dora:
            return {}
        inherited = self._parent_weights.continued.magnitudes if self._parent_weights.continued else {}
        return {
            module: inherited[module]
            if module in inherited and module in self._parent_weights.own and module in self._blank.updates
            else self._weight(module, [update]).norm(dim=1)
            for module, update in updates.items()
        }

    def _stacked(self, module: str) -> list[Update]:
        return [updates[module] for _, updates in self._stack if module in updates]

    @torch.no_grad()
    def _weight(self, module: str, updates: list[Update]) -> Tensor:
        layer = self._model.get_submodule(module)
        layer = getattr(layer, "base_layer", layer)
        return sum((update.dense() for update in updates), as_outputs_by_inputs(layer.weight, layer).float())

    def _not_whole(self, updates: Updates) -> Updates:
        """The others are in the whole modules' values already."""
        return {module: update for module, update in updates.items() if f"{module}.weight" not in self._blank.whole}


def _ranks(updates: Updates) -> dict[str, int]:
    return {module: update.rank for module, update in updates.items()}


def _expert_sizes(adapter: Adapter) -> list[object]:
    shapes = {module: (update.rank, update.shape) for module, update in adapter.updates.items()}
    return [shapes, *(adapter.settings.get(key) or None for key in _SIZE_SETTINGS)]
