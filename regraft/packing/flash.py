"""torch's variable-length flash attention, and the shapes that its kernel takes."""

import inspect
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.attention import varlen

_WIDEST_HEAD, _WIDTH_STEP = 256, 8
_GROUPS_HEADS = "enable_gqa" in inspect.signature(varlen.varlen_attn).parameters


def has_kernel(device: torch.device, dtype: torch.dtype) -> bool:
    return device.type == "cuda" and dtype != torch.float32 and torch.cuda.get_device_capability(device) >= (8, 0)


def takes_heads(query: Tensor, value: Tensor) -> bool:
    """Gemma 4's global layers have wider ones."""
    return max(query.shape[-1], value.shape[-1]) <= _WIDEST_HEAD


def attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    starts: tuple[Tensor, Tensor],
    longest: int,
    scale: float | None,
    window: tuple[int, int],
) -> Tensor:
    """`starts` are those of each row's queries and keys. `window` is how far a query sees back and ahead, or -1."""
    value_width = value.shape[-1]
    options: dict[str, Any] = {"scale": query.shape[-1] ** -0.5 if scale is None else scale, "window_size": window}
    if _GROUPS_HEADS:
        options["enable_gqa"] = True
    else:
        key, value = (part.repeat_interleave(query.shape[1] // key.shape[1], dim=1) for part in (key, value))
    query, key, value = _equally_wide(query, key, value)
    output: Any = varlen.varlen_attn(query, key, value, *starts, longest, longest, **options)
    return output if output.shape[-1] == value_width else output[..., :value_width]  # type: ignore[no-any-return]


def _equally_wide(*parts: Tensor) -> list[Tensor]:
    """The kernel has one width for all, but DeepSeek's values are narrower than its queries. Zeros change no score."""
    width = -(-max(part.shape[-1] for part in parts) // _WIDTH_STEP) * _WIDTH_STEP
    return [part if part.shape[-1] == width else functional.pad(part, (0, width - part.shape[-1])) for part in parts]
