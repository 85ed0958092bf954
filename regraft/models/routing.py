"""Repeats one pass's choices of experts in another pass.

When two experts score nearly alike, rounding decides between them, and the logits then differ by far more than
rounding. Comparing two passes with the same choices tells that apart from a fault in the weights.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode


class Routing(TorchFunctionMode):
    """Inside, it notes what each top-k selection picks. Given an earlier pass's `choices`, it picks those instead."""

    def __init__(self, choices: Sequence[Tensor] = ()) -> None:
        super().__init__()
        self.choices: list[Tensor] = []
        self._imposed, self._changed = iter(choices), 0

    @property
    def changed_share(self) -> float:
        """Of the imposed choices, those that this pass would not have made."""
        return self._changed / max(1, sum(map(Tensor.numel, self.choices)))

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        if func not in (torch.topk, Tensor.topk):
            return result
        self.choices.append(result.indices.cpu())
        imposed = next(self._imposed, None)
        if imposed is None or imposed.shape != result.indices.shape:
            return result
        scores, dim = args[0], args[2] if len(args) > 2 else (kwargs or {}).get("dim", -1)
        imposed = imposed.to(scores.device)
        is_own = torch.zeros_like(scores, dtype=torch.bool).scatter_(dim, result.indices, True)
        self._changed += int((~is_own.gather(dim, imposed)).sum())
        return type(result)((scores.gather(dim, imposed), imposed))
