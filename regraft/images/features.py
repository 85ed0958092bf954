"""What a model's image encoder and projector make of an image. As far as they are frozen, that is computed once.

It is kept under a digest of their very weights, so a base, its merged model and the champion share it.
"""

import hashlib
import inspect
import logging
import os
import tempfile
import time
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors import SafetensorError
from safetensors.torch import load, save
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from regraft.errors import InputError
from regraft.images.files import is_held
from regraft.images.processors import ImageProcessor
from regraft.models.loading import Model, find_blocks, replaced_forwards
from regraft.models.multimodal import image_parts
from regraft.records import digest
from regraft.system.folders import home
from regraft.system.silence import still_working

log = logging.getLogger(__name__)

CACHE_SIZE = "REGRAFT_IMAGE_CACHE_GB"
_USUAL_GB, _BYTES_IN_MEMORY = 20.0, 2**26
_CHECKSUM_BYTES = 16

Tensors = list[Tensor]


class FeatureCache:
    """On disk, up to a size. The latest few are in memory too, and a request's image is only there."""

    def __init__(self) -> None:
        self._recent, self._opened_at = OrderedDict[str, Tensors](), time.time()
        self._has_warned = False

    def get(self, name: str, compute: Callable[[], Tensors], may_store: bool) -> Tensors:
        if name not in self._recent:
            if (tensors := self._read(name) if may_store else None) is None:
                tensors = [one.detach().cpu().contiguous() for one in compute()]
                if may_store:
                    self._write(name, tensors)
            self._recent[name] = tensors
        self._recent.move_to_end(name)
        while len(self._recent) > 1 and sum(t.nbytes for own in self._recent.values() for t in own) > _BYTES_IN_MEMORY:
            self._recent.popitem(last=False)
        return self._recent[name]

    @cached_property
    def _folder(self) -> Path:
        return home("cache", "image_features")

    def _read(self, name: str) -> Tensors | None:
        with suppress(OSError, SafetensorError):  # It is computed again.
            content = (self._folder / name).read_bytes()
            if content[:_CHECKSUM_BYTES] == _checksum(content[_CHECKSUM_BYTES:]):
                os.utime(self._folder / name)
                by_place = load(content[_CHECKSUM_BYTES:])
                return [by_place[str(place)] for place in range(len(by_place))]
        return None

    def _write(self, name: str, tensors: Tensors) -> None:
        content = save({str(place): tensor.clone() for place, tensor in enumerate(tensors)})
        if self._make_room(_CHECKSUM_BYTES + len(content)):
            with tempfile.NamedTemporaryFile(dir=self._folder, prefix=".", delete=False) as partial_file:
                partial_file.write(_checksum(content) + content)
            Path(partial_file.name).replace(self._folder / name)

    def _make_room(self, size: int) -> bool:
        """What this process has used stays. Otherwise each epoch would push out what the next one needs first."""
        if self._room < size and not self._has_warned:
            self._room = _most_bytes() - sum(stat.st_size for _, stat in _stats(self._folder))
            for path, stat in sorted(_stats(self._folder), key=lambda entry: entry[1].st_mtime):
                if self._room >= size + _most_bytes() // 20 or stat.st_mtime >= self._opened_at:
                    break
                path.unlink(missing_ok=True)
                self._room += stat.st_size
        if self._room >= size:
            # Other processes write too, so the folder is measured again after a small part of the room.
            self._room = min(self._room - size, _most_bytes() // 20)
            return True
        if not self._has_warned:
            log.warning("The cache of encoded images is full, so some are encoded each time. Raise %s.", CACHE_SIZE)
        self._has_warned = True
        return False

    _room = 0


def _most_bytes() -> int:
    try:
        return int(float(os.environ.get(CACHE_SIZE) or _USUAL_GB) * 1e9)
    except (ValueError, OverflowError):
        raise InputError(f"{CACHE_SIZE} is not a number. Set it to the gigabytes to use, such as 20.") from None


def _stats(folder: Path) -> Iterator[tuple[Path, os.stat_result]]:
    for path in folder.iterdir():
        with suppress(FileNotFoundError):
            yield path, path.stat()


def _checksum(content: bytes) -> bytes:
    return hashlib.sha256(content).digest()[:_CHECKSUM_BYTES]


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
