"""Compiles each block, once for all blocks and all lengths, when the run is long enough to repay that."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

import torch
from torch._inductor.runtime.cache_dir_utils import default_cache_dir
from torch.fx.experimental import _config as shape_settings

from regraft.models.blocks import find_blocks, replaced_forwards
from regraft.models.loading import Model

_CACHE_VARIABLE = "TORCHINDUCTOR_CACHE_DIR"
# The arithmetic after which compiling should have paid for itself: a minute or two of a recent GPU.
_BREAK_EVEN_FLOPS = 2e16
_FLOPS_PER_FROZEN_WEIGHT = 4


def repays_compiling(weights: int, tokens: float, device_type: str) -> bool:
    """By arithmetic and not by the clock, so that a resumed run decides as an unbroken one does.

    A CPU spends its time in the matrix products, which compiling leaves as they are.
    """
    return device_type == "cuda" and _FLOPS_PER_FROZEN_WEIGHT * weights * tokens > _BREAK_EVEN_FLOPS


@contextmanager
def compiled_blocks(model: Model, cache: Path) -> Iterator[None]:
    # torch writes its default into the environment, so that value is not the user's choice.
    is_chosen = os.environ.get(_CACHE_VARIABLE, default_cache_dir()) != default_cache_dir()
    if not is_chosen:
        cache.mkdir(parents=True, exist_ok=True)
        cache.touch()  # A cache entry's age counts from its last use.
    with (
        mock.patch.dict(os.environ, {} if is_chosen else {_CACHE_VARIABLE: str(cache)}),
        # Otherwise the first block, whose input needs no gradient, and sizes that happen to be equal compile again.
        model.get_input_embeddings().register_forward_hook(lambda _, __, output: output.requires_grad_().clone()),
        shape_settings.patch(use_duck_shape=False),  # type: ignore[attr-defined]
        replaced_forwards(find_blocks(model), lambda block: torch.compile(block.forward, dynamic=True)),
    ):
        yield
