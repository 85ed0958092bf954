"""The DeepSpeed engine, which averages, clips and applies the adapter's gradient and shards Adam's state."""

from typing import Any

import deepspeed
import torch
from deepspeed import utils as sharded
from deepspeed.runtime.config import DeepSpeedConfig
from pydantic import ValidationError
from torch import nn

from regraft.errors import InputError, first_line
from regraft.training.flat import FlatAdapter, Tensors
from regraft.training.plan import Plan
from regraft.training.setup import Setup
from regraft.training.world import World

_MOMENTS = ("exp_avg", "exp_avg_sq")


class _Weights(nn.Module):
    """All that DeepSpeed sees. The frozen base stays outside, so it is never cast, broadcast or saved."""

    def __init__(self, values: torch.Tensor) -> None:
        super().__init__()
        self.vector = nn.Parameter(values)

    def forward(self, gradient: torch.Tensor) -> torch.Tensor:
        """A number whose gradient is `gradient`, the form in which DeepSpeed accepts one."""
        return torch.dot(self.vector, gradient)


class Engine:
    """Weights, gradients and moments are fp32 at every stage, whatever precision the model computes in.

    Micro-batches are summed locally and the ranks talk once a step, so they need not run equally many.
    """

    def __init__(
        self, adapter: FlatAdapter, weights: Tensors, plan: Plan, config: dict[str, Any], world: World
    ) -> None:
        self._adapter, self._world = adapter, world
        module = _Weights(adapter.joined(weights))
        self._vector = module.vector
        self._adam = torch.optim.AdamW([self._vector], plan.lr, plan.betas, plan.eps, plan.weight_decay, fused=True)
        self._engine = _initialize(module, self._adam, config)
        self._is_sharded = config["zero_optimization"]["stage"] > 0
        adapter.assign(self._vector)

    def backward(self, loss: torch.Tensor) -> None:
        self._adapter.accumulate(loss)

    def step(self, lr: float) -> float:
        """Applies the sum of all ranks' gradients, and returns its norm before clipping."""
        for group in self._adam.param_groups:
            group["lr"] = lr
        self._engine.backward(self._engine(self._adapter.take_gradient() * self._world.size))  # DeepSpeed averages
        # Stage 0 reports no norm, but there every rank holds the whole gradient.
        norm = None if self._is_sharded else torch.linalg.vector_norm(self._vector.grad)
        self._engine.step()
        self._adapter.assign(self._vector)
        return float(self._engine.get_global_grad_norm() if norm is None else norm)

    def weights(self) -> Tensors:
        return self._adapter.named(self._vector)

    def moments(self) -> Tensors:
        """Every rank must call this, since it gathers the shards."""
        named = {moment: self._adapter.named(self._whole(moment)) for moment in _MOMENTS}
        return {f"{name}.{moment}": tensor for moment in _MOMENTS for name, tensor in named[moment].items()}

    def restore_moments(self, moments: Tensors, steps: int) -> None:
        self.step(lr=0.0)  # Adam has no state to overwrite until it has taken a step.
        for moment in _MOMENTS:
            suffix = f".{moment}"
            whole = self._adapter.joined({k.removesuffix(suffix): v for k, v in moments.items() if k.endswith(suffix)})
            if self._is_sharded:
                sharded.safe_set_full_optimizer_state(self._vector, whole, moment)
            else:
                self._adam.state[self._vector][moment].copy_(whole)
        for state in self._adam.state.values():
            state["step"].fill_(steps)

    def _whole(self, moment: str) -> torch.Tensor:
        whole: torch.Tensor = (
            sharded.safe_get_full_optimizer_state(self._vector, moment)
            if self._is_sharded
            else self._adam.state[self._vector][moment]
        )
        return whole


def check_config(job: Setup) -> None:
    """Has DeepSpeed read the settings, which needs neither a model nor ranks."""
    try:
        DeepSpeedConfig(job.deepspeed)
    except ValidationError as error:
        problem = error.errors()[0]
        key = ".".join(map(str, problem["loc"]))
        raise InputError(
            f"train.deepspeed: DeepSpeed refuses '{key}': {problem['msg']}. Correct or remove it."
        ) from None
    except Exception as error:  # It also refuses by assertions and errors of its own.
        raise InputError(f"train.deepspeed: DeepSpeed refuses it: {first_line(error)}. Correct that.") from None


def _initialize(module: _Weights, optimizer: torch.optim.Optimizer, config: dict[str, Any]) -> Any:
    # On a CPU DeepSpeed would compile this op for a minute, and a kill meanwhile leaves a lock that hangs the next run.
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    # The default bucket takes 2 GB of each GPU, however small the adapter is.
    zero = {"reduce_bucket_size": module.vector.numel(), **config["zero_optimization"]}
    return deepspeed.initialize(model=module, optimizer=optimizer, config=config | {"zero_optimization": zero})[0]
