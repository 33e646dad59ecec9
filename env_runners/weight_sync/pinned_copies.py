"""Non-blocking copies between a GPU and the host, through pinned memory."""

from collections.abc import Iterable, Iterator
from typing import Any

import torch

from env_runners.weight_sync.chunks import Chunk


def sent_to(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    """Copy a tensor to a device. Without pinning, the host would wait for the GPU's queue."""
    if tensor.is_cpu and device.type == "cuda":
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device)


def downloaded(chunks: Iterable[Chunk], device: torch.device, keep: bool) -> Iterator[Chunk]:
    """Yield chunks on the host, while the GPU casts and copies the next.

    Without `keep` the chunks come out empty, but are made at the same pace.
    """
    if device.type == "cpu":
        yield from chunks
        return
    under_way: list[tuple[Chunk, Any]] = []

    def oldest() -> Chunk:
        chunk, copied = under_way.pop(0)
        copied.synchronize()
        return chunk

    for chunk in chunks:
        # Without blocking, torch copies into pinned memory.
        chunk = Chunk((name, t.to("cpu", non_blocking=True)) for name, t in chunk.items() if keep)
        under_way.append((chunk, torch.cuda.current_stream(device).record_event()))
        if len(under_way) > 1:
            yield oldest()
    if under_way:
        yield oldest()
