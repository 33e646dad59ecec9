"""How much a pass may hold in memory, and how that shrinks when memory runs out."""

import errno
import re

import torch
from torch.distributed import DistBackendError

from learner.core.policy import Policy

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


def out_of_gpu_memory(error: BaseException) -> bool:
    if isinstance(error, RanOut | Stuck):
        return not out_of_host_memory(error)
    if isinstance(error, torch.AcceleratorError | DistBackendError):
        return "out of memory" in str(error)  # They stand for any of CUDA's or NCCL's errors.
    plain = type(error) is RuntimeError and GPU_ALLOCATORS.match(str(error))
    return bool(plain) or isinstance(error, torch.OutOfMemoryError)


def out_of_host_memory(error: BaseException) -> bool:
    if isinstance(error, RanOut | Stuck):  # All that these keep of their cause is its message.
        return bool(CPU_ALLOCATOR.search(str(error)))
    if isinstance(error, OSError):
        return error.errno == errno.ENOMEM
    plain = type(error) is RuntimeError and CPU_ALLOCATOR.match(str(error))
    return bool(plain) or isinstance(error, MemoryError)


class RanOut(MemoryError):
    """Of memory, on some rank. All ranks raise it at the same point, so none is left waiting."""


class Stuck(MemoryError):
    """This rank can't make the collectives that the others are waiting in."""


class Room:
    """Lasts as long as its learner, so that later updates don't run out in the same way."""

    def __init__(self, max_tokens: int) -> None:
        self.max_tokens = self._planned = max_tokens
        self.longest_fitted = 0  # the tokens of the longest sample that was tried on its own

    def shrink(self, policy: Policy, longest: int, total: int) -> bool:
        """After a failure on samples of so many tokens. False if nothing is left to try."""
        if (tried := min(self.max_tokens, total)) > longest:
            # The longest sample goes whole, so micro-batches smaller than it would save nothing.
            self.max_tokens = max(longest, tried // 2)
        elif policy.layers() and not policy.recomputes:
            policy.recomputes, self.max_tokens = True, self._planned
        else:
            return False
        return True
