"""The start-up check: settles how a run computes, and takes each shortcut only if it gives the plain path's numbers."""

import logging
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence, Sized
from contextlib import AbstractContextManager, ExitStack
from functools import partial
from typing import Any

from torch import Tensor
from torch.utils.checkpoint import checkpoint

from regraft.models.blocks import find_blocks, replaced_forwards
from regraft.models.products import use_quick_products
from regraft.packing.check import explained
from regraft.training.appetite import measure_appetite
from regraft.training.compiling import compiled_blocks, objection_to_compiled, repays_compiling
from regraft.training.fused_lora import fused_lora, fuses_every_matrix
from regraft.training.fused_norm import fused_norms
from regraft.training.objective import StepLoss
from regraft.training.path_check import AnyPath, Reference
from regraft.training.setup import Settled
from regraft.training.sizing import Appetite, choose_sizes
from regraft.training.trainee import Trainee
from regraft.training.world import World

log = logging.getLogger(__name__)


class TrainingTask(ExitStack, ABC):
    """What it does to the model holds until it is closed. Every rank must use one.

    Each objective has a subclass, which brings the two paths, the batches and the loss.
    """

    def __init__(self, trainee: Trainee, plain: AnyPath, examples: Sequence[Any], world: World) -> None:
        """The paths are compared on `examples`, of which the first is as long as any."""
        super().__init__()
        self._trainee, self._plain, self._examples, self._world = trainee, plain, examples, world
        self.longest_row, self._appetite = len(examples[0]), self._appetite_on(plain)
        self._free_memory = world.free_memory()
        self._is_all_fused = trainee.is_sharded and fuses_every_matrix(trainee.model)
        # With dropout, each row draws its own noise for a prefix.
        self._has_dropout = bool(trainee.model.peft_config["default"].lora_dropout)

    @abstractmethod
    def batch(self, step: int) -> Sequence[Sized]: ...

    @abstractmethod
    def loss(self, path: Any, settled: Settled) -> StepLoss[Any]: ...

    @abstractmethod
    def _row(self, input_ids: list[int]) -> Any: ...

    @abstractmethod
    def _packing_test(self) -> str | None: ...

    @abstractmethod
    def _fast_path(self) -> AnyPath: ...

    @abstractmethod
    def _computed_tokens(self, path: Any) -> float:
        """In the whole run, roughly."""

    def choose_path(self) -> tuple[Any, Settled]:
        objection = self._objection_to_packing()
        if objection is None:
            fast, reference = self._fast_path(), self._reference()
            if self._wants_compiling(fast):
                compiled = self._with_compiled_loss(fast)
                if (problem := self._try(compiled, reference, compiling=True)) is None:
                    return self._settle(compiled, compiled=True)
                log.warning("Training goes on without compiling. With it, %s.", problem)
            if (objection := self._try(fast, reference, compiling=False)) is None:
                return self._settle(fast)
        if self._trainee.setup.fast_path:
            log.warning("Training takes the plain path, because %s.", objection)
        self.enter_context(self._checkpointing(self._plain))
        return self._settle(self._plain, plain_because=objection)

    def appetite_in_training(self) -> tuple[Appetite, AnyPath]:
        """On the path that the run should take, which keeps less than the plain one."""
        if self._objection_to_packing():
            return self._appetite, self._plain
        model, fast = self._trainee.model, self._fast_path()
        with fused_lora(model), fused_norms(model), fast.in_use():
            return self._appetite_on(fast), fast

    def computed_tokens_of(self, batch: Sequence[Any], path: Any) -> int:
        return sum(map(len, batch))

    def label_count(self, batch: Sequence[Any]) -> int:
        """The tokens that need logits."""
        return 0

    def chunks_logits(self, path: Any) -> bool:
        return False

    def _with_compiled_loss(self, path: Any) -> Any:
        return path

    def _as_loss(self, output: Tensor) -> Tensor:
        """Makes a number of what a path gives, by which the paths are compared."""
        return output

    def _appetite_on(self, path: AnyPath) -> Appetite:
        def run(rows: list[list[int]]) -> object:
            return path.stage(list(map(self._row, rows)))()

        return measure_appetite(self._trainee, self._examples[0].input_ids, run, packs=path is not self._plain)

    def _objection_to_packing(self) -> str | None:
        if not self._trainee.setup.fast_path:
            return "train.fast_path is false"
        with self._checkpointing(self._plain):
            return self._agreed(self._packing_test)

    def _reference(self) -> Reference:
        with self._checkpointing(self._plain):
            return Reference(self._trainee, self._plain, self._examples, self._as_loss)

    def _wants_compiling(self, path: AnyPath) -> bool:
        wanted = self._trainee.setup.compile
        if wanted != "auto" or self._trainee.is_sharded:
            return wanted is True and not self._trainee.is_sharded
        tokens = self._computed_tokens(path) / self._world.size
        return repays_compiling(self._trainee.weights, tokens, self._world.device.type)

    def _try(self, path: AnyPath, reference: Reference, compiling: bool) -> str | None:
        """Prepares the model for the path, and leaves it so unless there is an objection."""
        model = self._trainee.model
        with ExitStack() as changes:
            changes.enter_context(fused_lora(model))
            changes.enter_context(use_quick_products(model))
            if compiling:
                changes.enter_context(compiled_blocks(model, self._trainee.setup.compile_cache))
            else:
                changes.enter_context(fused_norms(model))
            changes.enter_context(self._checkpointing(path))
            test = partial(reference.objection_to, path)
            objection = self._agreed(partial(objection_to_compiled, test) if compiling else test)
            if objection is None:
                self.enter_context(changes.pop_all())
        return objection

    def _agreed(self, test: Callable[[], str | None]) -> str | None:
        objection = explained(test)
        self._trainee.release()
        self._trainee.adapter.take_gradient()  # whatever a failed test has left
        return (objection or "another rank's check failed") if self._world.any(objection is not None) else None

    def _sizes(self, path: AnyPath) -> tuple[int, bool]:
        appetite = self._appetite._replace(logits=0) if self.chunks_logits(path) else self._appetite
        setup, holds_weights = self._trainee.setup, not (self._is_all_fused and path is not self._plain)
        if self._trainee.is_sharded and holds_weights and setup.activation_checkpointing == "auto":
            setup = setup.model_copy(update={"activation_checkpointing": True})
        return choose_sizes(setup, appetite, self._free_memory, self.longest_row, self._world.device.type)

    def _checkpointing(self, path: AnyPath) -> AbstractContextManager[None]:
        """transformers' own works only in training mode, which would turn the base's dropout on."""
        blocks = find_blocks(self._trainee.model) if self._sizes(path)[1] else []
        return replaced_forwards(blocks, lambda block: partial(checkpoint, block.forward, use_reentrant=False))

    def _settle(
        self, path: AnyPath, compiled: bool = False, plain_because: str | None = None
    ) -> tuple[AnyPath, Settled]:
        self.enter_context(path.in_use())
        tokens, checkpointing = self._sizes(path)
        return path, Settled(
            zero=self._trainee.setup.zero,
            fast_path=plain_because is None,
            plain_because=plain_because,
            compiled=compiled,
            micro_batch_tokens=tokens,
            activation_checkpointing=checkpointing,
        )
