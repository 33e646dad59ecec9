"""Keeps each episode's KV cache between turns, so that a turn computes only its new tokens."""

from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import DynamicCache

from env_runners.engines.requests import Request
from env_runners.models.expert_routing import NO_ROUTES, Routes


class CachedPrefix(NamedTuple):
    """The KV cache and expert routes of a request's first tokens."""

    length: int = 0
    tensors: tuple[Tensor, ...] = ()  # each layer's keys and values: [length or more, heads, D]
    routes: Routes = NO_ROUTES


class EpisodeKvCache:
    """Each owner's latest prefix. Owners share none, so evaluating can't change training."""

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity  # in tokens
        self._prefixes = WeakKeyDictionary[Any, tuple[np.ndarray, CachedPrefix]]()

    @property
    def tokens(self) -> int:
        return sum(prefix.length for _, prefix in self._prefixes.values())

    def fits(self, request: Request) -> bool:
        """Drop the owner's old prefix, and tell whether its new one fits.

        Nothing else is evicted: turns come round in order, so LRU would never hit.
        """
        if request.owner is None or request.visual:
            return False
        self._prefixes.pop(request.owner, None)
        return self.tokens + len(request.ids) <= self._capacity

    def keep(self, request: Request, tensors: tuple[Tensor, ...]) -> None:
        ids = np.array(request.ids[:-1])
        prefix = CachedPrefix(len(ids), tensors, request.completion.routes)
        self._prefixes[request.owner] = ids, prefix

    def find(self, request: Request) -> CachedPrefix:
        if request.visual or request.owner not in self._prefixes:
            return CachedPrefix()
        ids, prefix = self._prefixes[request.owner]
        wanted = request.ids[:-1][: len(ids)]
        length = int(np.append(ids[: len(wanted)] == wanted, False).argmin())
        return CachedPrefix(length, prefix.tensors, prefix.routes.split(length)[0])

    def clear(self) -> None:
        self._prefixes.clear()


def as_cache(prefixes: list[CachedPrefix]) -> DynamicCache:
    """Stack the prefixes into one cache, padded on the right."""
    cache, longest = DynamicCache(), max(prefixes, key=lambda prefix: prefix.length)

    def rows(index: int) -> Tensor:
        own = [(prefix.tensors or longest.tensors)[index][: prefix.length] for prefix in prefixes]
        return pad_sequence(own, batch_first=True).transpose(1, 2)

    for layer in range(len(longest.tensors) // 2):
        cache.update(rows(2 * layer), rows(2 * layer + 1), layer)
    return cache
