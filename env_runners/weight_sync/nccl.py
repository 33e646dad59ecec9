"""Broadcasts chunks from GPU to GPU, over the NCCL communicator of vLLM's weight transfer.

vLLM's own sender gives every engine the same rank, and its receiver doesn't say what it loaded.
"""

from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from env_runners.weight_sync.chunks import Chunk


class Rendezvous(NamedTuple):
    host: str
    port: int
    size: int  # the sender, which is rank 0, and every GPU of every engine


def connect(group: Rendezvous, rank: int, device: torch.device) -> Any:
    """Join the group and return its communicator. Blocks until all ranks have joined."""
    from vllm.distributed.weight_transfer.nccl_common import stateless_init_process_group

    torch.cuda.set_device(device)  # It is set for each thread.
    return stateless_init_process_group(group.host, group.port, rank, group.size, device)


def _broadcast(communicator: Any, chunk: Chunk, device: torch.device) -> None:
    for tensor in chunk.values():
        communicator.broadcast(tensor, src=0)
    torch.get_device_module(device).synchronize()


@dataclass(frozen=True)
class Announcement:
    """The shapes and dtypes of a chunk that the sender has begun to broadcast."""

    tensors: dict[str, tuple[torch.Size, torch.dtype]]

    def receive(self, communicator: Any, device: torch.device) -> Chunk:
        chunk = Chunk(
            (name, torch.empty(shape, dtype=dtype, device=device))
            for name, (shape, dtype) in self.tensors.items()
        )
        _broadcast(communicator, chunk, device)
        return chunk


class Sender:
    """Broadcasts in a thread, since the receivers are told only once `send` returns."""

    def __init__(self, group: Rendezvous, device: torch.device) -> None:
        self.group, self._device = group, device
        self._thread = ThreadPoolExecutor(1)
        self._communicator = self._thread.submit(connect, group, 0, device)
        self._previous: Future[Any] = self._communicator

    def send(self, chunk: Chunk) -> Announcement:
        self._previous.result()
        chunk = Chunk((name, tensor.contiguous()) for name, tensor in chunk.items())
        # Gathers and casts must be done before another stream reads their results.
        torch.get_device_module(self._device).synchronize()
        communicator = self._communicator.result()
        self._previous = self._thread.submit(_broadcast, communicator, chunk, self._device)
        return Announcement({name: (tensor.shape, tensor.dtype) for name, tensor in chunk.items()})
