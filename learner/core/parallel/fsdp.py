"""Ranks under FSDP, which exchange weights and gradients in every layer of every pass."""

import gc
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy, fully_shard
from torch.distributed.fsdp._fully_shard._fsdp_collectives import (
    DefaultAllGather,
    DefaultReduceScatter,
)
from torch.distributed.tensor import DTensor

from learner.core.oom_errors import UnrecoverableOOM, out_of_memory
from learner.core.parallel.data_parallel import FILLER, DataParallel, Pass
from learner.core.samples import Sample


def shard(part: torch.nn.Module, mesh: DeviceMesh, dtype: torch.dtype) -> None:
    mixed = MixedPrecisionPolicy(dtype, torch.float32, cast_forward_inputs=False)
    fully_shard(part, mesh=mesh, mp_policy=mixed, reshard_after_forward=True)


class _Intercepted:
    """One of FSDP's collectives, called through `intercept`."""

    def __init__(self, stock: Any, intercept: Callable[..., Any]) -> None:
        self._stock, self._intercept, self.allocate = stock, intercept, stock.allocate

    def __call__(self, **arguments: Any) -> Any:
        return self._intercept(self._stock, **arguments)


class FullySharded(DataParallel):
    """Ranks that each hold a shard of the model, and recover together from running out of memory.

    Every pass makes the same collectives in the same order. So a rank that runs out goes on with
    empty passes, and in the first of them skips as many as its broken pass had made.
    """

    def __init__(self, host: dist.ProcessGroup, roots: Sequence[Any]) -> None:
        super().__init__(host)
        self.loss_scale = host.size()  # FSDP averages, where the weights already divide.
        self._roots, self._host_mesh = roots, DeviceMesh.from_group(host, "cpu")
        self._made = self._to_skip = 0
        gather: Any = _Intercepted(DefaultAllGather(), self._collective)
        scatter: Any = _Intercepted(DefaultReduceScatter(), self._collective)
        for root in roots:
            for unit in (module for module in root.modules() if isinstance(module, FSDPModule)):
                unit.set_custom_all_gather(gather)
                unit.set_custom_reduce_scatter(scatter)

    def _collective(self, stock: Any, output_tensor: Tensor, **arguments: Any) -> Any:
        if self._to_skip:
            self._to_skip -= 1
            output_tensor.zero_()
            return None
        pending = stock(output_tensor=output_tensor, **arguments)
        self._made += 1
        return pending

    def run_micro_batches(self, parts: list[list[Sample]], run: Pass) -> None:
        (count,) = self.all_max(max(1, len(parts)))
        for done, part in enumerate(parts + [FILLER] * (count - len(parts))):
            self._made = 0
            self.context.begin_pass()
            try:
                run(part)
                continue
            except (RuntimeError, MemoryError) as error:
                if not out_of_memory(error):
                    raise
                message = str(error)  # The error itself holds on to the pass's tensors.
            self._finish_collectives(count - done, run)
            raise torch.OutOfMemoryError(message)

    def _finish_collectives(self, passes: int, run: Pass) -> None:
        if not hasattr(FSDPModule, "reset_iter_state"):
            raise UnrecoverableOOM("FSDP can go on after a broken pass only from torch 2.13 on.")
        for root in self._roots:
            if root._get_fsdp_state()._is_root:  # None until its first pass
                root.reset_iter_state()
            root.zero_grad()
        gc.collect()
        self._to_skip = self._made
        self.context.repeat_pass()
        try:
            for _ in range(passes):
                run(FILLER)
        except (RuntimeError, MemoryError) as error:
            if out_of_memory(error):  # The others are stuck now, so this mustn't be tried again.
                raise UnrecoverableOOM(f"Even an empty pass ran out of memory. {error}") from error
            raise

    def fill_missing_gradients(self, parameters: Sequence[Tensor]) -> None:
        """FSDP has done this in each pass."""

    def reduce_gradients(self, gradients: Sequence[Tensor]) -> None:
        """FSDP has done this in each pass."""

    def norm(self, squares: float) -> float:
        return self._reduce([squares], dist.ReduceOp.SUM)[0] ** 0.5

    def on_host(self, own: Tensor, like: Tensor) -> Tensor:
        own = super().on_host(own, like)
        if not isinstance(like, DTensor) or not own.ndim:
            return own
        layout: Any = {"shape": like.shape, "stride": like.stride()}
        return DTensor.from_local(own, self._host_mesh, like.placements, **layout).full_tensor()
