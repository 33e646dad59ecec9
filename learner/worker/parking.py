"""Frozen weights in host memory between updates, to leave a shared GPU to its engine."""

from collections.abc import Iterable

from torch import Tensor

from learner.core import offload


class Parking:
    """They never change, so the host keeps its copy and nothing is ever copied back."""

    def __init__(self, parameters: Iterable[Tensor]) -> None:
        frozen = [p for p in parameters if not p.requires_grad and offload.can_offload(p)]
        offload.download(frozen, pinned := offload.pinned_zeros(frozen))
        self._places = [(p, p.device, copy) for p, copy in zip(frozen, pinned, strict=True)]

    def come(self) -> None:
        """Queues the copies on the current stream, since the first pass needs them."""
        for parameter, device, copy in self._places:
            parameter.data = copy.to(device, non_blocking=True)

    def leave(self) -> None:
        for parameter, _, copy in self._places:
            parameter.data = copy
