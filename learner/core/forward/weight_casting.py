"""Casts trained weights once for a whole optimizer step, where autocast would in every pass."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

import torch
from torch import Tensor, nn


@contextmanager
def cast_once(model: nn.Module, dtype: torch.dtype) -> Iterator[None]:
    """Puts copies in the place of the fp32 weights. Their gradients still add up in fp32."""
    places = [
        (module, name, master)
        for module in model.modules()
        for name, master in module.named_parameters(recurse=False)
        # FSDP's are of another type, and it casts them itself as it gathers them.
        if master.requires_grad and master.dtype != dtype and not hasattr(master, "device_mesh")
    ]
    copies: dict[Tensor, nn.Parameter] = {}
    try:
        for module, name, master in places:
            if master not in copies:  # It may be tied to another.
                copies[master] = nn.Parameter(master.detach().to(dtype))
                copies[master].register_post_accumulate_grad_hook(partial(_hand_over, master))
            module._parameters[name] = copies[master]
        yield
    finally:
        for module, name, master in places:
            module._parameters[name] = master


def _hand_over(master: Tensor, copy: Tensor) -> None:
    gradient, copy.grad = copy.grad, None
    assert gradient is not None
    master.grad = gradient.float() if master.grad is None else master.grad.add_(gradient)
