"""The Learner's methods that send its tensors in chunks: by object store, NCCL or CUDA IPC."""

from collections.abc import Callable, Iterator
from typing import Any

import ray
import torch
from ray.train._internal.utils import get_address_and_port

from env_runners.weight_sync import ipc, nccl
from env_runners.weight_sync.chunks import Chunk, chunked
from env_runners.weight_sync.pinned_copies import downloaded
from learner.models import tensor_streams
from learner.worker.base_learner import BaseLearner


class WeightStreamingMixin(BaseLearner):
    _chunks: Iterator[Chunk] = iter(())  # of `open_stream`
    _ipc_chunks: Iterator[Chunk] = iter(())
    _ipc_buffer: torch.Tensor | None = None  # Engines read it until the next chunk is asked for.

    def open_stream(self, select: Callable[[Any], tensor_streams.Named], broadcast: bool) -> None:
        """Begins a stream of the tensors that `select(self)` yields."""
        self._chunks = chunked(select(self) if self._reads_tensors else ())
        self._broadcasts = broadcast
        if self.config.num_learners and not broadcast:
            # On the other ranks too, since each must gather a chunk when the first does.
            self._chunks = downloaded(self._chunks, self._device, keep=self._learner_index == 0)

    def next_chunk(self) -> list[Any]:
        """Returns a list of the next chunk, or an empty one at the end.

        An actor answers with a reference or a header, so that the bytes never reach the driver.
        """
        if (chunk := next(self._chunks, None)) is None:
            self._release_gpu()
        if chunk is None or self._learner_index > 0:
            return []
        if self._broadcasts:
            return [self._sender.send(chunk)]
        return [ray.put(chunk) if self.config.num_learners else chunk]

    def host(self, size: int) -> nccl.Rendezvous | None:
        """Opens a group of `size` ranks, this one included, to broadcast weights in."""
        if self._learner_index > 0:
            return None
        address, port = get_address_and_port()
        self._sender = nccl.Sender(nccl.Rendezvous(address, port, size), self._device)
        return self._sender.group

    def trial_handle(self, gpus: list[str]) -> ipc.Handle | str | None:
        """Exports a few bytes if this rank is on one of `gpus`, or says why that failed."""
        self._ipc_chunks = iter([Chunk(trial=torch.arange(1024, device=self._device))])
        try:
            return self.next_handle(gpus, with_checksums=True)
        except RuntimeError as error:
            return str(error)

    def open_ipc(self, dtype: torch.dtype, gpus: list[str]) -> None:
        """Begins a stream of the weights to the engines on `gpus`, each from its own rank."""
        weights = tensor_streams.weights(self.own_module.model, dtype, checkpoint_names=True)
        reads = self.spec.sharded or ipc.gpu_id(self._device) in gpus
        self._ipc_chunks = chunked(weights if reads else ())

    def next_handle(self, gpus: list[str], with_checksums: bool) -> ipc.Handle | None:
        """Exports the next chunk. Returns None at the end, or if this GPU isn't among `gpus`."""
        self._ipc_buffer = None
        chunk = next(self._ipc_chunks, None)  # on every rank, since all gather shards together
        if chunk is None or ipc.gpu_id(self._device) not in gpus:
            return None
        self._ipc_buffer, handle = ipc.export(chunk, self._device, with_checksums)
        chunk.clear()  # Its generator still refers to it.
        return handle

    def close_ipc(self) -> None:
        self._ipc_chunks, self._ipc_buffer = iter(()), None
        self._release_gpu()

    def shutdown(self) -> None:
        self._chunks = iter(())
        super().shutdown()
