"""A rank's share of a checkpoint: copied to host memory, then written while training goes on."""

from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from datetime import timedelta
from itertools import chain
from typing import Any

import torch.distributed as dist
from ray._common.utils import get_system_memory
from ray._private.utils import estimate_available_memory
from torch import Tensor

from env_runners.weight_sync.chunks import CHUNK_BYTES, chunked
from learner.core.optim.adam import Adam, entries
from learner.core.parallel.data_parallel import WHOLE, local
from learner.models.tensor_streams import REFERENCE, Named
from learner.storage.checkpoints import PendingCheckpoint
from learner.storage.tensor_files import TensorFile

KEPT_FREE = 0.15  # of the host's memory. Ray starts killing actors at 0.05.
SLOWEST_RANK = timedelta(hours=12)  # A rank that dies is noticed at once.


class Saver:
    """Writes one rank's files in a thread. The first rank adds the manifest when all are done."""

    def __init__(self, rank: int, ranks: int, sharded: bool) -> None:
        self._rank, self._ranks, self._sharded = rank, ranks, sharded
        self.part = (rank, ranks) if sharded else WHOLE
        # A group of its own, since the next update's collectives overlap this one's.
        self._group = dist.new_group(backend="gloo", timeout=SLOWEST_RANK) if ranks > 1 else None
        self._thread = ThreadPoolExecutor(1, "saving")
        self._copies: deque[tuple[str, dict[str, Tensor], dict[str, Tensor]]] = deque()
        self._files: list[TensorFile] = []
        self._error: Exception | None = None

    def begin(
        self,
        parameters: dict[str, Tensor],
        adam: Adam,
        reference: dict[str, Tensor],
        target: PendingCheckpoint,
        then: Callable[[], None],
    ) -> bool:
        """Copies the state and starts to write. Returns whether low memory forced early writes."""
        self._files, self._error, unchecked, short = [], None, 0, False
        for name in self._share(parameters):
            weights = {"weights": parameters[name], REFERENCE: reference.get(name)}
            copies = {k: _on_host(weight) for k, weight in weights.items() if weight is not None}
            self._copies.append((name, copies, state := adam.copy(parameters[name])))
            unchecked += sum(tensor.nbytes for tensor in (*copies.values(), *state.values()))
            if unchecked >= CHUNK_BYTES:
                unchecked = 0
                if estimate_available_memory() < KEPT_FREE * get_system_memory():
                    self._write(target)
                    short = True
        self._saving: Future[Exception | None] = self._thread.submit(self._finish, target, then)
        return short

    def outcome(self, wait_s: float | None) -> bool | Exception:
        """Returns whether this rank has finished, or why the checkpoint couldn't be written."""
        return bool(wait([self._saving], wait_s).done) and (self._saving.result() or True)

    def _share(self, parameters: dict[str, Tensor]) -> Iterator[str]:
        """Names the parameters that this rank writes. Unsharded ranks divide them evenly."""
        loads = [0] * self._ranks
        for name, parameter in parameters.items():
            loads[rank := loads.index(min(loads))] += parameter.numel()
            if self._sharded or rank == self._rank:
                yield name

    def _drain(self) -> Named:
        while self._copies:
            name, weights, state = self._copies.popleft()
            for kind, own in chain(weights.items(), entries(state)):
                yield f"{kind}/{name}", own

    def _write(self, target: PendingCheckpoint) -> None:
        try:
            for chunk in chunked(() if self._error else self._drain()):
                self._files.append(target.write(len(self._files), self._rank, chunk, self.part))
        except Exception as error:  # The others will wait to hear of it.
            self._error = error
        self._copies.clear()

    def _finish(self, target: PendingCheckpoint, then: Callable[[], None]) -> Exception | None:
        self._write(target)
        answers: list[Any] = [self._error or self._files] * self._ranks
        if self._group is not None:
            dist.gather_object(answers[0], None if self._rank else answers, 0, self._group)
        try:
            if self._rank == 0:
                target.finish(_all_of(answers))
                then()
        except OSError as error:
            return error
        return None


def _on_host(parameter: Tensor) -> Tensor:
    return local(parameter.detach()).to("cpu", copy=True)


def _all_of(answers: list[list[TensorFile] | Exception]) -> Iterator[TensorFile]:
    for answer in answers:
        if isinstance(answer, Exception):
            raise answer
        yield from answer
