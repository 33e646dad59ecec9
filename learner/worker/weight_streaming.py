"""The Learner's methods that send its tensors in chunks: by object store, NCCL or CUDA IPC."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from itertools import chain
from typing import Any

import ray
import torch
from ray.train._internal.utils import get_address_and_port

from env_runners.engines.vllm_engine import VllmEngine
from env_runners.weight_sync import ipc, nccl
from env_runners.weight_sync.chunks import Chunk, chunked
from env_runners.weight_sync.pinned_copies import downloaded
from learner.models import tensor_streams
from learner.worker.base_learner import BaseLearner
from learner.worker.runner_fanout import DeltaSender, RunnerFanout, SyncResult

Select = Callable[[Any], tensor_streams.Named]  # gives a learner's tensors


def _of_model(select: Callable[..., tensor_streams.Named], args: tuple, learner: Any) -> Any:
    return select(learner.own_module.model, *args)


def weights_in(dtype: torch.dtype, disk_names: bool) -> Select:
    # Not a lambda, which takes milliseconds to pickle for each learner.
    return partial(_of_model, tensor_streams.weights, (dtype, disk_names))


def adapter_in(dtype: torch.dtype) -> Select:
    """Selects the adapter, rounded as the learners use it, since an engine may hold fp32."""
    return partial(_of_model, tensor_streams.adapter, (dtype,))


class WeightStreamingMixin(BaseLearner):
    _chunks: Iterator[Chunk] = iter(())  # of `open_stream`
    _ipc_buffer: torch.Tensor | None = None  # Engines read it until the next chunk is asked for.

    def build(self) -> None:
        super().build()
        self._runners: dict[int, Any] = {}  # by slot, on the first rank
        self._deltas = DeltaSender()

    def _read(self, select: Select, to_host: bool = True) -> Iterator[Chunk]:
        chunks = chunked(select(self) if self._reads_tensors else ())
        if not (self.config.num_learners and to_host):
            return chunks
        # On the other ranks too, since each must gather a chunk when the first does.
        return downloaded(chunks, self._device, keep=self._learner_index == 0)

    def open_stream(self, select: Select) -> None:
        """Begins a stream of tensors for the driver's process."""
        self._chunks = self._read(select)

    def next_chunk(self) -> list[Any]:
        """Returns a list of the next chunk or a reference to it, or an empty one at the end."""
        if (chunk := next(self._chunks, None)) is None:
            self._release_gpu()
        if chunk is None or self._learner_index > 0:
            return []
        return [ray.put(chunk) if self.config.num_learners else chunk]

    def meet_runners(self, new: Mapping[int, Any]) -> None:
        """Takes the handles of new runner actors, by slot."""
        self._runners |= new
        self._deltas.holders -= new.keys()

    def _fanout(self, slots: Iterable[int]) -> RunnerFanout:
        own = {slot: self._runners[slot] for slot in slots} if self.ranks.first else {}
        return RunnerFanout(own, self.spec.settings.stall_timeout_s)

    def push_weights(
        self, select: Select, slots: list[int], version: int, broadcast: bool
    ) -> SyncResult:
        """Sends tensors to runner actors, through the object store or as a `broadcast`."""
        chunks, fanout = self._read(select, to_host=not broadcast), self._fanout(slots)
        if broadcast:
            self._broadcast(chunks, fanout)
        elif not self.ranks.first:
            deque(chunks, maxlen=0)
        elif self.spec.sends_deltas:
            self._deltas.send(chunks, fanout)
        else:
            for chunk in chunks:
                fanout.send(chunk, slots)
        return self._finish(fanout, version, resumes=not (broadcast and fanout.failed))

    def _finish(self, fanout: RunnerFanout, *args: Any, resumes: bool = True) -> SyncResult:
        self._release_gpu()
        self.ranks.all_max(0)  # All must have, since the engines' caches may need the memory.
        return fanout.finish(*args) if resumes else SyncResult(fanout.failed, {})

    def _broadcast(self, chunks: Iterator[Chunk], fanout: RunnerFanout) -> None:
        """Keeps the ranks in step: two NCCL communicators at work on one GPU can deadlock."""
        more, broken = 1, 0
        while more and not broken:
            if (chunk := next(chunks, None)) is not None and self.ranks.first:
                fanout.send(self._sender.send(chunk), fanout.living)
                fanout.wait()
            more, broken = self.ranks.all_max(chunk is not None, len(fanout.failed))

    def host(self, size: int) -> nccl.Rendezvous | None:
        """Opens a group of `size` ranks, this one included, to broadcast weights in."""
        if self._learner_index > 0:
            return None
        address, port = get_address_and_port()
        self._sender = nccl.Sender(nccl.Rendezvous(address, port, size), self._device)
        return self._sender.group

    def trial_handle(self, gpus: list[str]) -> ipc.Handle | str | None:
        """Exports a few bytes if this rank is on one of `gpus`, or says why that failed."""
        trial = Chunk(trial=torch.arange(1024, device=self._device))
        try:
            return self.next_handle(iter([trial]), gpus, with_checksums=True)
        except RuntimeError as error:
            return str(error)

    def push_handles(
        self, dtype: torch.dtype, gpus: Mapping[int, list[str]], version: int, verify: bool
    ) -> SyncResult:
        """Hands the weights to the engines on each slot's `gpus`, each from its own rank.

        To `verify`, chunks have checksums, and the engines sample a probe.
        """
        fanout, living = self._fanout(gpus), [*chain(*gpus.values())]
        weights = tensor_streams.weights(self.own_module.model, dtype, checkpoint_names=True)
        reads = self.spec.sharded or ipc.gpu_id(self._device) in living
        chunks = chunked(weights if reads else ())
        while any(handles := self.ranks.gather(self.next_handle(chunks, living, verify))):
            own = {slot: gpus[slot] for slot in fanout.living}
            fanout.start(VllmEngine.take_handles, ipc.by_slot(handles, own))
            fanout.wait()
            # On a lost runner's GPUs, further chunks would never be freed.
            living = self.ranks.gather([gpu for slot in fanout.living for gpu in gpus[slot]])[0]
        return self._finish(fanout, version, self.spec.settings.temperature if verify else None)

    def next_handle(
        self, chunks: Iterator[Chunk], gpus: list[str], with_checksums: bool
    ) -> ipc.Handle | None:
        """Exports the next chunk. Returns None at the end, or if this GPU isn't among `gpus`."""
        self._ipc_buffer = None
        chunk = next(chunks, None)  # on every rank, since all gather shards together
        if chunk is None or ipc.gpu_id(self._device) not in gpus:
            return None
        self._ipc_buffer, handle = ipc.export(chunk, self._device, with_checksums)
        chunk.clear()  # Its generator still refers to it.
        return handle

    def shutdown(self) -> None:
        self._chunks, self._deltas = iter(()), DeltaSender()
        super().shutdown()
