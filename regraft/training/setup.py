"""How this machine carries a plan out. These settings change speed, never the experiment."""

from typing import Any, Literal

from regraft.config.schema import TrainConfig
from regraft.errors import InputError
from regraft.records import Record
from regraft.training.deepspeed_config import deepspeed_config
from regraft.training.plan import Plan

Device = Literal["cpu", "cuda"]

# Attention over a pack costs the square of its length, which a CPU feels much sooner.
_MICRO_BATCH_TOKENS = {"cpu": 512, "cuda": 4096}


class Setup(Record):
    device: Device
    ranks: int
    micro_batch_tokens: int
    fast_path: bool
    deepspeed: dict[str, Any]
    save_every: int
    save_every_minutes: float
    keep_checkpoints: int

    @property
    def zero(self) -> int:
        return int(self.deepspeed["zero_optimization"]["stage"])


def make_setup(train: TrainConfig, plan: Plan) -> Setup:
    gpus = _gpu_count()
    device: Device = "cuda" if gpus else "cpu"
    ranks = (gpus or 1) if train.ranks == "auto" else train.ranks
    if 0 < gpus < ranks:
        raise InputError(f"train.ranks is {ranks}, but the number of visible GPUs is {gpus}. Lower it, or use auto.")
    return Setup(
        device=device,
        ranks=ranks,
        micro_batch_tokens=_MICRO_BATCH_TOKENS[device]
        if train.micro_batch_tokens == "auto"
        else train.micro_batch_tokens,
        fast_path=train.fast_path,
        deepspeed=deepspeed_config(train, plan, ranks),
        save_every=train.save_every,
        save_every_minutes=train.save_every_minutes,
        keep_checkpoints=train.keep_checkpoints,
    )


def _gpu_count() -> int:
    import torch  # Imported late: it takes seconds, and a config error should not wait for it.

    return torch.cuda.device_count()  # asks the driver's management library, so it holds no GPU memory
