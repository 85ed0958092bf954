"""The DeepSpeed engine, which averages, clips and applies the adapter's gradient and shards Adam's state."""

from typing import Any

import torch
from deepspeed import utils as sharded
from torch import nn

from regraft.training.flat import Tensors
from regraft.training.plan import Plan
from regraft.training.startup import initialize
from regraft.training.trainee import Trainee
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

    def __init__(self, trainee: Trainee, weights: Tensors, plan: Plan, world: World) -> None:
        self._trainee, self._adapter, self._world = trainee, trainee.adapter, world
        module = _Weights(self._adapter.joined(weights))
        self._vector = module.vector
        self._adam = torch.optim.AdamW([self._vector], plan.lr, plan.betas, plan.eps, plan.weight_decay, fused=True)
        self._engine = initialize(module, self._adam, _for_the_adapter(trainee.setup.deepspeed, self._vector.numel()))
        self._is_sharded = trainee.setup.zero > 0
        self._adapter.assign(self._whole_vector())

    def backward(self, loss: torch.Tensor) -> torch.Tensor:
        """Returns the loss without its graph."""
        self._adapter.accumulate(loss)
        self._trainee.release()
        return loss.detach()

    def step(self, lr: float) -> float:
        """Applies the sum of all ranks' gradients, and returns its norm before clipping."""
        for group in self._adam.param_groups:
            group["lr"] = lr
        self._engine.backward(self._engine(self._adapter.take_gradient() * self._world.size))  # DeepSpeed averages
        # Stage 0 reports no norm, but there every rank holds the whole gradient.
        norm = None if self._is_sharded else torch.linalg.vector_norm(self._vector.grad)
        self._engine.step()
        self._adapter.assign(self._whole_vector())
        return float(self._engine.get_global_grad_norm() if norm is None else norm)

    def weights(self) -> Tensors:
        """Every rank must call this and `moments`, since they gather the shards."""
        return self._adapter.named(self._whole_vector())

    def moments(self) -> Tensors:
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

    def _whole_vector(self) -> torch.Tensor:
        return sharded.safe_get_full_fp32_param(self._vector) if self._trainee.is_sharded else self._vector

    def _whole(self, moment: str) -> torch.Tensor:
        whole: torch.Tensor = (
            sharded.safe_get_full_optimizer_state(self._vector, moment)
            if self._is_sharded
            else self._adam.state[self._vector][moment]
        )
        return whole


def _for_the_adapter(config: dict[str, Any], size: int) -> dict[str, Any]:
    zero = {key: value for key, value in config["zero_optimization"].items() if key != "offload_param"}
    # The default bucket takes 2 GB of each GPU, however small the adapter is.
    return config | {"zero_optimization": {"reduce_bucket_size": size, **zero}}
