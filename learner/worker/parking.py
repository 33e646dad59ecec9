"""Frozen weights in host memory between updates, to leave a shared GPU to its engine."""

from collections.abc import Iterable

from torch import Tensor


class Parking:
    """They never change, so the host keeps its copy and nothing is ever copied back."""

    def __init__(self, parameters: Iterable[Tensor]) -> None:
        self._places = [(p, p.device, p.data.cpu()) for p in parameters if not p.requires_grad]

    def come(self) -> None:
        for parameter, device, copy in self._places:
            parameter.data = copy.to(device)

    def leave(self) -> None:
        for parameter, _, copy in self._places:
            parameter.data = copy
