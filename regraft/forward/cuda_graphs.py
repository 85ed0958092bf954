"""Replays the passes through the blocks as CUDA graphs. A GPU runs their kernels faster than Python launches them.

A graph has fixed shapes and addresses. So a pack is padded to one of a few lengths, and copied to that length's inputs.
"""

import math
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor, nn

from regraft.forward.attention import UnpackableError, Varlen, has_kernel
from regraft.forward.packs import Pack, hidden_states
from regraft.models.loading import Model
from regraft.system.environment import overridden

LENGTH_STEP = 128
"""Packs are padded to a multiple of it. The tiles of a matrix product are as long, so much of that is free."""
# A pack that outgrows the capacity has every graph captured again.
_HEADROOM = 1.25
Work = Callable[[], None]


def are_possible(device: torch.device, dtype: torch.dtype) -> bool:
    """Only the flash kernel reads the rows' lengths from the GPU's memory."""
    return has_kernel(device, dtype)


class Recorder:
    """Its graphs share their memory, so nothing that one pair computes outlasts the replay of another."""

    def __init__(self, stream: torch.cuda.Stream) -> None:
        self._stream, self._pool = stream, torch.cuda.graph_pool_handle()

    @staticmethod
    def new_stream(device: torch.device) -> torch.cuda.Stream:
        return torch.cuda.Stream(device)

    def warm_up(self, work: Work) -> None:
        """Kernels are compiled and tuned in a first run. A second finds what would spoil a capture beyond repair."""
        torch.cuda.synchronize()
        torch.cuda.empty_cache()  # Other streams' blocks are of no use to this one.
        with torch.cuda.stream(self._stream):
            work()
            with _refusing_to_wait():
                work()
        torch.cuda.synchronize()

    def capture(self, work: Work) -> Work:
        """Nothing is computed until the result is called."""
        graph = torch.cuda.CUDAGraph()
        # In the default mode, NCCL's watchdog thread would spoil the capture.
        with torch.cuda.graph(graph, self._pool, self._stream, capture_error_mode="thread_local"):
            work()
        return graph.replay


@contextmanager
def _refusing_to_wait() -> Iterator[None]:
    before = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(action="ignore"):  # that it is a prototype
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    except RuntimeError as error:
        if "synchronizing" in str(error):
            raise UnpackableError("waits for the GPU within a pass") from None
        raise
    finally:
        torch.cuda.set_sync_debug_mode(before)


class Capacity(NamedTuple):
    tokens: int
    copied_keys: int
    """Those of shared prefixes, beyond one key for each token."""
    rows: int
    longest: int

    @classmethod
    def of(cls, pack: Pack) -> Self:
        assert isinstance(pack.layout, Varlen)
        layout, tokens = pack.layout, pack.input_ids.shape[1]
        return cls(tokens, len(layout.keys) - tokens, len(layout.query_starts) - 1, layout.longest)

    def holds(self, other: Self) -> bool:
        return all(own >= needed for own, needed in zip(self, other, strict=True))

    def grown_for(self, needed: Self, most_tokens: int) -> "Capacity":
        """The longest row gets no headroom, since the start-up check has it."""
        tokens, keys, rows, _ = (
            own if own >= size else math.ceil(size * _HEADROOM) for own, size in zip(self, needed, strict=True)
        )
        tokens = max(self.tokens, needed.tokens, _padded(min(tokens, most_tokens)))
        longest = _padded(max(self.longest, needed.longest))
        rows = max(rows, math.ceil(tokens / longest))  # for the blank pack
        return Capacity(tokens, _padded(keys + 1), rows, longest)

    def blank_pack(self, tokens: int, device: torch.device) -> Pack:
        ids, positions = (torch.zeros((1, tokens), dtype=torch.int64, device=device) for _ in range(2))
        starts = (torch.arange(self.rows + 1, dtype=torch.int32, device=device) * self.longest).clamp(max=tokens)
        keys = torch.arange(tokens + self.copied_keys, device=device).clamp(max=tokens)
        lineage = torch.arange(tokens, dtype=torch.int32, device=device).repeat(3, 1)
        lineage[1] = 0  # Each token stands alone.
        return Pack(ids, positions, Varlen(keys, starts, starts.clone(), self.longest, lineage))


def _padded(tokens: int) -> int:
    return math.ceil(tokens / LENGTH_STEP) * LENGTH_STEP


class _Buffers(NamedTuple):
    """What the graphs of all lengths write to and read from."""

    states: Tensor
    of_states: Tensor
    of_trained: Tensor


