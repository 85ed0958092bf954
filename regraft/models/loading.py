"""Loads weights. Only child processes import this."""

from pathlib import Path
from typing import Any, TypeAlias

import torch
from peft import PeftModel
from safetensors import SafetensorError
from transformers import AutoModelForCausalLM

from regraft.config.schema import Dtype
from regraft.errors import InputError, first_line
from regraft.models.embeddings import grow_tables

# Any architecture, bare or wrapped by PEFT. Both forward attributes dynamically, which no static type describes.
Model: TypeAlias = Any

TORCH_DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


def best_device() -> torch.device:
    return torch.device("cuda", torch.cuda.current_device()) if torch.cuda.is_available() else torch.device("cpu")


def load_model(
    folder: Path, dtype: Dtype | None, trust_remote_code: bool = False, device: torch.device | None = None
) -> Model:
    """A model in evaluation mode. A `dtype` of None keeps the precision of the files."""
    try:
        loaded: Any = AutoModelForCausalLM.from_pretrained(
            folder,
            dtype=TORCH_DTYPES[dtype] if dtype else "auto",
            device_map=device,
            trust_remote_code=trust_remote_code,
            output_loading_info=True,
        )
    except (OSError, SafetensorError) as error:
        raise InputError(f"Cannot load the weights in {folder}: {first_line(error)}. Fetch them again.") from None
    model, report = loaded
    if report["missing_keys"]:  # transformers would fill them with random values
        raise InputError(
            f"{folder} has no weights for {min(report['missing_keys'])}. Use a complete causal language model."
        )
    return model.eval()


def attach_adapter(model: Model, adapter: Path, vocabulary_size: int, trainable: bool = False) -> Model:
    grow_tables(model, vocabulary_size)
    return PeftModel.from_pretrained(model, adapter, is_trainable=trainable, torch_device="cpu").eval()
