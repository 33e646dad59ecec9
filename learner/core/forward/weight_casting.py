"""Casts trained weights once for a whole optimizer step, where autocast would in every pass."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn.utils.stateless import _reparametrize_module


@contextmanager
def cast_once(model: nn.Module, dtype: torch.dtype) -> Iterator[None]:
    """Puts copies in the place of the fp32 weights. Their gradients still add up in fp32."""
    copies: dict[str, Tensor] = {}
    for name, master in model.named_parameters():
        # FSDP's are of another type, and it casts them itself as it gathers them.
        if master.requires_grad and master.dtype != dtype and not hasattr(master, "device_mesh"):
            copies[name] = nn.Parameter(master.detach().to(dtype))
            copies[name].register_post_accumulate_grad_hook(partial(_accumulate, master))
    with _reparametrize_module(model, copies, tie_weights=True, stack_weights=True):
        yield


def _accumulate(master: Tensor, copy: Tensor) -> None:
    gradient, copy.grad = copy.grad, None
    assert gradient is not None
    master.grad = gradient.float() if master.grad is None else master.grad.add_(gradient)
