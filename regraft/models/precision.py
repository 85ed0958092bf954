"""The precision that suits this machine."""

from regraft.config.schema import Precision


def best_precision() -> Precision:
    """This may open the GPU, so it is not for the flow's own process."""
    import torch

    return "bf16" if torch.cuda.is_available() and torch.cuda.is_bf16_supported(including_emulation=False) else "fp32"
