"""What a model's image encoder and projector make of an image. As far as they are frozen, that is computed once.

It is kept under a digest of their very weights, so a base, its merged model and the champion share it.
"""

import hashlib
import inspect
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cached_property, partial
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from regraft.images.cache import FeatureCache, Tensors
from regraft.images.files import is_held
from regraft.images.processors import ImageProcessor
from regraft.models.loading import Model, find_blocks, replaced_forwards
from regraft.models.multimodal import image_parts
from regraft.records import digest
from regraft.system.silence import still_working


class ImageEncoder:
    def __init__(self, model: Model, in_training: bool) -> None:
        """`model` is without PEFT's wrapper. In training, whatever asks for a gradient is taken to change."""
        self._model, self._cache, self._is_on_trial = model, FeatureCache(), False
        parts = {name: list(map(model.get_submodule, own)) for name, own in image_parts(model).items()}
        self._encoder, self._projectors = parts["encoder"], parts["projector"]
        self._trains_encoder, self._trains_projector = (
            in_training and any(weight.requires_grad for weight in _weights(own))
            for own in (self._encoder, self._projectors)
        )
        self._blocks = [block for part in self._encoder for block in find_blocks(part)]

    def features(self, key: int, processor: ImageProcessor) -> Tensor:
        """[tokens, layers, width]. Qwen3-VL has further layers, which it adds after its first blocks."""
        if self._is_on_trial:
            return self._run(key, processor)
        if self._trains_encoder:  # An image's activations would be many times its row's.
            with replaced_forwards(self._blocks, lambda block: partial(checkpoint, block.forward, use_reentrant=False)):
                return self._run(key, processor)
        if self._trains_projector:
            return self._projected(self._cached(key, processor, self._projector_inputs), key, processor)
        return self._cached(key, processor, lambda *image: [self._run(*image)])[0]

    @contextmanager
    def on_trial(self) -> Iterator[None]:
        """Inside, nothing is cached and the encoder's blocks are skipped. That still shows where features go."""
        self._is_on_trial = True
        try:
            with self._without_blocks():
                yield
        finally:
            self._is_on_trial = False

    def _cached(
        self, key: int, processor: ImageProcessor, compute: Callable[[int, ImageProcessor], Tensors]
    ) -> Tensors:
        @torch.inference_mode(False)  # What sampling has encoded, training uses next.
        @torch.no_grad()
        def computed() -> Tensors:
            still_working()
            return compute(key, processor)

        name = f"{digest(self._identity, processor.identity)[:16]}-{key:x}"
        return self._cache.get(name, computed, may_store=self._identity is not None and not is_held(key))

    def _run(self, key: int, processor: ImageProcessor) -> Tensor:
        """One image at a time, so that its numbers do not depend on its neighbours."""
        encode = self._model.base_model.get_image_features
        wanted, device = inspect.signature(encode).parameters, self._model.device
        pixels = {name: one.to(device) for name, one in processor.pixels(key).items() if name in wanted}
        output = encode(**pixels | {"pixel_values": pixels["pixel_values"].to(self._model.dtype)}, return_dict=True)
        layers = [output.pooler_output, *(getattr(output, "deepstack_features", None) or ())]
        return torch.stack(list(map(_by_token, layers)), dim=1)

    def _projector_inputs(self, key: int, processor: ImageProcessor) -> Tensors:
        found: Tensors = []
        with self._before_projectors(lambda given: found.append(given) or given):  # type: ignore[func-returns-value]
            self._run(key, processor)
        return found

    def _projected(self, inputs: Tensors, key: int, processor: ImageProcessor) -> Tensor:
        """The model's own code runs around the projector, since some families reorder its output."""
        in_order = iter(inputs)
        with self._without_blocks(), self._before_projectors(lambda given: next(in_order).to(given.device)):
            return self._run(key, processor)

    def _without_blocks(self) -> Any:
        return replaced_forwards(self._blocks, lambda block: _unchanged)

    def _before_projectors(self, change: Callable[[Tensor], Tensor]) -> ExitStack:
        hooks = ExitStack()
        for projector in self._projectors:
            hooks.enter_context(projector.register_forward_pre_hook(lambda _, given: (change(given[0]), *given[1:])))
        return hooks

    @cached_property
    def _identity(self) -> str | None:
        """None for weights that are fetched only as they are used."""
        frozen = self._encoder + ([] if self._trains_projector else self._projectors)
        if any(weight.is_meta for weight in _weights(frozen)):
            return None
        weights = hashlib.sha256()
        for weight in _weights(frozen):
            weights.update(weight.detach().cpu().reshape(-1).view(torch.uint8).numpy().data)
        scales = [layer.scaling for part in frozen for layer in part.modules() if hasattr(layer, "lora_A")]
        config = self._model.config
        choices = [getattr(config, name, None) for name in ("vision_feature_layer", "vision_feature_select_strategy")]
        shape = {key: one for key, one in config.vision_config.to_dict().items() if isinstance(one, int | float | list)}
        machine = self._model.device.type, transformers.__version__
        return digest(weights.hexdigest(), scales, config.model_type, choices, shape, machine, self._trains_projector)


def _weights(modules: Iterable[nn.Module]) -> Iterator[nn.Parameter]:
    return (weight for module in modules for weight in module.parameters())


def _unchanged(hidden_states: Tensor, *_: Any, **__: Any) -> Tensor:
    return hidden_states


def _by_token(features: Any) -> Tensor:
    """Families give one tensor, or one for each image."""
    return torch.cat([one.reshape(-1, one.shape[-1]) for one in features])
