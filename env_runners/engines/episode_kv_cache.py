"""Episodes' keys and values between their turns, so that a turn computes only its new tokens."""

from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import DynamicCache

from env_runners.engines.base import Request
from env_runners.models.expert_routing import NO_ROUTES, Routes


class CachedPrefix(NamedTuple):
    """Of the first tokens of a request."""

    length: int = 0
    tensors: tuple[Tensor, ...] = ()  # each layer's keys and values: [length or more, heads, D]
    routes: Routes = NO_ROUTES


class EpisodeKvCache:
    """Each owner's latest. None serves another's requests, so evaluating can't change training."""

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity  # in tokens
        self._kept: WeakKeyDictionary[Any, tuple[np.ndarray, CachedPrefix]] = WeakKeyDictionary()

    @property
    def tokens(self) -> int:
        return sum(past.length for _, past in self._kept.values())

    def has_room(self, request: Request) -> bool:
        """Turns come round in order, so putting out the oldest would leave none a hit."""
        if request.owner is None or request.visual:
            return False
        self._kept.pop(request.owner, None)
        return self.tokens + len(request.ids) <= self._capacity

    def keep(self, request: Request, tensors: tuple[Tensor, ...]) -> None:
        ids = np.array(request.ids[:-1])
        self._kept[request.owner] = ids, CachedPrefix(len(ids), tensors, request.completion.routes)

    def find(self, request: Request) -> CachedPrefix:
        if request.owner is None or request.visual or request.owner not in self._kept:
            return CachedPrefix()
        ids, past = self._kept[request.owner]
        wanted = request.ids[:-1][: len(ids)]
        length = int(np.append(ids[: len(wanted)] == wanted, False).argmin())
        return CachedPrefix(length, past.tensors, past.routes.split(length)[0])

    def clear(self) -> None:
        self._kept.clear()


def as_cache(pasts: list[CachedPrefix]) -> DynamicCache:
    """A row for each, padded on the right."""
    cache, longest = DynamicCache(), max(pasts, key=lambda past: past.length)

    def rows(index: int) -> Tensor:
        own = [(past.tensors or longest.tensors)[index][: past.length] for past in pasts]
        return pad_sequence(own, batch_first=True).transpose(1, 2)

    for layer in range(len(longest.tensors) // 2):
        cache.update(rows(2 * layer), rows(2 * layer + 1), layer)
    return cache
