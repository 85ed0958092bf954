"""Full fine-tuning at ZeRO stages 2 and 3, where DeepSpeed has the model's own parameters and shards their gradients.

Checkpoints have the tensors of any other adapter, so a run may go on at another stage or on other processes.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import torch
from deepspeed import utils as sharded
from safetensors.torch import load_file
from torch import Tensor, nn

from regraft.lora.files import ADAPTER_WEIGHTS, PREFIX, read_settings
from regraft.models.loading import MappedModel, move_buffers, text_blocks
from regraft.training.deepspeed import MOMENTS, Tensors, named_moments, set_sharded, set_steps
from regraft.training.distributed import World
from regraft.training.schedule import Plan
from regraft.training.zero3 import initialize_with_own_buffers, partition


class WholeWeights:
    """Puts an adapter of whole modules into the base, in place of the base's own weights and without PEFT's copies."""

    def __init__(self, mapped: MappedModel, adapter: Path, device: torch.device) -> None:
        self.mapped, model = mapped, mapped.model.requires_grad_(False)
        own, stored = dict(model.named_parameters(remove_duplicate=False)), load_file(adapter / ADAPTER_WEIGHTS)
        is_tied = read_settings(adapter).get("ensure_weight_tying")
        names: dict[object, list[str]] = defaultdict(list)
        for name in sorted(name for name in stored if _inner(name) in own):
            names[own[_inner(name)] if is_tied else name].append(name)
        self.names = {self._install(stored[same[0]], same): same for same in names.values()}
        """Each parameter's in the adapter: two where the head is tied."""
        self.size = sum(parameter.numel() for parameter in self.names)
        self.block_size = max(sum(weight.numel() for weight in block.parameters()) for block in text_blocks(model))
        self._probe = torch.zeros(model.get_input_embeddings().weight.shape[1], device=device, requires_grad=True)
        self._gradient = torch.zeros_like(self._probe)

    def _install(self, values: Tensor, names: list[str]) -> nn.Parameter:
        parameter = nn.Parameter(values)
        for module, _, attribute in (_inner(name).rpartition(".") for name in names):
            setattr(self.mapped.model.get_submodule(module), attribute, parameter)
        return parameter

    @contextmanager
    def under_test(self) -> Iterator[None]:
        """No process may hold a whole gradient, so paths are compared by that of a factor on the embedded tokens."""
        embedding = self.mapped.model.get_input_embeddings()
        with embedding.register_forward_hook(lambda _, __, output: output * (1 + self._probe).to(output.dtype)):
            yield

    def accumulate(self, loss: Tensor) -> None:
        self._gradient += torch.autograd.grad(loss, self._probe)[0]

    def take_gradient(self) -> Tensor:
        gradient, self._gradient = self._gradient, torch.zeros_like(self._gradient)
        return gradient


def _inner(name: str) -> str:
    return name.removeprefix(PREFIX)


class WholeModelEngine:
    """As `Engine`, but each backward pass sends its gradient to the shards, so all processes must make equally many."""

    def __init__(
        self, weights: WholeWeights, config: dict[str, Any], dtype: torch.dtype, plan: Plan, world: World
    ) -> None:
        self._names, self._mapped, self._world = weights.names, weights.mapped, world
        model, config = weights.mapped.model, _for_the_model(config, weights.block_size, dtype)
        self._is_partitioned = config["zero_optimization"]["stage"] == 3
        if self._is_partitioned:
            config = partition(weights.mapped, config, dtype, world)
        else:
            weights.mapped.fetch(model.parameters(), world.device)
            move_buffers(model, world.device)
        self._adam = torch.optim.AdamW(list(self._names), plan.lr, plan.betas, plan.eps, plan.weight_decay, fused=True)
        self._engine = initialize_with_own_buffers(model, self._adam, config)
        self._start_moments()

    def _start_moments(self) -> None:
        """Adam has no state until it has taken a step. Made now, it counts when free memory is measured."""
        tokens = torch.zeros((1, 2), dtype=torch.int64, device=self._world.device)
        self.backward(self._mapped.model(input_ids=tokens, use_cache=False)[0].float().sum() * 0)
        self.step(lr=0.0)
        set_steps(self._adam, 0)

    def release(self) -> None:
        """Whatever a pass has left gathered."""
        if self._is_partitioned:
            self._engine.empty_partition_cache()

    def backward(self, loss: Tensor) -> Tensor:
        self._engine.backward(loss * self._world.size)  # DeepSpeed averages
        self.release()
        return loss.detach()

    def step(self, lr: float) -> float:
        for group in self._adam.param_groups:
            group["lr"] = lr
        self._engine.step()
        return float(self._engine.get_global_grad_norm())

    def assign(self, weights: Tensors) -> None:
        """To the fp32 copies, which DeepSpeed has made of the rounded weights."""
        for parameter, (name, *_) in self._names.items():
            set_sharded(parameter, weights[name], self._world)

    def weights(self) -> Tensors:
        return self._gathered(sharded.safe_get_full_fp32_param)

    def moments(self) -> Tensors:
        whole = sharded.safe_get_full_optimizer_state
        return named_moments(lambda moment: self._gathered(partial(whole, optim_state_key=moment)))

    def restore_moments(self, moments: Tensors, steps: int) -> None:
        for parameter, (name, *_) in self._names.items():
            for moment in MOMENTS:
                set_sharded(parameter, moments[f"{name}.{moment}"], self._world, moment)
        set_steps(self._adam, steps)

    def _gathered(self, whole: Callable[[nn.Parameter], Any]) -> Tensors:
        """One tensor at a time. Only the first process keeps them, and on disk."""
        kept: Tensors = {}
        for parameter, names in self._names.items():
            tensor = whole(parameter)
            kept |= {name: self._mapped.spill(tensor.detach().cpu()) for name in names if self._world.is_first}
        return kept


def _for_the_model(config: dict[str, Any], block: int, dtype: torch.dtype) -> dict[str, Any]:
    """DeepSpeed's own buffers are each of some 10⁹ weights, which would hold a smaller model whole."""
    sizes = ("reduce_bucket_size", "allgather_bucket_size", "sub_group_size", "stage3_prefetch_bucket_size")
    zero = dict.fromkeys([*sizes, "stage3_max_live_parameters", "stage3_max_reuse_distance"], block + block % 2)
    return {
        "communication_data_type": "fp32",
        "data_types": {"grad_accum_dtype": "fp32"},
        **config,
        "managed_gradient_accumulation": False,
        "bf16": {"enabled": dtype == torch.bfloat16},
        # DeepSpeed can overlap stage 3's communication only if it counts the micro-batches itself.
        "zero_optimization": zero | config["zero_optimization"] | {"overlap_comm": False},
    }
