"""What an objective gives the training loop, and the start-up check that chooses the forward path for it.

Each shortcut is taken only if it gives the plain path's numbers.
"""

import logging
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence, Sized
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from regraft.forward import cuda_graphs, tree_attention
from regraft.forward.compiling import compiled_blocks, compiled_fallback_reason, is_worth_compiling
from regraft.forward.fused_layers import fused_lora, fused_norms, fuses_every_matrix
from regraft.forward.fused_mlp import fused_mlps
from regraft.forward.matmul import use_fast_matmul
from regraft.forward.packs import skipping_unlabelled
from regraft.forward.paths import ForwardPath
from regraft.forward.rotary import fused_rotary
from regraft.forward.startup_check import TOLERANCES, explained
from regraft.models.loading import replaced_forwards, text_blocks
from regraft.training.activation_memory import measure_activation_memory
from regraft.training.distributed import World
from regraft.training.engine_setup import EngineSettings
from regraft.training.loop import StepLoss
from regraft.training.memory import ActivationMemory, choose_sizes
from regraft.training.trainable_model import TrainableModel

log = logging.getLogger(__name__)

AnyPath = ForwardPath[Any]
_MOST_TRAINED_IN_GRAPHS = 2**28


class Reference:
    """The loss and the gradient of some rows, computed one by one on the plain path."""

    def __init__(
        self, trainable: TrainableModel, plain: AnyPath, examples: Sequence[Any], as_loss: Callable[[Tensor], Tensor]
    ) -> None:
        self._trainable, self._examples, self._as_loss = trainable, examples, as_loss
        self._loss, self._gradient = self._compute(plain, [[example] for example in examples])

    def fallback_reason_for(self, path: AnyPath) -> str | None:
        loss, gradient = self._compute(path, [self._examples])
        tolerance = TOLERANCES[self._trainable.model.dtype]
        loss_gap = abs(loss - self._loss) / max(abs(self._loss), 1.0)
        gradient_gap = ((gradient - self._gradient).norm() / self._gradient.norm()).item()
        if loss_gap <= tolerance and gradient_gap <= tolerance:
            return None
        return f"on packed rows its loss is off by {loss_gap:.2%}, and the gradient by {gradient_gap:.2%}"

    def _compute(self, path: AnyPath, micro_batches: list[Sequence[Any]]) -> tuple[float, torch.Tensor]:
        adapter, total = self._trainable.adapter, 0.0
        with adapter.under_test(), path.in_use():
            for examples in micro_batches:
                loss = self._as_loss(path.stage(examples)())
                adapter.accumulate(loss)
                self._trainable.release()
                total += loss.item()
        return total, adapter.take_gradient()


