"""Triton kernels. Only torch's GPU builds come with Triton, so the modules here are imported when first called."""

import torch

_HOPPER = 9


def are_tuned_for(device: torch.device, dtype: torch.dtype) -> bool:
    """They are tuned and tested only on an H100."""
    return dtype == torch.bfloat16 and device.type == "cuda" and torch.cuda.get_device_capability(device)[0] == _HOPPER
