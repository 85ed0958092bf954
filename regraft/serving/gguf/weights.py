"""A model's settings and tensors under llama.cpp's names, for the Llama, Qwen, Mistral and Gemma families."""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import gguf
import torch
from safetensors import safe_open
from torch import Tensor
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from regraft.serving.gguf.job import NotWritableError

ARCHITECTURES = {
    "llama": gguf.MODEL_ARCH.LLAMA,
    "mistral": gguf.MODEL_ARCH.LLAMA,
    "qwen2": gguf.MODEL_ARCH.QWEN2,
    "qwen3": gguf.MODEL_ARCH.QWEN3,
    "gemma": gguf.MODEL_ARCH.GEMMA,
    "gemma2": gguf.MODEL_ARCH.GEMMA2,
    "gemma3_text": gguf.MODEL_ARCH.GEMMA3,
}
_WITH_TOWERS = ("gemma3", "mistral3")
_LEFT_OUT = re.compile(r"vision_tower|multi_modal_projector|rotary_emb")
_FULL_ATTENTION_EVERY = {"gemma2": 2, "gemma3_text": 6}
_LAYERS_OF_27B = {"gemma2": 46, "gemma3_text": 62}
"""By these llama.cpp knows the models that scale their queries otherwise."""


@dataclass(frozen=True)
class Weight:
    name: str
    shape: tuple[int, ...]
    dtype: str
    """As safetensors spells it."""
    read: Callable[[], Tensor]


class Family:
    def __init__(self, whole_config: Any) -> None:
        config = self.config = (
            whole_config.get_text_config() if whole_config.model_type in _WITH_TOWERS else whole_config
        )
        if config.model_type not in ARCHITECTURES:
            raise NotWritableError(f"the architecture '{whole_config.model_type}'")
        self.architecture, self._is_gemma = ARCHITECTURES[config.model_type], config.model_type.startswith("gemma")
        self._head_width = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
        self._rope = config.rope_parameters.get("full_attention", config.rope_parameters)
        if not self._is_gemma and config.hidden_act != "silu":
            raise NotWritableError(f"the activation '{config.hidden_act}'")

    def describe(self, writer: gguf.GGUFWriter) -> None:
        config = self.config
        writer.add_vocab_size(config.vocab_size)
        writer.add_context_length(self._context_length())
        writer.add_embedding_length(config.hidden_size)
        writer.add_feed_forward_length(config.intermediate_size)
        writer.add_block_count(config.num_hidden_layers)
        writer.add_head_count(config.num_attention_heads)
        writer.add_head_count_kv(config.num_key_value_heads)
        writer.add_key_length(self._head_width)
        writer.add_value_length(self._head_width)
        writer.add_layer_norm_rms_eps(config.rms_norm_eps)
        self._describe_rope(writer)
        if config.model_type in _FULL_ATTENTION_EVERY:
            self._describe_gemmas_attention(writer)

    def weights(self, folder: Path) -> Iterator[Weight]:
        if not (files := sorted(folder.glob("model*.safetensors"))):
            raise NotWritableError("weights that are not in safetensors files")
        if self._rope["rope_type"] == "llama3":
            yield Weight("rope_freqs.weight", (self._head_width // 2,), "F32", self._rope_divisors)
        names = gguf.get_tensor_name_map(self.architecture, self.config.num_hidden_layers)
        for file in (safe_open(path, "pt") for path in files):
            for stored in filter(self._is_needed, file.keys()):
                plain = stored.removeprefix("language_model.").replace("model.language_model.", "model.")
                if not (name := names.get_name(plain, try_suffixes=(".weight", ".bias"))):
                    raise NotWritableError(f"the tensor {stored}")
                part = file.get_slice(stored)
                yield Weight(name, tuple(part.get_shape()), part.get_dtype(), partial(self._read, file, stored))

    def _is_needed(self, stored: str) -> bool:
        return not (_LEFT_OUT.search(stored) or (stored.endswith("lm_head.weight") and self.config.tie_word_embeddings))

    def _read(self, file: Any, stored: str) -> Tensor:
        tensor: Tensor = file.get_tensor(stored).float()
        if self._is_gemma and stored.endswith("norm.weight"):  # It stores how far each is from 1.
            return tensor + 1
        if self.architecture == gguf.MODEL_ARCH.LLAMA and re.search(r"\.[qk]_proj\.", stored):
            # transformers rotates a head's two halves against each other, and llama.cpp its neighbouring values.
            return torch.unflatten(tensor, 0, (-1, 2, self._head_width // 2)).transpose(1, 2).flatten(0, 2)
        return tensor

    def _context_length(self) -> int:
        """llama.cpp slides no window for Mistral and Qwen, so it is exact only within one."""
        window = None if self._is_gemma else getattr(self.config, "sliding_window", None)
        return int(min(filter(None, [self.config.max_position_embeddings, window])))

    def _describe_rope(self, writer: gguf.GGUFWriter) -> None:
        writer.add_rope_dimension_count(self._head_width)
        writer.add_rope_freq_base(float(self._rope["rope_theta"]))
        kind, usual = self._rope["rope_type"], {"type", "rope_type", "rope_theta", "factor"}
        if kind in ("linear", "yarn") and self._rope.keys() <= usual | {"original_max_position_embeddings"}:
            writer.add_rope_scaling_type(gguf.RopeScalingType(kind))
            writer.add_rope_scaling_factor(float(self._rope["factor"]))
            if original := self._rope.get("original_max_position_embeddings"):
                writer.add_rope_scaling_orig_ctx_len(original)
        elif kind not in ("default", "llama3"):
            raise NotWritableError(f"this model's '{kind}' scaling of positions")

    def _rope_divisors(self) -> Tensor:
        unscaled = float(self._rope["rope_theta"]) ** (-torch.arange(0, self._head_width, 2) / self._head_width)
        divisors: Tensor = unscaled / ROPE_INIT_FUNCTIONS["llama3"](self.config)[0]
        return divisors

    def _describe_gemmas_attention(self, writer: gguf.GGUFWriter) -> None:
        config, every = self.config, _FULL_ATTENTION_EVERY[self.config.model_type]
        is_27b = config.num_hidden_layers == _LAYERS_OF_27B[config.model_type]
        scalar = config.hidden_size // config.num_attention_heads if is_27b else self._head_width
        is_full = [number % every == every - 1 for number in range(config.num_hidden_layers)]
        if config.query_pre_attn_scalar != scalar or [one == "full_attention" for one in config.layer_types] != is_full:
            raise NotWritableError("a Gemma whose attention differs from the published models'")
        writer.add_sliding_window(config.sliding_window)
        if local := config.rope_parameters.get("sliding_attention"):
            writer.add_rope_freq_base_swa(float(local["rope_theta"]))
        if config.attn_logit_softcapping:
            writer.add_attn_logit_softcapping(config.attn_logit_softcapping)
        if config.final_logit_softcapping:
            writer.add_final_logit_softcapping(config.final_logit_softcapping)
