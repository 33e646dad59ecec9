"""What the ranks of an update do together. None waits for ever when another runs out of memory."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from learner.core.samples import Sample

# A rank with less to do must still take part in the others' collectives. This trains nothing.
FILLER = [Sample.untrained(np.zeros(2, np.int64), first=2)]

T = TypeVar("T")
Pass = Callable[[list[Sample]], None]  # over one micro-batch
Part = tuple[int, int]  # of each tensor: a rank's, and how many there are
WHOLE = (0, 1)


def local(tensor: Tensor) -> Tensor:
    """What this rank holds of a tensor that may be sharded."""
    return getattr(tensor, "_local_tensor", tensor)


def rows_of(length: int, part: Part) -> range:
    """As FSDP divides them, which may leave the last ranks none."""
    rank, ranks = part
    each = -(-length // ranks)
    return range(length)[each * rank : each * (rank + 1)]


def own_part(whole: Tensor, like: Any) -> Tensor:
    """The rows that this rank holds, if the parameter `like` is sharded. Adam's step has none."""
    if local(like) is like or not whole.ndim:
        return whole
    rows = rows_of(len(whole), (like.device_mesh.get_local_rank(), like.device_mesh.size()))
    return whole[rows.start : rows.stop]


class DataParallel:
    """Each holds the whole model, and they exchange nothing until all have their gradients.

    DDP starts to exchange inside the last backward pass, which can't be taken back. It also keeps
    a second copy of the gradients. `host` is a group for CPU tensors, or None for a lone rank.
    """

    loss_scale = 1

    def __init__(self, host: dist.ProcessGroup | None = None) -> None:
        self.host = host
        self.first = host is None or host.rank() == 0

    def _reduce(self, numbers: Sequence[float], how: dist.ReduceOp.RedOpType) -> list[float]:
        if self.host is None:
            return list(numbers)
        values = torch.from_numpy(np.array(numbers, np.float64))
        dist.all_reduce(values, how, group=self.host)
        return values.tolist()

    def all_max(self, *numbers: int) -> list[int]:
        return [int(number) for number in self._reduce(numbers, dist.ReduceOp.MAX)]

    def gather(self, own: T) -> list[T]:
        """Every rank's, on every rank."""
        if self.host is None:
            return [own]
        everyones = [own] * self.host.size()
        dist.all_gather_object(everyones, own, self.host)
        return everyones

    def run_micro_batches(self, parts: list[list[Sample]], run: Pass) -> None:
        for part in parts or [FILLER]:
            run(part)

    def fill_missing_gradients(self, parameters: Sequence[Tensor]) -> None:
        """Gives this rank a gradient wherever another has one, such as an expert's."""
        used = self.all_max(*(p.grad is not None for p in parameters))
        for parameter, anywhere in zip(parameters, used, strict=True):
            if anywhere and parameter.grad is None:
                parameter.grad = torch.zeros_like(parameter)

    def reduce_gradients(self, gradients: Sequence[Tensor]) -> None:
        """In place, so that it can't run out of memory."""
        if self.host is not None:
            for pending in [dist.all_reduce(gradient, async_op=True) for gradient in gradients]:
                pending.wait()

    def norm(self, squares: float) -> float:
        """The whole gradient's, from the sum of the squares here. All ranks get the same."""
        return self._reduce([squares], dist.ReduceOp.MAX)[0] ** 0.5

    def on_host(self, own: Tensor, like: Tensor) -> Tensor:
        """A tensor that is laid out as the parameter `like`, whole. It takes no room on a GPU."""
        return own.detach().cpu()
