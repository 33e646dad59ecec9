"""`torch.compile` as the GPU's path uses it, and the error for a kernel that fails."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache

import torch

# A layer has a graph for each kind of attention, with gradients, without, and as the reference.
MAX_GRAPHS = 24
# Inductor can't put a symbolic float, such as a cap on the scores, into attention's kernel.
DYNAMO_OPTIONS = {"specialize_float": True, "recompile_limit": MAX_GRAPHS}


class KernelError(RuntimeError):
    def __str__(self) -> str:
        return (
            f"A compiled kernel failed on this GPU: {self.args[0]}\nSet share_prefixes: false to "
            "train on padded batches, which compiles nothing and is slower."
        )


def compiles_on(device: torch.device) -> bool:
    # On a CPU, compiling takes minutes and gains nothing, and FlexAttention has no gradient.
    return device.type == "cuda"


@cache
def compiled(function: Callable) -> Callable:
    """Compiles once for all lengths. `fullgraph` turns too many recompilations into an error.

    Otherwise torch would go on uncompiled, and FlexAttention would build every score of the pack.
    """
    from torch.fx.experimental import _config

    # By default, sizes that happen to be equal in the first call are taken to be so always.
    separate_sizes = _config.patch(use_duck_shape=False)  # type: ignore[attr-defined]
    constants = torch._dynamo.config.patch(DYNAMO_OPTIONS)
    return separate_sizes(constants(torch.compile(function, dynamic=True, fullgraph=True)))


@contextmanager
def explain_kernel_errors() -> Iterator[None]:
    """Turns a compiler's error into a KernelError. Backward passes compile too, on first use."""
    try:
        yield
    except Exception as error:
        compilers = "torch._dynamo", "torch._inductor", "triton"
        if not type(error).__module__.startswith(compilers):
            raise
        cause = getattr(error, "inner_exception", error)
        raise KernelError(f"{type(cause).__name__}: {cause}".partition("\n")[0]) from error
