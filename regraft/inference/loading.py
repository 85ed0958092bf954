"""A model in memory for inference, whose batches are halved when the GPU is too small. Only children import this."""

import logging
import os
from collections.abc import Callable
from functools import cache, cached_property, partial
from typing import Literal, TypeVar

import torch

from regraft.data.tokenize import Encoder
from regraft.errors import RegraftError
from regraft.forward.matmul import use_fast_matmul
from regraft.images.inputs import ImageInputs
from regraft.images.processors import find_processor
from regraft.inference.eval_model import SHARE, EvalModel, fits_one_gpu
from regraft.lora.apply_adapter import attach_whole_adapter
from regraft.lora.files import adapter_head, read_settings
from regraft.models.base import LM_HEAD, NO_HEAD, Head
from regraft.models.loading import (
    TORCH_DTYPES,
    MappedModel,
    Model,
    best_device,
    load_model,
    max_positions,
    without_peft,
)
from regraft.models.metadata import PromptFormat
from regraft.models.multimodal import towers
from regraft.models.quantization import quantize_onto
from regraft.models.tokenizer import declared_stop_ids, load_tokenizer
from regraft.system.folders import home
from regraft.system.hardware import Dtype, resolve_precision

log = logging.getLogger(__name__)

FORWARD_TOKENS = {"cpu": 1024, "cuda": 4096}
"""In a batch whose logits are all kept."""
Item = TypeVar("Item")
Answer = TypeVar("Answer")


def take_share() -> int:
    """Which of the processes this is. It takes the GPU of that number."""
    share = int(os.environ[SHARE])
    if torch.cuda.is_available():
        torch.cuda.set_device(share)
    return share


class LoadedModel:
    def __init__(self, eval_model: EvalModel, head: Head = LM_HEAD) -> None:
        self.eval_model = eval_model
        # An adapter that was made under a head has its place only there, whatever the model is now to do.
        own = adapter_head(read_settings(eval_model.adapter)) if eval_model.adapter else None
        self._head = own if own and own != NO_HEAD else head
        self.dtype: Dtype = resolve_precision(eval_model.dtype)
        self.tokenizer = load_tokenizer(eval_model.tokenizer_folder, eval_model.trust_remote_code)
        self._processor_for = cache(
            partial(find_processor, eval_model.folder, trust_remote_code=eval_model.trust_remote_code)
        )
        self._images = self._processor_for(self.prompt_format.vision) if self._head == LM_HEAD else None
        """That of the latest encoder, so that an image's features are those of its tokens."""

    @cached_property
    def model(self) -> Model:
        model = self._load()
        use_fast_matmul(model)
        if (first := self._images) and towers(model):
            ImageInputs(model, lambda: self._images or first)
        return model

    def _load(self) -> Model:
        eval_model, device = self.eval_model, best_device()
        if eval_model.adapter and eval_model.metadata and eval_model.metadata.quantization:
            mapped = MappedModel(eval_model.folder, self.dtype, eval_model.trust_remote_code, home("cache"), self._head)
            model = self._with_adapter(mapped.model)
            quantize_onto(device, mapped, TORCH_DTYPES[self.dtype])
            return model
        placement: torch.device | Literal["auto"] = device if fits_one_gpu(eval_model) else "auto"
        return self._with_adapter(
            load_model(eval_model.folder, self.dtype, eval_model.trust_remote_code, placement, self._head)
        )

    def _with_adapter(self, model: Model) -> Model:
        """With the LoRA layers in it, and without PEFT's own generation settings."""
        adapter, name = self.eval_model.adapter, str(self.eval_model.folder)
        return without_peft(attach_whole_adapter(model, adapter, len(self.tokenizer), name)) if adapter else model

    @property
    def prompt_format(self) -> PromptFormat:
        """Its own or, if regraft did not train it, the plainest."""
        metadata, task = self.eval_model.metadata, "chat" if self.tokenizer.chat_template else "completion"
        return metadata.prompt_format if metadata else PromptFormat(task=task)

    def encoder(self, prompt_format: PromptFormat, max_length: int, kind: type[Encoder] = Encoder) -> Encoder:
        positions = max_positions(self.model)
        encoder = self.encoder_up_to(prompt_format, min(max_length, positions or max_length), kind)
        encoder.most_positions = positions
        return encoder

    def encoder_up_to(self, prompt_format: PromptFormat, max_length: int, kind: type[Encoder] = Encoder) -> Encoder:
        """It needs no weights."""
        model = self.eval_model
        encoder = kind(self.tokenizer, prompt_format, max_length, model.new_tokens, model.tokenization)
        encoder.images = self._images = self._images and self._processor_for(prompt_format.vision)
        return encoder

    def stop_ids(self, encoder: Encoder) -> list[int]:
        metadata = self.eval_model.metadata
        return encoder.stop_ids(metadata.vocabulary.stop_ids if metadata else declared_stop_ids(self.eval_model.folder))


def within_memory(work: Callable[[list[Item]], list[Answer]], batch: list[Item]) -> list[Answer]:
    """`work(batch)`, in halves if the whole does not fit."""
    try:
        return work(batch)
    except torch.OutOfMemoryError:
        if len(batch) == 1:
            raise RegraftError(
                "Out of GPU memory on one evaluation row. Allow fewer new tokens, or use bf16 (merge.dtype, --dtype)."
            ) from None
    # Only out here has the traceback let go of the failed attempt's tensors.
    log.debug("A batch of %d rows does not fit the GPU, and is halved.", len(batch))
    middle = len(batch) // 2
    return within_memory(work, batch[:middle]) + within_memory(work, batch[middle:])
