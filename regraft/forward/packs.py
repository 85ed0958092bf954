"""Runs an unchanged transformers model on a pack, by giving it another attention function."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from transformers import AttentionInterface

from regraft.data.tokenize import UNTRAINED, Example
from regraft.forward.attention import AttentionLayout, Bidirectional, OnDevice, UnpackableError, lay_out
from regraft.forward.image_attention import WholeImages
from regraft.forward.packing import PrefixTree, Row, build_prefix_tree
from regraft.forward.scores import Scoring
from regraft.images.inputs import image_inputs_of
from regraft.models.loading import Forward, Model, replaced_forwards, text_blocks, without_peft
from regraft.models.multimodal import language_model

_NAME = "regraft_packed"
_TEMPERATURE = "attn_temperature_tuning"


@dataclass(frozen=True)
class Pack(OnDevice):
    input_ids: Tensor
    positions: Tensor
    layout: AttentionLayout
    predicting: Tensor | None = None
    """The only places whose last states are read, each once."""

    @classmethod
    def of(cls, tree: PrefixTree, model: Model, bidirectional: bool = False) -> "Pack":
        positions = tree.positions + (first_position(model) if bidirectional else 0)
        tensors = torch.from_numpy(tree.input_ids)[None], torch.from_numpy(positions)[None]
        if bidirectional:
            return cls(*tensors, Bidirectional.of(tree, model.device, model.dtype))
        layout = lay_out(tree, model.device, model.dtype, suits_kernel=not changes_scores(model))
        if (images := image_inputs_of(model)) and images.processor.attends_both_ways:
            # Also without an image, or the blocks would compile anew after the start-up check, whose rows are text.
            layout = WholeImages.of(tree, layout)
        return cls(*tensors, layout)

    @property
    def inputs(self) -> dict[str, Any]:
        return {"input_ids": self.input_ids, "position_ids": self.positions, "pack": self, "use_cache": False}


def changes_scores(model: Model) -> bool:
    config = model.config.get_text_config()
    return bool(getattr(config, "attn_logit_softcapping", None)) or config.model_type == "gpt_oss"


@dataclass(frozen=True)
class LabelledPack(OnDevice):
    pack: Pack
    places: Tensor
    """Where each label is predicted, example after example. A shared place appears once for each."""
    targets: Tensor

    @classmethod
    def of(cls, examples: Sequence[Example], model: Model, share: bool = True, multiple: int = 1) -> "LabelledPack":
        tree = build_prefix_tree(list(map(context_of, examples)), share)
        targets = np.concatenate(
            [example.labels[1 : len(path) + 1] for example, path in zip(examples, tree.paths, strict=True)]
        )
        labelled = targets != UNTRAINED
        places = torch.from_numpy(np.concatenate(tree.paths)[labelled])
        pack = replace(Pack.of(tree.padded(multiple), model), predicting=places.unique())
        return cls(pack, places, torch.from_numpy(targets[labelled])).to(model.device)


def first_position(model: Model) -> int:
    """RoBERTa and its kin count on from the padding token's id."""
    table = getattr(getattr(without_peft(model), "embeddings", None), "position_embeddings", None)
    padding = getattr(table, "padding_idx", None)
    return 0 if padding is None else int(padding) + 1


def context_of(example: Example) -> Row:
    """The tokens before the last label. Nothing is predicted from any later one."""
    labelled = (at for at in range(len(example) - 1, 0, -1) if example.labels[at] != UNTRAINED)
    return example.input_ids[: next(labelled, 1)]


def hidden_states(model: Model, inputs: dict[str, Any]) -> Tensor:
    """As [tokens, width]."""
    own = without_peft(model)
    # For padded rows with images, some families make their masks outside the language model.
    body = own.base_model if "pack" not in inputs and image_inputs_of(own) else language_model(own)
    hidden: Tensor = body(**inputs).last_hidden_state.flatten(0, 1)
    return hidden


def skipping_unlabelled(model: Model) -> AbstractContextManager[None]:
    """Inside, the last block's MLP runs only where a label is predicted. Nothing reads its output anywhere else."""

    def skipping(block: Any) -> Forward:
        def forward(*inputs: Any, **options: Any) -> Any:
            if (places := getattr(options.get("pack"), "predicting", None)) is None:
                return own(*inputs, **options)
            with replaced_forwards([block.mlp], lambda mlp: partial(_only_at, places, mlp.forward)):
                return own(*inputs, **options)

        own = block.forward
        return forward

    return replaced_forwards([last for last in text_blocks(model)[-1:] if _has_dense_mlp(last)], skipping)


def _has_dense_mlp(block: nn.Module) -> bool:
    return type(getattr(block, "mlp", None)).__name__.endswith("MLP") and not hasattr(block.mlp, "experts")


def _only_at(places: Tensor, mlp: Forward, states: Tensor) -> Tensor:
    output = mlp(states.index_select(1, places))
    return torch.zeros_like(states, dtype=output.dtype).index_copy(1, places, output)


@contextmanager
def taking_packs(model: Model) -> Iterator[None]:
    """Inside, the model takes nothing else. With activation checkpointing, the backward pass belongs inside too."""
    config = model.config.get_text_config()
    own, config._attn_implementation = config._attn_implementation, _NAME
    # Llama 4 would scale its queries by their place in the pack, so `_attention` does it by their place in the row.
    tuned = (
        [one for one in model.modules() if getattr(one, _TEMPERATURE, 0)] if getattr(config, _TEMPERATURE, 0) else []
    )
    try:
        for layer in tuned:
            setattr(layer, _TEMPERATURE, False)
        yield
    finally:
        config._attn_implementation = own
        for layer in tuned:
            setattr(layer, _TEMPERATURE, True)


def _attention(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: Tensor | None, **options: Any
) -> tuple[Tensor, None]:
    """transformers builds no mask for a function that it does not know, and passes extra inputs on to it."""
    if options.get("position_bias") is not None:
        raise UnpackableError("has a bias")
    if attention_mask is not None or "pack" not in options:
        raise UnpackableError("masks its attention in a way of its own")
    pack, query = options["pack"], query[0].transpose(0, 1)
    if hasattr(module, _TEMPERATURE) and getattr(module.config, _TEMPERATURE) and not module.use_rope:
        query = _with_temperature(query, pack.positions[0], module.config)
    scoring = Scoring(
        options.get("scaling"),
        options.get("sliding_window"),
        _chunk(module),
        options.get("softcap"),
        options.get("s_aux"),
    )
    return pack.layout.attend(query, key[0].transpose(0, 1), value[0].transpose(0, 1), scoring)[None], None


def _with_temperature(query: Tensor, positions: Tensor, config: Any) -> Tensor:
    factors = 1 + config.attn_scale * ((positions + 1) // config.floor_scale).float().log1p()
    scaled: Tensor = (query * factors[:, None, None]).to(query.dtype)
    return scaled


def _chunk(module: Any) -> int | None:
    """Llama 4 has chunks in its layers with rotary positions. Their number would have each block compiled anew."""
    return getattr(module.config, "attention_chunk_size", None) if getattr(module, "use_rope", False) else None


AttentionInterface.register(_NAME, _attention)
