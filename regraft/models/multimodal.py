"""A multimodal base: its class, its language model, its image encoder and projector, and its processor's files.

It is loaded as its own class, so that adapters have the names that servers bind and the merged model is whole.
"""

import inspect
import re
import shutil
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

import transformers

PROCESSOR_FILES = "*processor_config.json"
_PROJECTORS = re.compile(r"(.*\.)?(connector|multi_modal_projector|merger|deepstack_merger_list\.\d+)")
_FOR_TEXT, _MULTIMODAL = "AutoModelForCausalLM", "AutoModelForImageTextToText"


def auto_class_for(config: Any, wanted: str, keeps_towers: bool = True) -> Any:
    """For some multimodal models, transformers' class for text is only the language model inside."""
    has_class_for_text = type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
    is_whole = wanted == _FOR_TEXT and (keeps_towers or not has_class_for_text) and writes_without_images(config)
    return getattr(transformers, _MULTIMODAL if is_whole else wanted)


def writes_without_images(config: Any) -> bool:
    """Whether it is a multimodal model that can. A captioning model cannot."""
    if type(config) not in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING:
        return False
    own: Any = transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING[type(config)]
    images = inspect.signature(own.forward).parameters.get("pixel_values")
    needs_images = images is not None and images.default is images.empty
    return own.__name__.endswith(("ForConditionalGeneration", "ForCausalLM")) and not needs_images


def language_model(model: Any) -> Any:
    """The part that reads text, without the head. For a model without PEFT's wrapper."""
    is_composite = model.config.get_text_config() is not model.config
    inner = model.get_decoder() if is_composite else model.base_model
    has_head = isinstance(inner, transformers.GenerationMixin)  # Llama 4 names neither part as the others do.
    return inner.model if has_head else inner


def towers(model: Any) -> list[str]:
    """The outermost modules that text does not pass through, such as an image encoder and its projector."""
    if model.config.get_text_config() is model.config:
        return []
    for_text = language_model(model), model.get_input_embeddings(), model.get_output_embeddings()

    def outside(module: Any, prefix: str) -> list[str]:
        if any(module is part for part in for_text):
            return []
        if not any(inner is part for inner in module.modules() for part in for_text):
            return [prefix.removesuffix(".")]
        return [name for own, child in module.named_children() for name in outside(child, f"{prefix}{own}.")]

    return outside(model, "")


def image_parts(model: Any) -> dict[str, list[str]]:
    """The outermost modules of the towers' "projector" and of their "encoder". Qwen's encoder holds its projector."""

    def divided(name: str) -> Iterator[str]:
        module = model.get_submodule(name)
        if _PROJECTORS.fullmatch(name) or not any(
            _PROJECTORS.fullmatch(one) for one, _ in module.named_modules(prefix=name)
        ):
            yield name
        else:
            yield from (one for child, _ in module.named_children() for one in divided(f"{name}.{child}"))

    names = [name for tower in towers(model) for name in divided(tower)]
    projectors = list(filter(_PROJECTORS.fullmatch, names))
    return {"projector": projectors, "encoder": [name for name in names if name not in projectors]}


def frozen_towers(model: Any, adapted: Collection[str] = ()) -> list[str]:
    """`adapted` are among the `image_parts`."""
    if not adapted:
        return towers(model)
    return [name for part, names in image_parts(model).items() if part not in adapted for name in names]


def text_modules(model: Any, and_parts: Collection[str] = ()) -> dict[str, Any]:
    """By name, all but the towers'."""
    left_out = tuple(f"{name}." for name in frozen_towers(model, and_parts))
    return {name: module for name, module in model.named_modules() if not f"{name}.".startswith(left_out)}


def copy_processor(source: Path, out: Path) -> None:
    """Its chat template is saved with the tokenizer."""
    for path in source.glob(PROCESSOR_FILES):
        shutil.copyfile(path, out / path.name)