class TrainingTask(ExitStack, ABC):
    """What it does to the model holds until it is closed. Every process must use one.

    Each objective has a subclass, which brings the two paths, the batches and the loss.
    """

    def __init__(self, trainable: TrainableModel, plain: AnyPath, examples: Sequence[Any], world: World) -> None:
        """The paths are compared on `examples`, of which the first is as long as any."""
        super().__init__()
        self._trainable, self._plain, self._examples, self._world = trainable, plain, examples, world
        self.longest_row, self._activation_memory = len(examples[0]), self._activation_memory_on(plain)
        self._free_memory, self._path_in_use = world.free_memory(), ExitStack()
        self._is_all_fused = trainable.is_sharded and fuses_every_matrix(trainable.model)
        # With dropout, each row draws its own noise for a prefix.
        self._has_dropout, self._is_compiled = trainable.has_dropout, False

    @abstractmethod
    def batch(self, step: int) -> Sequence[Sized]: ...

    @abstractmethod
    def loss(self, path: Any, engine_settings: EngineSettings) -> StepLoss[Any]: ...

    @abstractmethod
    def _row(self, input_ids: list[int]) -> Any: ...

    @abstractmethod
    def _packing_test(self) -> str | None: ...

    @abstractmethod
    def _fast_path(self) -> AnyPath: ...

    @abstractmethod
    def _padded_path(self) -> AnyPath:
        """For a model that takes no packs. It gets the other shortcuts."""

    @abstractmethod
    def _computed_tokens(self, path: Any) -> float:
        """In the whole run, roughly."""

    def save(self, checkpoint: Path) -> None:
        """Writes the objective's own `adapter_files`."""

    def choose_path(self) -> tuple[Any, EngineSettings]:
        fallback_reason = self._packing_fallback_reason()
        if self._trainable.setup.fast_path:
            reference = self._reference()
            chosen = (
                self._choose_padded(reference, fallback_reason) if fallback_reason else self._choose_packed(reference)
            )
            if not isinstance(chosen, str):
                return chosen
            log.warning("Training takes the plain path, because %s.", fallback_reason := chosen)
        self.enter_context(self._checkpointing(self._plain))
        return self._use_path(self._plain, plain_because=fallback_reason)

    @contextmanager
    def off_the_path(self, path: AnyPath) -> Iterator[None]:
        """Inside, the model takes its own inputs again, as generation needs. Nothing is compiled for those."""
        self._path_in_use.close()
        with torch.compiler.set_stance("force_eager") if self._is_compiled else nullcontext():
            yield
        self._path_in_use.enter_context(path.in_use())

    def _choose_packed(self, reference: Reference) -> tuple[Any, EngineSettings] | str:
        """Or the reason to fall back."""
        fast = self._fast_path()
        if self._wants_compiling(fast):
            compiled = self._with_compiled_loss(fast)
            if (problem := self._try(compiled, reference, compiling=True)) is None:
                return self._use_packed(compiled, reference, compiled=True)
            log.warning("Training goes on without compiling. With it, %s.", problem)
        return self._try(fast, reference, compiling=False) or self._use_packed(fast, reference, compiled=False)

    def _use_packed(self, path: AnyPath, reference: Reference, compiled: bool) -> tuple[Any, EngineSettings]:
        graphed = self._with_cuda_graphs(path, self._sizes(path)[0]) if self._wants_cuda_graphs(path) else None
        if graphed is not None:
            if (problem := self._agreed(partial(reference.fallback_reason_for, graphed))) is None:
                return self._use_path(graphed, compiled, graphed=True)
            log.warning("Training goes on without CUDA graphs. With them, %s.", problem)
        return self._use_path(path, compiled)

    def _wants_cuda_graphs(self, path: AnyPath) -> bool:
        """Their memory is never free for the optimizer, which needs much of it if much of the model is trained."""
        trainable = self._trainable
        is_small = trainable.adapter.size <= _MOST_TRAINED_IN_GRAPHS
        is_fixed = not (trainable.in_lockstep or self._has_dropout or self._sizes(path)[1])
        is_possible = cuda_graphs.are_possible(self._world.device, trainable.model.dtype)
        return trainable.setup.cuda_graphs and is_small and is_fixed and is_possible

    def _choose_padded(self, reference: Reference, because: str) -> tuple[Any, EngineSettings] | str:
        padded = self._padded_path()
        if self._agreed(partial(self._padding_test, padded)) or self._try(padded, reference, compiling=False):
            return because
        log.warning("Rows are padded and not packed, because %s.", because)
        return self._use_path(padded, padded_because=because)

    def activation_memory_in_training(self) -> tuple[ActivationMemory, AnyPath]:
        """On the path that the run should take, which keeps less than the plain one."""
        if self._packing_fallback_reason():
            return self._activation_memory, self._plain
        model, fast = self._trainable.model, self._fast_path()
        with fused_lora(model), fused_norms(model), fast.in_use():
            return self._activation_memory_on(fast), fast

    def computed_tokens_of(self, batch: Sequence[Any], path: Any) -> int:
        return sum(map(len, batch))

    def label_count(self, batch: Sequence[Any]) -> int:
        """The tokens that need logits."""
        return 0

    def chunks_logits(self, path: Any) -> bool:
        return False

    def _padding_test(self, path: Any) -> str | None:
        return None

    def _with_compiled_loss(self, path: Any) -> Any:
        return path

    def _with_cuda_graphs(self, path: Any, most_tokens: int) -> Any:
        """None where the path cannot have them."""

    def _as_loss(self, output: Tensor) -> Tensor:
        """Makes a number of what a path gives, by which the paths are compared."""
        return output

    def _activation_memory_on(self, path: AnyPath) -> ActivationMemory:
        def run(rows: list[list[int]]) -> object:
            return path.stage(list(map(self._row, rows)))()

        return measure_activation_memory(
            self._trainable, self._examples[0].input_ids, run, packs=path is not self._plain
        )

    def _packing_fallback_reason(self) -> str | None:
        if not self._trainable.setup.fast_path:
            return "train.fast_path is false"
        with self._checkpointing(self._plain):
            return self._agreed(self._packing_test)

    def _reference(self) -> Reference:
        with self._checkpointing(self._plain):
            return Reference(self._trainable, self._plain, self._examples, self._as_loss)

    def _wants_compiling(self, path: AnyPath) -> bool:
        wanted = self._trainable.setup.compile
        if wanted != "auto" or self._trainable.is_sharded:
            return wanted is True and not self._trainable.is_sharded
        tokens = self._computed_tokens(path) / self._world.size
        return is_worth_compiling(self._trainable.weights, tokens, self._world.device.type)

    def _try(self, path: AnyPath, reference: Reference, compiling: bool) -> str | None:
        """Prepares the model for the path, and leaves it so unless there is a reason to fall back."""
        model = self._trainable.model
        with ExitStack() as changes:
            changes.enter_context(fused_mlps(model) if compiling else nullcontext())  # It looks for PEFT's own layers.
            changes.enter_context(fused_lora(model))
            changes.enter_context(use_fast_matmul(model))
            if compiling:
                changes.enter_context(tree_attention.in_use(model.device, model.dtype, len(self._examples[0])))
                changes.enter_context(compiled_blocks(model, self._trainable.setup.compile_cache))
            else:
                changes.enter_context(fused_norms(model))
                changes.enter_context(fused_rotary(model))
            if not (compiling or self._has_dropout):  # It would need a graph of its own, and would draw other noise.
                changes.enter_context(skipping_unlabelled(model))
            changes.enter_context(self._checkpointing(path))
            test = partial(reference.fallback_reason_for, path)
            fallback_reason = self._agreed(partial(compiled_fallback_reason, test) if compiling else test)
            if fallback_reason is None:
                self.enter_context(changes.pop_all())
        return fallback_reason

    def _agreed(self, test: Callable[[], str | None]) -> str | None:
        fallback_reason = explained(test)
        self._trainable.release()
        self._trainable.adapter.take_gradient()  # whatever a failed test has left
        return (
            (fallback_reason or "another process's check failed")
            if self._world.any(fallback_reason is not None)
            else None
        )

    def _sizes(self, path: AnyPath) -> tuple[int, bool]:
        activation_memory = (
            self._activation_memory._replace(logits=0) if self.chunks_logits(path) else self._activation_memory
        )
        setup, holds_weights = self._trainable.setup, not (self._is_all_fused and path is not self._plain)
        if self._trainable.is_sharded and holds_weights and setup.activation_checkpointing == "auto":
            setup = setup.model_copy(update={"activation_checkpointing": True})
        return choose_sizes(setup, activation_memory, self._free_memory, self.longest_row, self._world.device.type)

    def _checkpointing(self, path: AnyPath) -> AbstractContextManager[None]:
        """transformers' own works only in training mode, which would turn the base's dropout on."""
        blocks = text_blocks(self._trainable.model) if self._sizes(path)[1] else []
        return replaced_forwards(blocks, lambda block: partial(checkpoint, block.forward, use_reentrant=False))

    def _use_path(
        self,
        path: AnyPath,
        compiled: bool = False,
        graphed: bool = False,
        plain_because: str | None = None,
        padded_because: str | None = None,
    ) -> tuple[AnyPath, EngineSettings]:
        self._path_in_use.enter_context(path.in_use())
        self.push(self._path_in_use)
        self._is_compiled, (tokens, checkpointing) = compiled, self._sizes(path)
        return path, EngineSettings(
            zero=self._trainable.setup.zero,
            fast_path=plain_because is None,
            plain_because=plain_because,
            padded_because=padded_because,
            compiled=compiled,
            cuda_graphs=graphed,
            micro_batch_tokens=tokens,
            activation_checkpointing=checkpointing,
        )
