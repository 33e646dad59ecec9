"""A layer's cache of keys and values that a decoding step appends to in place."""

from typing import Any

from torch import Tensor
from transformers.cache_utils import DynamicLayer

SPARE_PLACES = 128  # in each row


class GrowingLayer(DynamicLayer):
    """transformers' own copies the whole cache at every step."""

    keys: Tensor
    values: Tensor

    def __init__(self, filled: DynamicLayer) -> None:
        self.__dict__.update(vars(filled))
        self._rooms: list[Tensor] = []

    def update(self, keys: Tensor, values: Tensor, *args: Any, **kwargs: Any) -> list[Tensor]:
        held: list[Tensor] = [self.keys, self.values]
        start, stop = held[0].shape[2], held[0].shape[2] + keys.shape[2]
        if not self._rooms or stop > self._rooms[0].shape[2]:
            places = stop + SPARE_PLACES
            self._rooms = [t.new_empty(*t.shape[:2], places, t.shape[3]) for t in held]
            for room, tensor in zip(self._rooms, held, strict=True):
                room[:, :, :start] = tensor
        for room, new in zip(self._rooms, (keys, values), strict=True):
            room[:, :, start:stop] = new
        self.keys, self.values = held = [room[:, :, :stop] for room in self._rooms]
        return held

    def reorder_cache(self, rows: Tensor) -> None:
        super().reorder_cache(rows)
        self._rooms = []
