"""Gives a blank adapter the values that training starts from, and folds its frozen part in."""

import logging
from dataclasses import replace

import torch
from torch import Tensor

from regraft.errors import InputError
from regraft.lora.adapter import Adapter
from regraft.lora.folding import Updates
from regraft.lora.resizing import what_is_kept
from regraft.lora.settings import with_targets
from regraft.lora.start import Ancestor, Kept, Stacked, Start
from regraft.lora.update import Update, joined, principal, seeded
from regraft.lora.weights import as_outputs_by_inputs
from regraft.models.heritage import Heritage
from regraft.models.jobs import AdapterJob
from regraft.models.loading import Model, best_device

log = logging.getLogger(__name__)

_SIZE_SETTINGS = ("r", "lora_alpha", "use_rslora", "rank_pattern", "alpha_pattern")


class Starter:
    def __init__(self, job: AdapterJob, model: Model, blank: Adapter, heritage: Heritage) -> None:
        """`model` has PEFT's layers in it, and the base's weights inside those."""
        self._job, self._model, self._blank, self._heritage = job, model, blank, heritage
        # Drawn from the seed alone, new directions would repeat those that the parent began with.
        self._random = seeded(job.seed, job.parents.identity)
        self._stack = [(stacked, self._not_whole(updates)) for stacked, updates in heritage.stack.values()]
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
        continued, blank = self._heritage.continued, self._blank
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
        if own := self._heritage.own.get(module):
            return self._continued(module, own, blank)
        if self._job.lora.init != "pissa":
            return blank
        weight = self._weight(module, self._stacked(module)).to(best_device())
        start = replace(principal(weight, blank.rank, blank.scale), is_for_a_table=blank.is_for_a_table)
        self._pissa[module] = start.times(-1)
        return start.resized(blank.rank, self._random)

    def _continued(self, module: str, own: Update, blank: Update) -> Update:
        pissa_rank = self._heritage.start.pissa_ranks.get(module, 0)
        # PiSSA's trained factors hold a part of the base, so to shrink, their difference from the start is taken.
        if pissa_rank and blank.rank >= own.rank - pissa_rank:
            self._pissa[module], own = own.part(0, pissa_rank), own.part(pissa_rank)
        if self._heritage.continued and blank.rank < own.rank:
            self._heritage.continued.require_plain("shrunk", with_whole_modules=True)
        self._kept[module] = what_is_kept(own, blank.rank)
        return own.at_scale(blank.scale).resized(blank.rank, self._random)

    def _note_dropped(self) -> None:
        dropped = {name: own for name, own in self._not_whole(self._heritage.own).items() if name not in self._kept}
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
        inherited = self._heritage.continued.magnitudes if self._heritage.continued else {}
        return {
            module: inherited[module]
            if module in inherited and module in self._heritage.own and module in self._blank.updates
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
