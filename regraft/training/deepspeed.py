"""The DeepSpeed engine, which averages, clips and applies the adapter's gradient, and shards Adam's state.

It sees the adapter's hundreds of small tensors as one vector, which is what makes its step cheap.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from importlib import import_module
from typing import TYPE_CHECKING, Any

import torch
from peft import get_peft_model_state_dict
from pydantic import ValidationError
from torch import nn
from torch.nn import functional

from regraft.errors import InputError, first_line
from regraft.lora.adapter import trained_part
from regraft.models.loading import Model
from regraft.system.environment import hidden_module, overridden
from regraft.training.distributed import World
from regraft.training.engine_setup import EngineSetup
from regraft.training.schedule import Plan

with hidden_module("mlflow"):  # Only DeepSpeed's autotuner uses it, and it takes longer to import than all the rest.
    import deepspeed
    from deepspeed import utils as sharded
    from deepspeed.ops.op_builder import AsyncIOBuilder
    from deepspeed.runtime import compiler
    from deepspeed.runtime.config import DeepSpeedConfig

if TYPE_CHECKING:
    from regraft.training.trainable_model import TrainableModel

Tensors = dict[str, torch.Tensor]
# On a CPU DeepSpeed would compile this op for a minute, and a kill meanwhile leaves a lock that hangs the next run.
# Nothing else reads the table, which DeepSpeed would take a second to fill.
deepspeed.ops.__compatible_ops__ = {"deepspeed_shm_comm": False}
MOMENTS = ("exp_avg", "exp_avg_sq")


class FlatAdapter:
    """Makes the model's trainable parameters views of one vector in the compute precision, and sums their gradients.

    The model keeps its ordinary parameters, so any architecture's forward pass runs unchanged.
    """

    def __init__(self, model: Model, dtype: torch.dtype) -> None:
        trained = {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}
        self._parameters = [trained[name] for name in sorted(trained, key=_is_b)]
        self.size_of_b = sum(parameter.numel() for name, parameter in trained.items() if _is_b(name))
        """The B matrices come last, so that LoRA+ can give them an optimizer group."""
        self._sizes = [parameter.numel() for parameter in self._parameters]
        positions = {parameter.data_ptr(): index for index, parameter in enumerate(self._parameters)}
        saved = get_peft_model_state_dict(model, save_embedding_layers=False)
        # Two names share a position where the head is tied to the input embedding matrix.
        self._positions = {name: positions[t.data_ptr()] for name, t in saved.items() if t.data_ptr() in positions}
        self._weights = torch.cat([parameter.detach().reshape(-1) for parameter in self._parameters]).to(dtype)
        self._gradient = torch.zeros_like(self._weights, dtype=torch.float32)
        for parameter, view in zip(self._parameters, self._weights.split(self._sizes), strict=True):
            parameter.data = view.view_as(parameter)

    @property
    def size(self) -> int:
        return len(self._weights)

    @contextmanager
    def under_test(self) -> Iterator[None]:
        """A new adapter's B is zero, which would make A's gradient zero on any path."""
        matrices = [self._parameters[index].data for name, index in self._positions.items() if "lora_B" in name]
        originals, random = [matrix.clone() for matrix in matrices], torch.Generator(self._weights.device)
        try:
            random.manual_seed(0)
            for matrix in matrices:
                matrix.normal_(std=0.01, generator=random)
            yield
        finally:
            for matrix, original in zip(matrices, originals, strict=True):
                matrix.copy_(original)

    def assign(self, vector: torch.Tensor) -> None:
        self._weights.copy_(vector.detach())

    @contextmanager
    def holding(self, vector: torch.Tensor) -> Iterator[None]:
        """Inside, the model has these weights. So an earlier state of it needs no second model."""
        own = self._weights.clone()
        self.assign(vector)
        yield
        self.assign(own)

    def accumulate(self, loss: torch.Tensor) -> None:
        # Experts that no token chose have no gradient; they get zeros.
        gradients = torch.autograd.grad(loss, self._parameters, materialize_grads=True)
        self._gradient += torch.cat([gradient.reshape(-1) for gradient in gradients])

    def take_gradient(self) -> torch.Tensor:
        gradient, self._gradient = self._gradient, torch.zeros_like(self._gradient)
        return gradient

    def named(self, vector: torch.Tensor) -> Tensors:
        """A vector's parts on the CPU, under PEFT's tensor names."""
        parts = vector.detach().cpu().split(self._sizes)
        return {
            name: parts[index].view(self._parameters[index].shape).clone() for name, index in self._positions.items()
        }

    def joined(self, tensors: Tensors) -> torch.Tensor:
        """The inverse of `named`, in fp32 on the model's device. It leaves out an adapter's frozen part."""
        parts = {index: trained_part(tensors[name], self._parameters[index]) for name, index in self._positions.items()}
        return torch.cat([parts[index].reshape(-1) for index in range(len(self._sizes))]).to(
            self._weights.device, torch.float32
        )


def _is_b(name: str) -> bool:
    return ".lora_B." in name or ".lora_embedding_B." in name


def initialize(module: torch.nn.Module, optimizer: torch.optim.Optimizer | None, config: dict[str, Any]) -> Any:
    # ZeRO imports Muon, whose decorators load torch's whole compiler: seconds, for an optimizer that is never used.
    with overridden(vars(compiler), {"compile": lambda: lambda function: function}), suppress(ImportError):
        import_module("deepspeed.runtime.zero.muon.muon_optimizer")
    untimed = {"timers": {"throughput": {"enabled": False}}}  # The timer waits for the GPU, twice a step.
    return deepspeed.initialize(model=module, optimizer=optimizer, config=untimed | config)[0]


def set_sharded(parameter: Any, whole: torch.Tensor, world: World, moment: str | None = None) -> None:
    """Its fp32 copy, or one of its moments. Stage 3's own setter fails unless the processes divide it evenly."""
    value, key = whole.flatten(), [moment] if moment else []
    if hasattr(parameter, "ds_tensor"):
        size = -(-len(value) // world.size)
        own = value[world.rank * size :][:size]
        value = functional.pad(own, (0, size - len(own)))
        setter = sharded.safe_set_local_optimizer_state if moment else sharded.safe_set_local_fp32_param
    else:
        setter = sharded.safe_set_full_optimizer_state if moment else sharded.safe_set_full_fp32_param
    setter(parameter, value.to(world.device, torch.float32), *key)


def named_moments(gather: Callable[[str], Tensors]) -> Tensors:
    """As a checkpoint holds them. `gather` gives one moment of every tensor."""
    return {f"{name}.{moment}": tensor for moment in MOMENTS for name, tensor in gather(moment).items()}


def set_steps(adam: torch.optim.AdamW, steps: int) -> None:
    for state in adam.state.values():
        state["step"].fill_(steps)


def check_config(job: EngineSetup) -> None:
    """Has DeepSpeed read the settings, which needs neither a model nor processes."""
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


class _Weights(nn.Module):
    """All that DeepSpeed sees. The frozen base stays outside, so it is never cast, broadcast or saved."""

    def __init__(self, values: Sequence[torch.Tensor]) -> None:
        super().__init__()
        self.vectors = [nn.Parameter(own.clone()) for own in values]
        """One for each optimizer group."""
        for number, vector in enumerate(self.vectors):
            self.register_parameter(f"vector{number}", vector)

    def forward(self, gradients: Sequence[torch.Tensor]) -> torch.Tensor:
        """A number with these gradients, the form in which DeepSpeed accepts them."""
        return _WithGradients.apply(list(gradients), *self.vectors)  # type: ignore[no-any-return, no-untyped-call]


class _WithGradients(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gradients: list[torch.Tensor], *vectors: torch.Tensor) -> torch.Tensor:
        ctx.gradients = gradients
        return gradients[0].new_zeros(())

    @staticmethod
    def backward(ctx: Any, scale: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        """It lets go of them, so that autograd takes them as they are and makes no copy."""
        return None, *(gradient.mul_(scale) for gradient in vars(ctx).pop("gradients"))


class Engine:
    """Weights, gradients and moments are fp32 at every stage, whatever precision the model computes in.

    Micro-batches are summed locally and the processes talk once a step, so they need not run equally many.
    """

    def __init__(
        self, trainable: "TrainableModel", weights: Tensors, plan: Plan, world: World, lr_ratio: float = 1.0
    ) -> None:
        assert isinstance(trainable.adapter, FlatAdapter)
        self._trainable, self._adapter, self._world = trainable, trainable.adapter, world
        values, size_of_b = self._adapter.joined(weights), self._adapter.size_of_b
        has_two_rates = lr_ratio != 1 and size_of_b > 0
        self._sizes = [len(values) - size_of_b, size_of_b] if has_two_rates else [len(values)]
        self._lr_ratios = [1, lr_ratio] if has_two_rates else [1]
        module = _Weights(values.split(self._sizes))
        self._vectors = module.vectors
        groups = [{"params": [vector]} for vector in self._vectors]
        self._adam = torch.optim.AdamW(groups, plan.lr, plan.betas, plan.eps, plan.weight_decay, fused=True)
        self._engine = initialize(module, self._adam, _for_the_adapter(trainable.setup.deepspeed, len(values)))
        self._is_sharded = trainable.setup.zero > 0
        self._engine.enable_backward_allreduce = self._is_sharded or world.size > 1
        if has_two_rates and trainable.setup.zero in (1, 2):
            _start_moments(self._adam)
        self._adapter.assign(self._whole_vector())

    def backward(self, loss: torch.Tensor) -> torch.Tensor:
        """Returns the loss without its graph."""
        self._adapter.accumulate(loss)
        self._trainable.release()
        return loss.detach()

    def step(self, lr: float) -> float:
        """Applies the sum of all processes' gradients, and returns its norm before clipping."""
        for group, ratio in zip(self._adam.param_groups, self._lr_ratios, strict=True):
            group["lr"] = lr * ratio
        loss = self._engine(self._adapter.take_gradient().split(self._sizes))
        self._engine.backward(loss * self._world.size)  # DeepSpeed averages
        # Stage 0 reports no norm, but there every process holds the whole gradient.
        norm = None if self._is_sharded else torch.linalg.vector_norm(self._joined(lambda vector: vector.grad))
        self._engine.step()
        self._adapter.assign(self._whole_vector())
        return float(self._engine.get_global_grad_norm() if norm is None else norm)

    def weights(self) -> Tensors:
        """Every process must call this and `moments`, since they gather the shards."""
        return self._adapter.named(self._whole_vector())

    def moments(self) -> Tensors:
        return named_moments(lambda moment: self._adapter.named(self._whole(moment)))

    def restore_moments(self, moments: Tensors, steps: int) -> None:
        self.step(lr=0.0)  # Adam has no state to overwrite until it has taken a step.
        for moment in MOMENTS:
            suffix = f".{moment}"
            whole = self._adapter.joined({k.removesuffix(suffix): v for k, v in moments.items() if k.endswith(suffix)})
            for vector, own in zip(self._vectors, whole.split(self._sizes), strict=True):
                if self._is_sharded:
                    set_sharded(vector, own, self._world, moment)
                else:
                    self._adam.state[vector][moment].copy_(own)
        set_steps(self._adam, steps)

    def _whole_vector(self) -> torch.Tensor:
        return self._joined(
            sharded.safe_get_full_fp32_param if self._trainable.is_sharded else lambda vector: vector.data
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
        adam.state[shard] = {"step": shard.new_zeros(()), **{moment: torch.zeros_like(shard) for moment in MOMENTS}}


def _for_the_adapter(config: dict[str, Any], size: int) -> dict[str, Any]:
    zero = {key: value for key, value in config["zero_optimization"].items() if key != "offload_param"}
    # The default bucket takes 2 GB of each GPU, however small the adapter is.
    return config | {"zero_optimization": {"reduce_bucket_size": size, **zero}}
