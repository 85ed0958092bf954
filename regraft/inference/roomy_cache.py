"""A cache layer with room to grow. transformers' own copies all its keys and values for each new token."""

from typing import Any

from torch import Tensor
from transformers.cache_utils import DynamicLayer

_SPARE_TOKENS = 16


class RoomyLayer(DynamicLayer):
    """`keys` and `values` are the beginnings of larger tensors, until something else is put in their place."""

    _room: tuple[Tensor, Tensor] | None = None

    def update(self, key_states: Tensor, value_states: Tensor, *more: Any, **options: Any) -> tuple[Tensor, Tensor]:
        if not (held := self.get_seq_length()):
            return super().update(key_states, value_states, *more, **options)
        length = held + key_states.shape[-2]
        if not self._room or self._room[0].shape[-2] < length or self.keys is not self._shown:
            self._room = _with_room(self.keys, length), _with_room(self.values, length)
        for room, states in zip(self._room, (key_states, value_states), strict=True):
            room[..., held:length, :] = states
        self.keys, self.values = (room[..., :length, :] for room in self._room)
        self._shown: Tensor = self.keys
        return self.keys, self.values


def _with_room(held: Any, length: int) -> Tensor:
    room: Tensor = held.new_empty((*held.shape[:-2], length + _SPARE_TOKENS, held.shape[-1]))
    room[..., : held.shape[-2], :] = held
    return room


def make_room(cache: Any) -> Any:
    for layer in (layer for layer in cache.layers if type(layer) is DynamicLayer):
        layer.__class__ = RoomyLayer
    return cache
