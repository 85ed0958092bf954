"""The DeepSpeed engine, which averages, clips and applies the adapter's gradient and shards Adam's state."""

from collections.abc import Callable, Sequence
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

    def __init__(self, values: Sequence[torch.Tensor]) -> None:
        super().__init__()
        self.vectors = [nn.Parameter(own.clone()) for own in values]
        """One for each optimizer group."""
        for number, vector in enumerate(self.vectors):
            self.register_parameter(f"vector{number}", vector)

    def forward(self, gradients: Sequence[torch.Tensor]) -> torch.Tensor:
        """A number with these gradients, the form in which DeepSpeed accepts them. A GPU's `dot` ends at 2³¹ terms."""
        pairs = zip(self.vectors, gradients, strict=True)
        return torch.stack([(vector * gradient).sum() for vector, gradient in pairs]).sum()


class Engine:
    """Weights, gradients and moments are fp32 at every stage, whatever precision the model computes in.

    Micro-batches are summed locally and the ranks talk once a step, so they need not run equally many.
    """

    def __init__(self, trainee: Trainee, weights: Tensors, plan: Plan, world: World, lr_ratio: float = 1.0) -> None:
        self._trainee, self._adapter, self._world = trainee, trainee.adapter, world
        values, size_of_b = self._adapter.joined(weights), self._adapter.size_of_b
        has_two_rates = lr_ratio != 1 and size_of_b > 0
        self._sizes = [len(values) - size_of_b, size_of_b] if has_two_rates else [len(values)]
        self._lr_ratios = [1, lr_ratio] if has_two_rates else [1]
        module = _Weights(values.split(self._sizes))
        self._vectors = module.vectors
        groups = [{"params": [vector]} for vector in self._vectors]
        self._adam = torch.optim.AdamW(groups, plan.lr, plan.betas, plan.eps, plan.weight_decay, fused=True)
        self._engine = initialize(module, self._adam, _for_the_adapter(trainee.setup.deepspeed, len(values)))
        self._is_sharded = trainee.setup.zero > 0
        if has_two_rates and trainee.setup.zero in (1, 2):
            _start_moments(self._adam)
        self._adapter.assign(self._whole_vector())

    def backward(self, loss: torch.Tensor) -> torch.Tensor:
        """Returns the loss without its graph."""
        self._adapter.accumulate(loss)
        self._trainee.release()
        return loss.detach()

    def step(self, lr: float) -> float:
        """Applies the sum of all ranks' gradients, and returns its norm before clipping."""
        for group, ratio in zip(self._adam.param_groups, self._lr_ratios, strict=True):
            group["lr"] = lr * ratio
        gradient = self._adapter.take_gradient() * self._world.size  # DeepSpeed averages
        self._engine.backward(self._engine(gradient.split(self._sizes)))
        # Stage 0 reports no norm, but there every rank holds the whole gradient.
        norm = None if self._is_sharded else torch.linalg.vector_norm(self._joined(lambda vector: vector.grad))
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
            for vector, own in zip(self._vectors, whole.split(self._sizes), strict=True):
                if self._is_sharded:
                    sharded.safe_set_full_optimizer_state(vector, own, moment)
                else:
                    self._adam.state[vector][moment].copy_(own)
        for state in self._adam.state.values():
            state["step"].fill_(steps)

    def _whole_vector(self) -> torch.Tensor:
        return self._joined(
            sharded.safe_get_full_fp32_param if self._trainee.is_sharded else lambda vector: vector.data
        )

    def _whole(self, moment: str) -> torch.Tensor:
        if self._is_sharded:
            return self._joined(lambda vector: sharded.safe_get_full_optimizer_state(vector, moment))
        return self._joined(lambda vector: self._adam.state[vector][moment])

    def _joined(self, of_vector: Callable[[nn.Parameter], Any]) -> torch.Tensor:
        parts: list[torch.Tensor] = list(map(of_vector, self._vectors))
        return parts[0] if len(parts) == 1 else torch.cat(parts)


def _start_moments(adam: torch.optim.AdamW) -> None:
    """Stages 1 and 2 find Adam's state once, after the first group's first step, when a second group has none yet."""
    for shard in (shard for group in adam.param_groups for shard in group["params"]):
        adam.state[shard] = {"step": shard.new_zeros(()), **{moment: torch.zeros_like(shard) for moment in _MOMENTS}}


def _for_the_adapter(config: dict[str, Any], size: int) -> dict[str, Any]:
    zero = {key: value for key, value in config["zero_optimization"].items() if key != "offload_param"}
    # The default bucket takes 2 GB of each GPU, however small the adapter is.
    return config | {"zero_optimization": {"reduce_bucket_size": size, **zero}}
