"""The start-up check: settles how a run computes, and takes each shortcut only if it gives the plain path's numbers."""

import logging
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from dataclasses import replace
from functools import partial

import torch
from torch.utils.checkpoint import checkpoint

from regraft.data.examples import Example
from regraft.data.store import TokenStore
from regraft.models.blocks import find_blocks, replaced_forwards
from regraft.models.products import use_quick_products
from regraft.packing.check import changes_logits, explained, objection_to_packing, rows_to_compare
from regraft.packing.paths import FastPath, ModelPath, PlainPath
from regraft.packing.tree import grow_tree
from regraft.training.appetite import measure_appetite
from regraft.training.compiling import compiled_blocks, repays_compiling
from regraft.training.fused_lora import fused_lora, fuses_every_matrix
from regraft.training.fused_norm import fused_norms
from regraft.training.path_check import Reference
from regraft.training.plan import BatchOrder, Plan
from regraft.training.setup import Tuning
from regraft.training.sizing import choose_sizes
from regraft.training.trainee import Trainee
from regraft.training.world import World

log = logging.getLogger(__name__)


class Tuner(ExitStack):
    """What it does to the model holds until it is closed. Every rank must use one."""

    def __init__(self, trainee: Trainee, store: TokenStore, plan: Plan, world: World) -> None:
        super().__init__()
        self._trainee, self._store, self._plan, self._world = trainee, store, plan, world
        self._examples = _examples_to_check(store)
        self._appetite = measure_appetite(trainee, self._examples[0])
        self._free_memory = world.free_memory()
        self._is_all_fused = trainee.is_sharded and fuses_every_matrix(trainee.model)

    def tune(self) -> tuple[ModelPath, Tuning]:
        objection = self._objection_to_packing()
        if objection is None:
            fast, reference = self._fast_path(), self._reference()
            if self._wants_compiling(fast):
                compiled = replace(fast, loss_kernel=torch.compile(fast.loss_kernel, dynamic=True))
                if (problem := self._try(compiled, reference, compiling=True)) is None:
                    return self._settle(compiled, compiled=True)
                log.warning("Training goes on without compiling. With it, %s.", problem)
            if (objection := self._try(fast, reference, compiling=False)) is None:
                return self._settle(fast)
        if self._trainee.setup.fast_path:
            log.warning("Training takes the plain path, because %s.", objection)
        plain = PlainPath(self._trainee.model)
        self.enter_context(self._checkpointing(plain))
        return self._settle(plain, plain_because=objection)

    def _objection_to_packing(self) -> str | None:
        if not self._trainee.setup.fast_path:
            return "train.fast_path is false"
        with self._checkpointing(PlainPath(self._trainee.model)):
            return self._agreed(lambda: objection_to_packing(self._trainee.model, self._examples))

    def _fast_path(self) -> FastPath:
        model = self._trainee.model
        # Under ZeRO-3 each call of the head gathers it, and ranks with more chunks would call it more often.
        in_chunks = not (self._trainee.is_sharded or changes_logits(model, self._examples[-1]))
        # With dropout, each row draws its own noise for the prefix.
        return FastPath(model, in_chunks, shares_prefixes=not model.peft_config["default"].lora_dropout)

    def _reference(self) -> Reference:
        with self._checkpointing(PlainPath(self._trainee.model)):
            return Reference(self._trainee, self._examples)

    def _wants_compiling(self, path: FastPath) -> bool:
        wanted, plan, store = self._trainee.setup.compile, self._plan, self._store
        if wanted != "auto" or self._trainee.is_sharded:
            return wanted is True and not self._trainee.is_sharded
        first = [store[position].input_ids for position in BatchOrder(store, plan.seed, plan.batch_size).positions(1)]
        computed_share = len(grow_tree(first, path.shares_prefixes)) / sum(map(len, first))
        tokens = computed_share * store.index["length"].mean() * len(first) * plan.steps / self._world.size
        return repays_compiling(self._trainee.weights, tokens, self._world.device.type)

    def _try(self, path: FastPath, reference: Reference, compiling: bool) -> str | None:
        """Prepares the model for the path, and leaves it so unless there is an objection."""
        model = self._trainee.model
        with ExitStack() as changes:
            changes.enter_context(fused_lora(model))
            changes.callback(use_quick_products(model))
            if compiling:
                changes.enter_context(compiled_blocks(model, self._trainee.setup.compile_cache))
            else:
                changes.enter_context(fused_norms(model))
            changes.enter_context(self._checkpointing(path))
            objection = self._agreed(lambda: reference.objection_to(path))
            if objection is None:
                self.enter_context(changes.pop_all())
        return objection

    def _agreed(self, test: Callable[[], str | None]) -> str | None:
        objection = explained(test)
        self._trainee.release()
        self._trainee.adapter.take_gradient()  # whatever a failed test has left
        return (objection or "another rank's check failed") if self._world.any(objection is not None) else None

    def _sizes(self, path: ModelPath) -> tuple[int, bool]:
        in_chunks = isinstance(path, FastPath) and path.in_chunks
        appetite = self._appetite._replace(logits=0) if in_chunks else self._appetite
        setup, holds_weights = self._trainee.setup, not (self._is_all_fused and isinstance(path, FastPath))
        if self._trainee.is_sharded and holds_weights and setup.activation_checkpointing == "auto":
            setup = setup.model_copy(update={"activation_checkpointing": True})
        return choose_sizes(setup, appetite, self._free_memory, len(self._examples[0]), self._world.device.type)

    def _checkpointing(self, path: ModelPath) -> AbstractContextManager[None]:
        """transformers' own works only in training mode, which would turn the base's dropout on."""
        blocks = find_blocks(self._trainee.model) if self._sizes(path)[1] else []
        return replaced_forwards(blocks, lambda block: partial(checkpoint, block.forward, use_reentrant=False))

    def _settle(
        self, path: ModelPath, compiled: bool = False, plain_because: str | None = None
    ) -> tuple[ModelPath, Tuning]:
        self.enter_context(path.in_use())
        tokens, checkpointing = self._sizes(path)
        return path, Tuning(
            zero=self._trainee.setup.zero,
            fast_path=plain_because is None,
            plain_because=plain_because,
            compiled=compiled,
            micro_batch_tokens=tokens,
            activation_checkpointing=checkpointing,
        )


def _examples_to_check(store: TokenStore) -> list[Example]:
    order = store.canonical_order()
    by_length = order[store.index["length"][order].argsort(kind="stable")]
    return rows_to_compare(store[by_length[-1]].input_ids, store[by_length[len(store) // 4]].input_ids)
