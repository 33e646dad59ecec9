"""A learner's side of the IPC transport."""

from collections.abc import Collection, Iterator

import torch

from env_runners.weight_sync import ipc
from env_runners.weight_sync.chunks import Chunk


class IpcSender:
    """Exports one chunk at a time, and keeps it until it is asked for the next."""

    def __init__(self, chunks: Iterator[Chunk], device: torch.device) -> None:
        self._chunks, self._device = chunks, device
        self._buffer: torch.Tensor | None = None

    def export_next(self, gpus: Collection[str], with_checksums: bool) -> ipc.Handle | None:
        """Returns None at the end, or if this GPU isn't among those with an engine waiting."""
        self._buffer = None
        chunk = next(self._chunks, None)  # Even so, since all ranks gather shards together.
        if chunk is None or ipc.gpu_id(self._device) not in gpus:
            return None
        self._buffer, handle = ipc.export(chunk, self._device, with_checksums)
        chunk.clear()  # Its generator still refers to it.
        return handle
