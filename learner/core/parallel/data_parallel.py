"""Data parallelism: the ranks' collectives, and each rank's rows of a sharded tensor."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from learner.core import oom_errors
from learner.core.parallel.context_parallel import ContextGroup
from learner.core.samples import Sample

# A rank with less to do must still take part in the others' collectives. This trains nothing.
FILLER = [Sample.untrained(np.zeros(2, np.int64), first=2)]

T = TypeVar("T")
Pass = Callable[[list[Sample]], None]  # over one micro-batch
Part = tuple[int, int]  # of each tensor: a rank's, and how many there are
WHOLE = (0, 1)


def local(tensor: Tensor) -> Tensor:
    """Returns what this rank holds of a tensor that may be sharded."""
    return getattr(tensor, "_local_tensor", tensor)


def rows_of(length: int, part: Part) -> range:
    """Returns a rank's rows as FSDP divides them, which may leave the last ranks none."""
    rank, ranks = part
    each = -(-length // ranks)
    return range(length)[each * rank : each * (rank + 1)]


def own_part(whole: Tensor, like: Any) -> Tensor:
    """Cuts this rank's rows out of `whole`, if the parameter `like` is sharded."""
    if local(like) is like or not whole.ndim:  # Adam's step is a scalar.
        return whole
    rows = rows_of(len(whole), (like.device_mesh.get_local_rank(), like.device_mesh.size()))
    return whole[rows.start : rows.stop]


class DataParallel:
    """Ranks that each hold the whole model, and sum their gradients once all have them.

    DDP starts to exchange inside the last backward pass, which can't be taken back. It also keeps
    a second copy of the gradients. `host` is a group for CPU tensors, or None for a lone rank.
    """

    loss_scale = 1

    def __init__(self, host: dist.ProcessGroup | None = None) -> None:
        self.host, self.context = host, ContextGroup()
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
        """Returns every rank's object, on every rank."""
        if self.host is None:
            return [own]
        everyones = [own] * self.host.size()
        dist.all_gather_object(everyones, own, self.host)
        return everyones

    def agree_on_oom(self, action: Callable[..., T], *args: Any) -> T:
        """Calls `action`, and raises on all ranks if any ran out of memory, so that none hangs."""
        message, on_host = None, False
        try:
            result = action(*args)
        except (RuntimeError, MemoryError) as error:
            if not oom_errors.is_recoverable(error):
                raise
            message = str(error)  # The error itself holds on to the pass's tensors.
            on_host = oom_errors.out_of_host_memory(error)
        anywhere, on_any_host = self.all_max(message is not None, on_host)
        if anywhere:
            kind = oom_errors.CollectiveHostOOM if on_any_host else oom_errors.CollectiveOOM
            raise kind(message or "Another learner ran out of memory.")
        return result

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
        """Sums them over the ranks in place, which can't run out of memory."""
        if self.host is not None:
            for pending in [dist.all_reduce(gradient, async_op=True) for gradient in gradients]:
                pending.wait()

    def norm(self, squares: float) -> float:
        """Returns the whole gradient's norm, alike on all ranks, from this rank's squared norm."""
        return self._reduce([squares], dist.ReduceOp.MAX)[0] ** 0.5

    def on_host(self, own: Tensor, like: Tensor) -> Tensor:
        """Gathers a tensor that is sharded as the parameter `like`, using only host memory."""
        return own.detach().cpu()
