"""Loads weights. Only child processes import this."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Literal, TypeAlias

import torch
import transformers
from peft import PeftModel, get_peft_model_state_dict
from peft.tuners.lora import model as lora_model
from safetensors import SafetensorError

from regraft.config.schema import Dtype
from regraft.errors import InputError, first_line
from regraft.lora.files import tensor_shapes
from regraft.models.base import LM_HEAD, Head
from regraft.models.embeddings import grow_tables
from regraft.models.fit import misfit, require_fit
from regraft.models.machine import gpu_count
from regraft.processes.collector import overridden

# Any architecture, bare or wrapped by PEFT. Both forward attributes dynamically, which no static type describes.
Model: TypeAlias = Any

POOLER = "pooler"
"""BERT's layer for classification."""
TORCH_DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


def best_device() -> torch.device:
    return torch.device("cuda", torch.cuda.current_device()) if gpu_count() else torch.device("cpu")


def max_positions(model: Model) -> int | None:
    positions: int | None = getattr(model.config.get_text_config(), "max_position_embeddings", None)
    return positions if positions and positions > 0 else None


def without_peft(model: Model) -> Model:
    """The transformers model, with any LoRA layers still in it."""
    return model.get_base_model() if isinstance(model, PeftModel) else model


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
    try:
        loaded: Any = getattr(transformers, head.auto_class).from_pretrained(
            folder,
            dtype=TORCH_DTYPES[dtype] if dtype else "auto",
            device_map=device,
            trust_remote_code=trust_remote_code,
            output_loading_info=True,
        )
    except (OSError, SafetensorError) as error:
        raise InputError(f"Cannot load the weights in {folder}: {first_line(error)}. Fetch them again.") from None
    model, report = loaded
    # transformers fills what is missing with random values. Many encoders lack only a layer that no pooling reads.
    unread = {name for name in report["missing_keys"] if name.startswith(f"{POOLER}.")}
    if missing := set(report["missing_keys"]) - unread:
        raise InputError(f"{folder} has no weights for {min(missing)}. Use the complete weights of {head.makes}.")
    for name in unread:
        model.get_parameter(name).data.zero_()
    return model.eval()


def attach_adapter(model: Model, adapter: Path, vocabulary_size: int, trainable: bool = False) -> Model:
    grow_tables(model, vocabulary_size)
    with without_bitsandbytes(model):
        return PeftModel.from_pretrained(model, adapter, is_trainable=trainable, torch_device="cpu").eval()


@contextmanager
def without_bitsandbytes(model: Model) -> Iterator[None]:
    """PEFT imports it wherever it is installed, which takes a second or two. QLoRA's layers are put in afterwards."""
    switches = {"is_bnb_available": lambda: False, "is_bnb_4bit_available": lambda: False}
    with overridden(vars(lora_model), {} if getattr(model, "is_quantized", False) else switches):
        yield


def attach_whole_adapter(model: Model, adapter: Path, vocabulary_size: int, base_name: str) -> Model:
    """PEFT only warns about tensors that are missing or have no place, and goes on with another model."""
    stored = set(tensor_shapes(adapter))
    require_fit(model, adapter, vocabulary_size, base_name, knows_every_name=False)
    try:
        model = attach_adapter(model, adapter, vocabulary_size)
    except (RuntimeError, ValueError, KeyError) as error:
        raise misfit(adapter, base_name, " ".join(str(error).split("\n\t")[:2])) from None
    needed = set(get_peft_model_state_dict(model, save_embedding_layers=False))
    unmatched = (needed - stored) | {name for name in stored - needed if "lora_" in name}
    if unmatched:
        raise misfit(adapter, base_name, f"only one of them has {min(unmatched)}")
    return model
