"""A model that may be larger than memory: its weights stay in files until a part of it is needed.

transformers leaves a tensor mapped to its file if it need not change it. So the model is loaded in the precision of
the files, and whatever is changed all the same, such as experts that are stacked, goes to a scratch file.
"""

import os
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Self

import torch
from accelerate import init_empty_weights
from torch import Tensor, nn
from torch.nn.modules.module import register_module_parameter_registration_hook

from regraft.config.schema import Dtype
from regraft.models.base import LM_HEAD, Base, Head
from regraft.models.blocks import Forward, find_blocks, replaced_forwards
from regraft.models.loading import TORCH_DTYPES, Model, kept_in_fp32, load_model
from regraft.models.weight_files import stored_dtype
from regraft.processes.collector import overridden


class MappedModel:
    def __init__(
        self, folder: Path, dtype: Dtype | None, trust_remote_code: bool, scratch: Path, head: Head = LM_HEAD
    ) -> None:
        """A `dtype` of None is the one that the model's config names."""
        self._scratch, stored = scratch, dtype and (stored_dtype(folder) or "fp32")
        one_at_a_time = overridden(os.environ, {"HF_DEACTIVATE_ASYNC_LOAD": "1"})
        with one_at_a_time, register_module_parameter_registration_hook(self._spill_if_copied):
            self.model: Model = load_model(folder, stored, trust_remote_code, head=head)
        self._dtype = TORCH_DTYPES[dtype] if dtype else self.model.dtype
        # An architecture may also create a weight in fp32, and transformers then leaves it so.
        made_in_fp32 = {
            weight for weight in self.model.parameters() if weight.dtype == torch.float32 != self.model.dtype
        }
        self._always_fp32 = kept_in_fp32(self.model, self._dtype) | made_in_fp32
        if stored != dtype:
            _rebuild_constants(self.model, self._dtype, self._always_fp32)

    @classmethod
    def of(cls, base: Base, dtype: Dtype | None, scratch: Path) -> Self:
        return cls(base.folder, dtype, base.trust_remote_code, scratch, base.head)

    def fetch(self, parameters: Iterable[nn.Parameter], device: torch.device | None = None) -> None:
        """Brings parameters into memory, in the precision that was asked for."""
        for parameter in parameters:
            dtype = torch.float32 if parameter in self._always_fp32 else self._dtype
            parameter.data = parameter.data.to(device, dtype if parameter.is_floating_point() else None)

    def fetch_all_but_blocks(self, device: torch.device | None = None) -> None:
        """The blocks' vectors come too: they are small, and an adapter may overwrite them."""
        large = {weight for block in find_blocks(self.model) for weight in block.parameters() if weight.ndim > 1}
        self.fetch((weight for weight in self.model.parameters() if weight not in large), device)
        move_buffers(self.model, device)

    @contextmanager
    def streaming(self, device: torch.device | None = None) -> Iterator[None]:
        """Inside, the model can be run, with one block in memory at a time."""

        def streamed(block: nn.Module) -> Forward:
            def forward(*inputs: Any, **options: Any) -> Any:
                on_disk = {parameter: parameter.data for parameter in block.parameters()}
                self.fetch(on_disk, device)
                output = own_forward(*inputs, **options)
                for parameter, data in on_disk.items():
                    parameter.data = data
                return output

            own_forward = block.forward
            return forward

        self.fetch_all_but_blocks(device)
        with replaced_forwards(find_blocks(self.model), streamed):
            yield

    def spill(self, tensor: Tensor) -> Tensor:
        """The same values, mapped from a file without a name, which no kill can leave behind."""
        if not tensor.numel():
            return tensor
        with tempfile.NamedTemporaryFile(dir=self._scratch, prefix=".regraft-") as file:
            file.write(tensor.reshape(-1).view(torch.uint8).numpy().data)
            file.flush()
            return torch.from_file(file.name, False, tensor.numel(), dtype=tensor.dtype).view(tensor.shape)

    def _spill_if_copied(self, _: nn.Module, __: str, parameter: nn.Parameter) -> None:
        if parameter.is_cpu and parameter.ndim > 1 and parameter.untyped_storage().resizable():
            parameter.data = self.spill(parameter.data)


def move_buffers(model: Model, device: torch.device | None) -> None:
    for buffer in model.buffers():
        buffer.data = buffer.data.to(device)


def _rebuild_constants(model: Model, dtype: torch.dtype, always_fp32: set[Tensor]) -> None:
    """Buffers that are in no file, such as Gemma's embedding scale, were computed in the precision of the files."""
    with init_empty_weights(include_buffers=False):
        twin = type(model)._from_config(model.config, dtype=dtype)
    stored = model.state_dict().keys()
    for name, buffer in model.named_buffers():
        wanted = twin.get_buffer(name)
        stored_as = torch.float32 if buffer in always_fp32 else wanted.dtype
        buffer.data = buffer.data.to(stored_as) if name in stored else wanted.data
