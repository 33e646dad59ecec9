"""CUDA's streams for tensors on a CPU, so that a missing wait gives wrong values, as on a GPU.

A copy on a second stream happens as late as CUDA allows, and fresh memory holds rubbish.
"""

from contextlib import ExitStack, contextmanager
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from learner.core.optim import cpu_offload

aten = torch.ops.aten


class Runtime:
    """Takes the place of `torch.cuda.cudart()`."""

    def __init__(self):
        self.pinned, self.allocations = {}, 0

    def cudaHostRegister(self, address, size, flags):
        self.pinned[address] = size
        self.allocations += 1
        return 0

    def cudaHostUnregister(self, address):
        del self.pinned[address]

    def holds(self, tensor):
        return any(0 <= tensor.data_ptr() - start < size for start, size in self.pinned.items())


class Stream:
    def __init__(self):
        self.copies, self.after = [], None

    def wait_stream(self, other):
        self.after = other
        if isinstance(other, SecondStream):
            self.copies += other.copies
            other.copies.clear()
        self.synchronize()

    def synchronize(self):
        copies, self.copies = self.copies, []
        for target, source in copies:
            target.copy_(source)


class SecondStream(Stream):
    def wait_stream(self, other):
        self.after = other


class Streams(TorchDispatchMode):
    """Whatever isn't pinned counts as the GPU's memory."""

    def __init__(self):
        super().__init__()
        self.runtime, self.second = Runtime(), SecondStream()
        self.first = self.current = Stream()

    @contextmanager
    def using(self, stream):
        self.current = stream
        yield
        self.current, stream.after = self.first, None

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if function is aten.copy_.default and args[2:] == (True,):  # without blocking
            assert self.current is self.first or self.current.after is self.first
            self.current.copies.append(args[:2])
            return args[0]
        result = function(*args, **kwargs or {})
        return result.fill_(77) if function is aten.empty_like.default else result


@contextmanager
def simulated():
    streams = Streams()
    with ExitStack() as stack:
        for owner, name, function in [
            (cpu_offload, "can_offload", lambda tensor: True),
            (cpu_offload, "_copy_stream", lambda device: streams.second),
            (torch.cuda, "cudart", lambda: streams.runtime),
            (torch.cuda, "current_stream", lambda device: streams.current),
            (torch.cuda, "stream", streams.using),
        ]:
            stack.enter_context(mock.patch.object(owner, name, function))
        yield stack.enter_context(streams)
