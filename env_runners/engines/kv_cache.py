"""A layer's cache of keys and values that a decoding step appends to in place."""

from typing import Any

import torch
from torch import Tensor
from transformers.cache_utils import DynamicLayer

SPARE_PLACES = 128  # in each row


class GrowingLayer(DynamicLayer):
    """Appends into spare capacity, where transformers' layer copies the cache at every step."""

    keys: Tensor
    values: Tensor

    def __init__(self, filled: DynamicLayer) -> None:
        self.__dict__.update(vars(filled))
        self._buffers: list[Tensor] = []

    def update(self, keys: Tensor, values: Tensor, *args: Any, **kwargs: Any) -> list[Tensor]:
        held: list[Tensor] = [self.keys, self.values]
        start, stop = held[0].shape[2], held[0].shape[2] + keys.shape[2]
        if not self._buffers or stop > self._buffers[0].shape[2]:
            places = stop + SPARE_PLACES
            self._buffers = [t.new_empty(*t.shape[:2], places, t.shape[3]) for t in held]
            for buffer, tensor in zip(self._buffers, held, strict=True):
                buffer[:, :, :start] = tensor
        for buffer, new in zip(self._buffers, (keys, values), strict=True):
            buffer[:, :, start:stop] = new
        self.keys, self.values = held = [buffer[:, :, :stop] for buffer in self._buffers]
        return held

    def join(self, places: Tensor, other: "GrowingLayer", other_places: Tensor) -> None:
        """Keep these places [rows, L] of each row, and append the rows of `other` likewise."""

        def taken(held: Tensor, own: Tensor) -> Tensor:
            rows = torch.arange(len(own), device=own.device)[:, None]
            return held.transpose(1, 2)[rows, own].transpose(1, 2)

        self.keys = torch.cat([taken(self.keys, places), taken(other.keys, other_places)])
        self.values = torch.cat([taken(self.values, places), taken(other.values, other_places)])
        self._buffers = []

    def reorder_cache(self, rows: Tensor) -> None:
        super().reorder_cache(rows)
        self._buffers = []
