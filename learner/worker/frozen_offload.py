"""Frozen weights in host memory between updates, to leave a shared GPU to its engine."""

from collections.abc import Iterable

from torch import Tensor

from learner.core.optim import cpu_offload


class FrozenOffload:
    """Swaps frozen weights between the GPU and a host copy, which never needs refreshing."""

    def __init__(self, parameters: Iterable[Tensor]) -> None:
        frozen = [p for p in parameters if not p.requires_grad and cpu_offload.can_offload(p)]
        cpu_offload.download(frozen, pinned := cpu_offload.pinned_zeros(frozen))
        self._places = [(p, p.device, copy) for p, copy in zip(frozen, pinned, strict=True)]

    def onload(self) -> None:
        """Queues the copies on the current stream, since the first pass needs them."""
        for parameter, device, copy in self._places:
            parameter.data = copy.to(device, non_blocking=True)

    def offload(self) -> None:
        for parameter, _, copy in self._places:
            parameter.data = copy
