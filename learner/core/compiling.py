"""Kernels that are compiled for a GPU."""

from collections.abc import Callable
from functools import cache
from typing import TypeVar, cast

import torch

Function = TypeVar("Function", bound=Callable)


def compiles_on(device: torch.device) -> bool:
    """On a CPU, compiling takes minutes and a C++ compiler, and FlexAttention has no gradient."""
    return device.type == "cuda"


def compiled(function: Function) -> Function:
    return cast(Function, _compile(function))


@cache
def _compile(function: Callable) -> Callable:
    """Once for all lengths. `fullgraph` turns too many recompilations into an error.

    Otherwise torch would go on uncompiled, and FlexAttention would build every score of the pack.
    """
    from torch.fx.experimental import _config

    # By default, sizes that happen to be equal in the first call are taken to be so always.
    separate_sizes = _config.patch(use_duck_shape=False)  # type: ignore[attr-defined]
    return separate_sizes(torch.compile(function, dynamic=True, fullgraph=True))
