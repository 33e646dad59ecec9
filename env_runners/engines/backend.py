"""The methods that each engine implements, and that `Engine` drives."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from typing import ClassVar, Literal

import numpy as np

from env_runners.engines.requests import Request
from env_runners.weight_sync.chunks import Chunk


class Backend(ABC):
    # Whether weights should arrive under their names on disk, or those in transformers' memory.
    takes_checkpoint_names: ClassVar[bool]

    @abstractmethod
    def _add(self, key: str, request: Request) -> None: ...

    @abstractmethod
    def _step(self) -> Iterable[tuple[str, int, float]]:
        """Decode one step, and return the key, id and log-prob of each new token."""

    @abstractmethod
    def _routes(self, key: str) -> list[np.ndarray]:
        """Return the expert routes of the ids that a request has read since it was added."""

    @abstractmethod
    def _remove(self, keys: list[str]) -> None: ...

    @abstractmethod
    def _begin_weights(self) -> None: ...

    @abstractmethod
    def load_weights(self, chunk: Chunk) -> None: ...

    @abstractmethod
    def _finish_weights(self) -> set[str]:
        """Return the names of the tensors that should have arrived and didn't."""

    @abstractmethod
    def _sleep(self) -> None: ...

    @abstractmethod
    def _wake(self, part: Literal["weights", "kv_cache"]) -> None: ...

    @abstractmethod
    def close(self) -> None: ...
