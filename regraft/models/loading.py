"""Loads weights, into memory or, for a model that may not fit, mapped to their files. Only children import this.

transformers leaves a tensor mapped to its file if it need not change it. So a `MappedModel` is loaded in the precision
of the files, and whatever is changed all the same, such as experts that are stacked, goes to a scratch file.
"""

import os
import re
import tempfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, Literal, Self, TypeAlias

import torch
from accelerate import init_empty_weights
from peft import PeftModel
from safetensors import SafetensorError
from torch import Tensor, nn
from torch.nn.modules.module import register_module_parameter_registration_hook

from regraft.errors import InputError, first_line
from regraft.models.base import LM_HEAD, SCORE_LAYER, Base, Head, auto_class_in, needing_packages, stored_dtype
from regraft.models.dequantization import with_plain_weights
from regraft.models.multimodal import language_model, towers
from regraft.records import read_json_object
from regraft.system.environment import overridden
from regraft.system.hardware import Dtype, gpu_count

Forward = Callable[..., Any]
# Any architecture, bare or wrapped by PEFT. Both forward attributes dynamically, which no static type describes.
Model: TypeAlias = Any
POOLER = "pooler"
"""BERT's layer for classification."""
TORCH_DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


def find_blocks(module: nn.Module) -> list[nn.Module]:
    """The members of the outermost lists of modules."""
    if isinstance(module, nn.ModuleList):
        return list(dict.fromkeys(module))
    return [block for child in module.children() for block in find_blocks(child)]


def text_blocks(model: Model) -> list[nn.Module]:
    """Without those of a multimodal model's towers."""
    own = without_peft(model)
    return find_blocks(language_model(own) if towers(own) else own)


def replace_classes(modules: Iterable[nn.Module], replacement: Callable[[type], type]) -> ExitStack:
    """Until the result is closed. With `replaced_forwards`, each block would be compiled anew."""
    undo = ExitStack()
    for module in modules:
        undo.callback(setattr, module, "__class__", type(module))
        module.__class__ = replacement(type(module))
    return undo


@contextmanager
def replaced_forwards(modules: Iterable[nn.Module], replacement: Callable[[Any], Forward]) -> Iterator[None]:
    """The modules keep their classes, names and hooks, so nothing else can tell."""
    originals = {module: module.forward for module in modules}
    try:
        for module in originals:
            module.forward = replacement(module)
        yield
    finally:
        for module, original in originals.items():
            module.forward = original


def best_device() -> torch.device:
    return torch.device("cuda", torch.cuda.current_device()) if gpu_count() else torch.device("cpu")


def max_positions(model: Model) -> int | None:
    positions: int | None = getattr(model.config.get_text_config(), "max_position_embeddings", None)
    return positions if positions and positions > 0 else None


def without_peft(model: Model) -> Model:
    """The transformers model, with any LoRA layers still in it."""
    return model.get_base_model() if isinstance(model, PeftModel) else model


def token_outputs(model: Model, **inputs: Any) -> Tensor:
    """At every position: the logits, or without such a head the last states.

    A scalar head would pool. Its score stands beside the states, as often as they are wide, so that it counts as much.
    """
    if not hasattr(own := without_peft(model), SCORE_LAYER):
        output = model(**inputs)
        return output.logits if "logits" in output else output.last_hidden_state  # type: ignore[no-any-return]
    states = own.base_model(**inputs).last_hidden_state
    return torch.cat([states, own.get_submodule(SCORE_LAYER)(states).expand_as(states)], dim=-1)


def kept_in_fp32(model: Model, dtype: torch.dtype) -> set[torch.Tensor]:
    """The tensors that transformers does not round when it loads this architecture in `dtype`, such as a router's."""
    patterns = {*(model._keep_in_fp32_modules_strict or ())}
    if dtype == torch.float16:
        patterns.update(model._keep_in_fp32_modules or ())
    return {
        tensor
        for name, tensor in model.state_dict(keep_vars=True).items()
        if any(re.search(pattern.replace("*", ".*"), name.replace(".base_layer", "")) for pattern in patterns)
    }


def load_model(
    folder: Path,
    dtype: Dtype | None,
    trust_remote_code: bool = False,
    device: torch.device | Literal["auto"] | None = None,
    head: Head = LM_HEAD,
) -> Model:
    """A model in evaluation mode. A `dtype` of None keeps the precision of the files.

    The device "auto" fills the GPUs in turn, and then main memory.
    """
    if (generation := folder / "generation_config.json").is_file():
        read_json_object(generation)  # transformers would ignore a damaged one, or crash on it.
    try:
        plain = with_plain_weights(folder)
        with needing_packages(str(folder)):
            loaded: Any = auto_class_in(plain, head, trust_remote_code)[0].from_pretrained(
                plain,
                dtype=TORCH_DTYPES[dtype] if dtype else "auto",
                device_map=device,
                trust_remote_code=trust_remote_code,
                output_loading_info=True,
                **head.settings,
            )
    except (OSError, SafetensorError) as error:
        raise InputError(f"Cannot load the weights in {folder}: {first_line(error)}. Fetch them again.") from None
    model, report = loaded
    # transformers fills what is missing with random values. Many encoders lack only a layer that no pooling reads.
    zeroed = {name for name in report["missing_keys"] if name.partition(".")[0] in (POOLER, head.new_layer)}
    if missing := set(report["missing_keys"]) - zeroed:
        raise InputError(f"{folder} has no weights for {min(missing)}. Use the complete weights of {head.makes}.")
    for name in zeroed:
        model.get_parameter(name).data.zero_()
    return model.eval()


class MappedModel:
    def __init__(
        self, folder: Path, dtype: Dtype | None, trust_remote_code: bool, scratch: Path, head: Head = LM_HEAD
    ) -> None:
        """A `dtype` of None is the one that the model's config names."""
        folder = with_plain_weights(folder)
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
