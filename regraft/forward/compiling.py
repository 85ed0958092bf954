"""Compiles each block, once for all blocks and all lengths, when the run is long enough to repay that."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from peft.tuners import lora
from torch._dynamo.exc import FailOnRecompileLimitHit
from torch._inductor import config as inductor_settings
from torch._inductor.runtime.cache_dir_utils import default_cache_dir
from torch.fx.experimental import _config as shape_settings

from regraft.forward.losses import LossWithGradient
from regraft.models.loading import Model, replace_classes, replaced_forwards, text_blocks
from regraft.system.environment import overridden

_CACHE_VARIABLE = "TORCHINDUCTOR_CACHE_DIR"
# The arithmetic after which compiling should have paid for itself: a minute or two of a recent GPU.
_BREAK_EVEN_FLOPS = 2e16
_FLOPS_PER_FROZEN_WEIGHT = 4


def is_worth_compiling(weights: int, tokens: float, device_type: str) -> bool:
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
        overridden(os.environ, {} if is_chosen else {_CACHE_VARIABLE: str(cache)}),
        # Otherwise the first block, whose input needs no gradient, and sizes that happen to be equal compile again.
        model.get_input_embeddings().register_forward_hook(lambda _, __, output: output.requires_grad_().clone()),
        shape_settings.patch(use_duck_shape=False),  # type: ignore[attr-defined]
        replace_classes(
            (one for one in model.modules() if type(one) is lora.ParamWrapper), lambda _: _TraceableExperts
        ),
        replaced_forwards(text_blocks(model), lambda block: torch.compile(block.forward, dynamic=True)),
    ):
        yield


def compiled_loss(kernel: LossWithGradient) -> LossWithGradient:
    def for_one_vocabulary(logits: torch.Tensor, targets: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        torch._dynamo.mark_static(logits, 1)  # Only rows of a known width are read in whole vectors.
        return kernel(logits, targets)

    # The start-up check's few rows would have the compiler split each row's sum, and read the logits once more.
    unsplit = inductor_settings.patch(split_reductions=False)
    return unsplit(torch.compile(for_one_vocabulary, dynamic=True))  # type: ignore[no-any-return]


def compiled_fallback_reason(test: Callable[[], str | None]) -> str | None:
    """The test's own, or that compiling never ends. Past a limit, torch would silently leave the rest uncompiled."""
    try:
        with torch._dynamo.config.patch(fail_on_recompile_limit_hit=True):
            if fallback_reason := test():
                return fallback_reason
        with torch.compiler.set_stance("fail_on_recompile"):
            return test()
    except (FailOnRecompileLimitHit, RuntimeError) as error:
        if isinstance(error, FailOnRecompileLimitHit) or "fail_on_recompile" in str(error):
            return "this model's blocks are compiled again and again"
        raise


class _TraceableExperts(lora.ParamWrapper):
    """LoRA on stacked experts. PEFT gives them a new class in each pass, and each class would be compiled anew."""

    def forward(self, x: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        adapted: dict[str, torch.Tensor] = {}
        layer: Any = self
        while hasattr(layer, "parameter_name"):  # one around the other, for each of the experts' matrices
            adapted[layer.parameter_name] = layer.get_param() + layer.get_delta_weight("default")
            layer = layer.base_layer
        return torch.func.functional_call(layer, adapted, (x, *args), kwargs)
