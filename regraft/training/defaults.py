"""What "auto" means for the epochs and the learning rate. docs/performance.md compares them with other values."""

import math
from dataclasses import dataclass

from regraft.config.schema import LoraConfig

# The usual LoRA rates, 1e-3 for a width of 576 and 2e-4 for 4,096, joined by a power law.
_NARROW_WIDTH, _NARROW_LR, _LR_EXPONENT = 576, 1e-3, 0.82
_LR_SHARE_WITHOUT_LORA = 0.1


@dataclass(frozen=True)
class Defaults:
    wanted_steps: int
    most_epochs: int
    lr_share: float

    def epochs(self, steps_per_epoch: int) -> int:
        return min(self.most_epochs, math.ceil(self.wanted_steps / steps_per_epoch))

    def lr(self, width: int | None, lora: LoraConfig) -> float:
        share = self.lr_share * (_LR_SHARE_WITHOUT_LORA if lora.whole_modules == "all" else 1)
        return float(f"{share * _NARROW_LR * min(1, _NARROW_WIDTH / (width or 1)) ** _LR_EXPONENT:.2g}")