class _Passes:
    """The forward and the backward pass of one length. They run kernel by kernel until they are captured."""

    def __init__(self, model: Model, trained: Sequence[Tensor], pack: Pack, buffers: _Buffers) -> None:
        self._model, self._pack = model, pack
        # Autograd ties a parameter to a stream while any loss of it is alive, and another stream spoils a capture.
        self._twins = {parameter: nn.Parameter(parameter.data) for parameter in trained}
        tokens = pack.input_ids.shape[1]
        self.buffers = _Buffers(buffers.states[:tokens], buffers.of_states[:tokens], buffers.of_trained)
        self._output: list[Tensor] = []

    def load(self, pack: Pack) -> None:
        own, given = self._pack.layout, pack.layout
        assert isinstance(own, Varlen)
        assert isinstance(given, Varlen)
        self._pack.input_ids.copy_(pack.input_ids)
        self._pack.positions.copy_(pack.positions)
        own.lineage.copy_(given.lineage)
        # The rows that are left over are empty, and the keys belong to no token.
        tokens = pack.input_ids.shape[1]
        _fill(own.keys, given.keys, tokens)
        _fill(own.query_starts, given.query_starts, tokens)
        _fill(own.key_starts, given.key_starts, len(given.keys))

    @torch.enable_grad()
    def forward(self) -> None:
        with _replaced_parameters(self._model, self._twins):
            self._output[:] = [hidden_states(self._model, self._pack.inputs)]
        self.buffers.states.copy_(self._output[0].detach())

    def backward(self) -> None:
        trained = list(self._twins.values())
        found = torch.autograd.grad(self._output.pop(), trained, self.buffers.of_states, materialize_grads=True)
        torch.cat([gradient.reshape(-1) for gradient in found], out=self.buffers.of_trained)

    def both(self) -> None:
        self.forward()
        self.backward()


@contextmanager
def _replaced_parameters(model: Model, twins: dict[Tensor, nn.Parameter]) -> Iterator[None]:
    with ExitStack() as undo:
        for own in (module._parameters for module in model.modules()):
            undo.enter_context(overridden(own, {name: twins[one] for name, one in own.items() if one in twins}))
        yield


def _fill(buffer: Tensor, values: Tensor, rest: int) -> None:
    buffer.fill_(rest)[: len(values)].copy_(values)


class _Captured(NamedTuple):
    passes: _Passes
    forward: Work
    backward: Work


class GraphedBlocks:
    """`hidden_states` for packs of the flash kernel. Each result's backward pass must come before the next call."""

    def __init__(self, model: Model, most_tokens: int) -> None:
        self._model, self._most_tokens = model, most_tokens
        self._trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
        self._stream, self._capacity = Recorder.new_stream(model.device), Capacity(0, 0, 0, 0)
        self._by_length: dict[int, _Captured] = {}
        self.calls = 0

    def __call__(self, pack: Pack) -> Tensor:
        if not self._capacity.holds(needed := Capacity.of(pack)):
            self._begin_anew(self._capacity.grown_for(needed, self._most_tokens))
        captured = self._by_length.get(needed.tokens) or self._capture(needed.tokens)
        captured.passes.load(pack)
        self.calls += 1
        return _Replay.apply(self, captured, *self._trained)  # type: ignore[no-any-return, no-untyped-call]

    def _begin_anew(self, capacity: Capacity) -> None:
        """The longest is captured first: shorter ones fit into its memory, but it would not fit into theirs."""
        self._by_length.clear()
        head, weights = self._model.get_output_embeddings().weight, sum(map(torch.numel, self._trained))
        states = head.new_zeros((capacity.tokens, head.shape[1]))
        self._buffers = _Buffers(states, torch.zeros_like(states), self._trained[0].new_empty(weights))
        self._capacity, self._recorder = capacity, Recorder(self._stream)
        self._recorder.warm_up(self._passes(capacity.tokens).both)
        self._capture(capacity.tokens)

    def _passes(self, tokens: int) -> _Passes:
        pack = self._capacity.blank_pack(tokens, self._model.device)
        return _Passes(self._model, self._trained, pack, self._buffers)

    def _capture(self, tokens: int) -> _Captured:
        passes, capture = self._passes(tokens), self._recorder.capture
        with torch.compiler.set_stance("eager_on_recompile"):  # Tuning a new kernel would spoil the capture.
            self._by_length[tokens] = _Captured(passes, capture(passes.forward), capture(passes.backward))
        return self._by_length[tokens]


class _Replay(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, blocks: GraphedBlocks, captured: _Captured, *trained: Tensor) -> Tensor:
        ctx.blocks, ctx.call, ctx.captured, ctx.shapes = blocks, blocks.calls, captured, [one.shape for one in trained]
        captured.forward()
        return captured.passes.buffers.states.detach()

    @staticmethod
    def backward(ctx: Any, of_states: Tensor) -> tuple[Tensor | None, ...]:
        if ctx.call != ctx.blocks.calls:
            raise RuntimeError("A later forward pass has overwritten the activations of this one.")
        buffers = ctx.captured.passes.buffers
        buffers.of_states.copy_(of_states)
        ctx.captured.backward()
        parts = buffers.of_trained.split([shape.numel() for shape in ctx.shapes])
        return None, None, *map(Tensor.view, parts, ctx.shapes)
