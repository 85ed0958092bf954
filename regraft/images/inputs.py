"""Lets a model take token ids that stand for images. So every pass, packed or not, has only token ids as its input.

Hooks do what the model's own code does with pixels: they put an image's features in its tokens' places, and give
those tokens the positions and the attention that the family has for them.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from regraft.images.features import ImageEncoder
from regraft.images.marks import key_and_number
from regraft.images.processors import ImageProcessor
from regraft.models.loading import Model, without_peft
from regraft.models.multimodal import language_model

_ATTRIBUTE = "regraft_image_inputs"

Numbers = NDArray[np.int64]
Options = dict[str, Any]


class _Embedded(NamedTuple):
    ids: Tensor
    deeper: list[Tensor]
    """Qwen3-VL's further features for each image token."""


class ImageInputs:
    def __init__(self, model: Model, processor: Callable[[], ImageProcessor], in_training: bool = False) -> None:
        """It stays with the model. Any adapter must be on it already."""
        model = without_peft(model)
        self._processor, self.encoder = processor, ImageEncoder(model, in_training)
        self._ids: Tensor | None = None
        self._embedded: _Embedded | None = None
        self._earlier_shifts: list[int] | None = None
        self._embedding = model.get_input_embeddings()
        self._embedding.register_forward_pre_hook(self._before_embedding)
        self._embedding.register_forward_hook(self._after_embedding)
        language_model(model).register_forward_pre_hook(self._before_language_model, with_kwargs=True)
        if self.processor.attends_both_ways:
            model.base_model.register_forward_pre_hook(_with_token_types, with_kwargs=True)
        setattr(model, _ATTRIBUTE, self)

    @property
    def processor(self) -> ImageProcessor:
        return self._processor()

    def _before_embedding(self, _: nn.Module, given: tuple[Tensor, ...]) -> tuple[Tensor] | None:
        self._ids = given[0] if _has_images(given[0]) else None
        return None if self._ids is None else (given[0].clamp(min=0),)

    def _after_embedding(self, _: nn.Module, __: object, embedded: Tensor) -> Tensor | None:
        ids, self._ids, self._embedded = self._ids, None, None
        if ids is None:
            return None
        features = self._features(ids[ids < 0].cpu().numpy()).to(embedded.device, embedded.dtype)
        self._embedded = _Embedded(ids, list(features[:, 1:].unbind(1)))
        return embedded.masked_scatter((ids < 0).to(embedded.device)[..., None], features[:, 0])

    def _features(self, ids: Numbers) -> Tensor:
        keys, numbers = key_and_number(ids)
        distinct, which = np.unique(keys, return_inverse=True)
        tables = [self.encoder.features(key, self.processor) for key in distinct.tolist()]
        counts = np.array(list(map(len, tables)))
        if (numbers >= counts[which]).any():
            raise ValueError("an image has fewer features than its processor gave it tokens")
        return torch.cat(tables)[torch.from_numpy((counts.cumsum() - counts)[which] + numbers)]

    def _before_language_model(self, _: nn.Module, given: Any, options: Options) -> tuple[Any, Options]:
        if (ids := options.get("input_ids")) is not None:  # A pack comes straight here.
            options = options | {"input_ids": None, "inputs_embeds": self._embedding(ids)}
        embedded, self._embedded = self._embedded, None
        if embedded and embedded.deeper:
            options = options | {"visual_pos_masks": embedded.ids < 0, "deepstack_visual_embeds": embedded.deeper}
        if self.processor.has_grid_positions and (embedded or self._earlier_shifts):
            options = options | {"position_ids": self._grid_positions(embedded, options)}
        return given, options

    def _grid_positions(self, embedded: _Embedded | None, options: Options) -> Tensor:
        """Qwen's M-RoPE: a place in the row for masks, and then a time, a height and a width."""
        states, places = options["inputs_embeds"], options.get("position_ids")
        places = torch.arange(states.shape[1], device=states.device)[None] if places is None else places
        places = (places[0] if places.ndim == 3 else places).expand(states.shape[:2])
        cache = options.get("cache", options.get("past_key_values"))
        if self._earlier_shifts and cache is not None and cache.get_seq_length():
            shifts = places.new_tensor(self._earlier_shifts)[:, None].expand(3, -1, -1)
        elif embedded:
            rows = zip(embedded.ids.cpu().numpy(), places.cpu().numpy(), strict=True)
            shifts = places.new_tensor(np.stack([self._shifts(*row) for row in rows], axis=1))
        else:
            shifts = places.new_zeros((3, 1, 1))
        return torch.cat([places[None], places + shifts])

    def _shifts(self, ids: Numbers, places: Numbers) -> Numbers:
        """[3, tokens]: from a token's place to its positions. After an image, text goes on beyond its longer side."""
        within, saved = self._within_images(ids)
        before, by_place = np.empty_like(ids), np.zeros(places.max() + 2, np.int64)
        # A pack is written depth first, so each branch goes on from the latest token at the place before its first.
        for branch in np.split(np.arange(len(ids)), np.flatnonzero(np.diff(places) != 1) + 1):
            by_place[places[branch] + 1] = by_place[places[branch[0]]] + saved[branch].cumsum()
            before[branch] = by_place[places[branch]]
        return within - before

    def _within_images(self, ids: Numbers) -> tuple[Numbers, Numbers]:
        """Each token's offsets in its image's grid, and how many positions it saves the tokens after it."""
        within, saved = np.zeros((3, len(ids)), np.int64), np.zeros_like(ids)
        keys, numbers = key_and_number(ids)
        for key in np.unique(keys[ids < 0]).tolist():
            own, (rows, columns) = (ids < 0) & (keys == key), self.processor.grid(key)
            within[1:, own] = divmod(numbers[own], columns)
            saved[own] = np.where(numbers[own] == rows * columns - 1, 1 - max(rows, columns), 1)
        return within, saved

    @contextmanager
    def continuing(self, rows: Sequence[list[int]]) -> Iterator[None]:
        if self.processor.has_grid_positions and any(min(row) < 0 for row in rows):
            self._earlier_shifts = [-int(self._within_images(np.array(row))[1].sum()) for row in rows]
        try:
            yield
        finally:
            self._earlier_shifts = None


def _has_images(ids: Tensor | None) -> bool:
    return ids is not None and bool((ids < 0).any())


def _with_token_types(_: nn.Module, given: Any, options: Options) -> tuple[Any, Options]:
    """From these Gemma makes its mask. A pack has an attention of its own."""
    if "pack" in options or not _has_images(ids := options.get("input_ids")):
        return given, options
    assert ids is not None
    return given, options | {"token_type_ids": (ids < 0).long()}


def image_inputs_of(model: Model) -> ImageInputs | None:
    found: ImageInputs | None = getattr(without_peft(model), _ATTRIBUTE, None)
    return found


@contextmanager
def continuing(model: Model, rows: Sequence[list[int]]) -> Iterator[None]:
    """Inside, the model may go on from a cache of these rows. It then no longer sees their images among its inputs."""
    if inputs := image_inputs_of(model):
        with inputs.continuing(rows):
            yield
    else:
        yield
