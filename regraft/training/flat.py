"""The adapter's hundreds of small tensors as one vector, which is what makes DeepSpeed's step cheap."""

import torch
from peft import get_peft_model_state_dict

from regraft.lora.folding import trained_part
from regraft.models.loading import Model

Tensors = dict[str, torch.Tensor]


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
        # Two names share a position where the head is tied to the input table.
        self._positions = {name: positions[t.data_ptr()] for name, t in saved.items() if t.data_ptr() in positions}
        self._weights = torch.cat([parameter.detach().reshape(-1) for parameter in self._parameters]).to(dtype)
        self._gradient = torch.zeros_like(self._weights, dtype=torch.float32)
        for parameter, view in zip(self._parameters, self._weights.split(self._sizes), strict=True):
            parameter.data = view.view_as(parameter)

    @property
    def size(self) -> int:
        return len(self._weights)

    def tensors_named(self, part: str) -> list[torch.Tensor]:
        return [self._parameters[index].data for name, index in self._positions.items() if part in name]

    def assign(self, vector: torch.Tensor) -> None:
        self._weights.copy_(vector.detach())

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
