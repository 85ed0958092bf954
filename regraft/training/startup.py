"""Has DeepSpeed check its settings and start an engine."""

from typing import Any

import deepspeed
import torch
from deepspeed.ops.op_builder import AsyncIOBuilder
from deepspeed.runtime.config import DeepSpeedConfig
from pydantic import ValidationError

from regraft.errors import InputError, first_line
from regraft.training.setup import Setup

# On a CPU DeepSpeed would compile this op for a minute, and a kill meanwhile leaves a lock that hangs the next run.
deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False


def initialize(module: torch.nn.Module, optimizer: torch.optim.Optimizer | None, config: dict[str, Any]) -> Any:
    return deepspeed.initialize(model=module, optimizer=optimizer, config=config)[0]


def check_config(job: Setup) -> None:
    """Has DeepSpeed read the settings, which needs neither a model nor ranks."""
    try:
        zero = DeepSpeedConfig(job.deepspeed).zero_config
    except ValidationError as error:
        problem = error.errors()[0]
        key = ".".join(map(str, problem["loc"]))
        raise InputError(
            f"train.deepspeed: DeepSpeed refuses '{key}': {problem['msg']}. Correct or remove it."
        ) from None
    except Exception as error:  # It also refuses by assertions and errors of its own.
        raise InputError(f"train.deepspeed: DeepSpeed refuses it: {first_line(error)}. Correct that.") from None
    uses_nvme = any(offload and offload.device == "nvme" for offload in (zero.offload_param, zero.offload_optimizer))
    if uses_nvme and not job.hosts and not AsyncIOBuilder().is_compatible():
        raise InputError("train.deepspeed: offload to nvme needs libaio's headers. Install libaio-dev or libaio-devel.")
