"""Recognises out-of-memory errors, and tells the GPU's from the host's."""

import errno
import re

import torch
from torch.distributed import DistBackendError

# These come as plain RuntimeErrors, so only their exact opening words tell them from others.
# vLLM puts its own before those of a worker.
IN_A_WORKER = r"(Worker failed with error ')?"
GPU_ALLOCATORS = re.compile(
    IN_A_WORKER + r"(CUDA out of memory|CUDA [Ee]rror: (out of memory|CUBLAS_STATUS_ALLOC_FAILED)"
    r"|cuDNN error: \w+_ALLOC\w*_FAILED|Triton Error \[CUDA\]: out of memory)"
)
CPU_ALLOCATOR = re.compile(r"\[enforce fail at alloc_cpu\.cpp:\d+\].*DefaultCPUAllocator: ")


def out_of_memory(error: BaseException) -> bool:
    return out_of_gpu_memory(error) or out_of_host_memory(error)


def is_recoverable(error: BaseException) -> bool:
    return out_of_memory(error) and not isinstance(error, UnrecoverableOOM)


def out_of_gpu_memory(error: BaseException) -> bool:
    if isinstance(error, CollectiveOOM | UnrecoverableOOM):
        return not out_of_host_memory(error)
    if isinstance(error, torch.AcceleratorError | DistBackendError):
        return "out of memory" in str(error)  # They stand for any of CUDA's or NCCL's errors.
    plain = type(error) is RuntimeError and GPU_ALLOCATORS.match(str(error))
    return bool(plain) or isinstance(error, torch.OutOfMemoryError)


def out_of_host_memory(error: BaseException) -> bool:
    if isinstance(error, CollectiveOOM):
        return isinstance(error, CollectiveHostOOM)
    if isinstance(error, UnrecoverableOOM):  # All that it keeps of its cause is the message.
        return bool(CPU_ALLOCATOR.search(str(error)))
    if isinstance(error, OSError):
        return error.errno == errno.ENOMEM
    plain = type(error) is RuntimeError and CPU_ALLOCATOR.match(str(error))
    return bool(plain) or isinstance(error, MemoryError)


class CollectiveOOM(MemoryError):
    """Some rank ran out of memory. All raise it at the same point, so none is left waiting."""


class CollectiveHostOOM(CollectiveOOM):
    """Some rank ran out of host memory."""


class UnrecoverableOOM(MemoryError):
    """This rank ran out of memory, and can't make the collectives that others wait in."""
