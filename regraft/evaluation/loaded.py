"""A contestant in memory. Only child processes import this."""

import os
from functools import cached_property
from typing import Literal

import torch

from regraft.config.schema import Dtype
from regraft.data.encoding import Encoder
from regraft.evaluation.contestant import Contestant
from regraft.evaluation.placement import SHARE, fits_one_gpu
from regraft.home import home
from regraft.lora.files import adapter_head, read_settings
from regraft.models.base import LM_HEAD, NO_HEAD, Head
from regraft.models.card import PromptFormat
from regraft.models.loading import (
    TORCH_DTYPES,
    Model,
    attach_whole_adapter,
    best_device,
    load_model,
    max_positions,
    without_peft,
)
from regraft.models.machine import resolve_precision
from regraft.models.mapped import MappedModel
from regraft.models.products import use_quick_products
from regraft.models.quantized import quantize_onto
from regraft.models.tokenizer import declared_stop_ids, load_tokenizer


def take_share() -> int:
    """Which of the processes this is. It takes the GPU of that number."""
    share = int(os.environ[SHARE])
    if torch.cuda.is_available():
        torch.cuda.set_device(share)
    return share


class LoadedModel:
    def __init__(self, contestant: Contestant, head: Head = LM_HEAD) -> None:
        self.contestant = contestant
        # An adapter that was made under a head has its place only there, whatever the model is now to do.
        own = adapter_head(read_settings(contestant.adapter)) if contestant.adapter else None
        self._head = own if own and own != NO_HEAD else head
        self.dtype: Dtype = resolve_precision(contestant.dtype)
        self.tokenizer = load_tokenizer(contestant.tokenizer_folder, contestant.trust_remote_code)

    @cached_property
    def model(self) -> Model:
        model = self._load()
        use_quick_products(model)
        return model

    def _load(self) -> Model:
        contestant, device = self.contestant, best_device()
        if contestant.adapter and contestant.card and contestant.card.quantization:
            mapped = MappedModel(contestant.folder, self.dtype, contestant.trust_remote_code, home("cache"), self._head)
            model = self._with_adapter(mapped.model)
            quantize_onto(device, mapped, TORCH_DTYPES[self.dtype])
            return model
        placement: torch.device | Literal["auto"] = device if fits_one_gpu(contestant) else "auto"
        return self._with_adapter(
            load_model(contestant.folder, self.dtype, contestant.trust_remote_code, placement, self._head)
        )

    def _with_adapter(self, model: Model) -> Model:
        """With the LoRA layers in it, and without PEFT's own generation settings."""
        adapter, name = self.contestant.adapter, str(self.contestant.folder)
        return without_peft(attach_whole_adapter(model, adapter, len(self.tokenizer), name)) if adapter else model

    def encoder(self, prompt_format: PromptFormat, max_length: int) -> Encoder:
        max_length = min(max_length, max_positions(self.model) or max_length)
        return Encoder(self.tokenizer, prompt_format, max_length, self.contestant.new_tokens)

    def stop_ids(self, encoder: Encoder) -> list[int]:
        card = self.contestant.card
        return encoder.stop_ids(card.vocabulary.stop_ids if card else declared_stop_ids(self.contestant.folder))
