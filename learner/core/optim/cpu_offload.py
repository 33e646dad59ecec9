"""Keeps tensors in pinned host memory between updates, to leave a shared GPU to its engine."""

import errno
import mmap
import weakref
from collections.abc import Iterable, Sequence
from functools import cache
from itertools import accumulate

import numpy as np
import torch
from torch import Tensor

ALIGNMENT = 64  # bytes, as torch's own allocator has it
PORTABLE = 1  # cudaHostRegisterPortable: pinned for every GPU of the process


def can_offload(tensor: Tensor) -> bool:
    """Whether offloading gains anything: a CPU's tensors are in host memory already."""
    return tensor.is_cuda


def pinned_zeros(templates: Sequence[Tensor]) -> list[Tensor]:
    """Makes a tensor like each template, in one allocation that lasts as long as any of them.

    torch's `pin_memory` would round each up to a power of two, and never give the memory back.
    """
    if not templates:
        return []
    sizes = (-(-max(1, template.nbytes) // ALIGNMENT) * ALIGNMENT for template in templates)
    *starts, total = accumulate(sizes, initial=0)
    memory, tensors = _pinned_bytes(total), []
    for template, start in zip(templates, starts, strict=True):
        # Not a view of the whole: pickling one would take all the others along.
        count = max(1, template.numel())
        strides = torch.empty_like(template, device="meta").stride()
        flat = torch.frombuffer(memory, dtype=template.dtype, count=count, offset=start)
        tensors.append(flat.as_strided(template.shape, strides))
    return tensors


def _pinned_bytes(size: int) -> np.ndarray:
    # Whole pages of its own, since CUDA refuses to pin a page twice.
    memory, runtime = np.frombuffer(mmap.mmap(-1, size), np.uint8), torch.cuda.cudart()
    if code := int(runtime.cudaHostRegister(memory.ctypes.data, size, PORTABLE)):
        raise OSError(
            errno.ENOMEM,
            f"The host can't pin the {size / 2**30:.1f} GiB that a learner offloads to it (CUDA "
            f"error {code}). Give the node more host memory, or the engines GPUs of their own.",
        )
    weakref.finalize(memory, runtime.cudaHostUnregister, memory.ctypes.data).atexit = False
    return memory


def download(tensors: Sequence[Tensor], pinned: Sequence[Tensor]) -> None:
    """Copies tensors from their GPU, and waits once for all, so that the host may read them."""
    for tensor, target in zip(tensors, pinned, strict=True):
        target.copy_(tensor, non_blocking=True)
    if tensors:
        torch.cuda.current_stream(tensors[0].device).synchronize()


class Prefetch:
    """Copies pinned tensors to a GPU on a second stream, while the current one computes.

    Call `wait` before dropping it, or the copies may land in memory that has been reused.
    """

    def __init__(self, pinned: Sequence[Tensor], device: torch.device) -> None:
        self.pinned, self._device = pinned, device
        # All before any copy, so that running out of memory leaves none under way. And on the
        # current stream, since torch's allocator keeps each stream's free blocks to that stream.
        self._copies = [torch.empty_like(tensor, device=device) for tensor in pinned]
        stream = _copy_stream(device)
        stream.wait_stream(torch.cuda.current_stream(device))  # It may still use those blocks.
        with torch.cuda.stream(stream):
            for copy, tensor in zip(self._copies, pinned, strict=True):
                copy.copy_(tensor, non_blocking=True)

    def wait(self) -> list[Tensor]:
        """Returns the copies. The current stream waits for them, and the host doesn't."""
        torch.cuda.current_stream(self._device).wait_stream(_copy_stream(self._device))
        return self._copies


@cache
def _copy_stream(device: torch.device) -> torch.cuda.Stream:
    """The one stream for prefetching. torch reuses a few, so a new one could be FSDP's."""
    return torch.cuda.Stream(device)


class FrozenOffload:
    """Swaps frozen weights between the GPU and a host copy, which never needs refreshing."""

    def __init__(self, parameters: Iterable[Tensor]) -> None:
        frozen = [p for p in parameters if not p.requires_grad and can_offload(p)]
        download(frozen, pinned := pinned_zeros(frozen))
        self._places = [(p, p.device, copy) for p, copy in zip(frozen, pinned, strict=True)]

    def onload(self) -> None:
        """Queues the copies on the current stream, since the first pass needs them."""
        for parameter, device, copy in self._places:
            parameter.data = copy.to(device, non_blocking=True)

    def offload(self) -> None:
        for parameter, _, copy in self._places:
            parameter.data = copy
