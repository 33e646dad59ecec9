"""The ranks that share each micro-batch's tokens, and their collectives."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any
from weakref import WeakValueDictionary

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from learner.core.oom_errors import is_recoverable

# By size, since a compiled graph can't hold one. A process is in one group of any size.
_GROUPS: WeakValueDictionary[int, "ContextGroup"] = WeakValueDictionary()


class ContextGroup:
    """Consecutive ranks that get the same samples. All ranks make their groups together.

    Before each collective the members agree, on the host, that none has run out of memory. Once one
    has, they make no more of them, and finish with results that are thrown away.
    """

    def __init__(self, size: int = 1) -> None:
        self.size, self.rank = size, 0
        self._made = self._to_skip = 0
        self._failing = self._broken = False
        if size > 1:
            own, self.rank = divmod(dist.get_rank(), size)
            members = [[*range(n, n + size)] for n in range(0, dist.get_world_size(), size)]
            self._device = [dist.new_group(ranks=ranks) for ranks in members][own]
            self._host = [dist.new_group(ranks=ranks, backend="gloo") for ranks in members][own]
            _GROUPS[size] = self

    @contextmanager
    def passes(self) -> Iterator[None]:
        """Surrounds a run of passes, so that no member is left waiting for one that failed."""
        self._to_skip, self._failing, self._broken = 0, False, False
        try:
            yield
        except (RuntimeError, MemoryError) as error:
            if is_recoverable(error):
                self._failing = True
                self._agree()
            raise
        self._agree()

    def begin_pass(self) -> None:
        self._made = 0

    def repeat_pass(self) -> None:
        """Prepares for an empty pass in place of a broken one, whose collectives it skips."""
        self._to_skip, self._failing = self._made, True

    def _agree(self) -> bool:
        if self.size > 1 and not self._broken:
            votes = torch.from_numpy(np.array([self._failing], np.int32))
            dist.all_reduce(votes, group=self._host)
            self._broken = bool(votes.numpy()[0])
        return not self._broken

    def _unless_broken(self, collective: Callable[..., Any], *tensors: Tensor) -> bool:
        if self._to_skip:
            self._to_skip -= 1
            return False
        if going := self._agree():
            collective(*tensors, group=self._device)
            self._made += 1
        return going

    def all_to_all(self, parts: Tensor) -> Tensor:
        received = torch.empty_like(parts := parts.contiguous())
        made = self._unless_broken(dist.all_to_all_single, received, parts)
        return received if made else received.copy_(parts)

    def sum_(self, values: Tensor) -> None:
        self._unless_broken(dist.all_reduce, values)


def group_of(size: int) -> ContextGroup:
    return _GROUPS[size]


@torch.library.custom_op("cohort::exchange", mutates_args=())
def exchange(parts: Tensor) -> Tensor:
    """Sends `parts[n]` to member `n`, and returns what each has sent to this one."""
    return group_of(len(parts)).all_to_all(parts)


exchange.register_fake(lambda parts: parts.new_empty(parts.shape))
exchange.register_autograd(lambda _, gradient: exchange(gradient))
