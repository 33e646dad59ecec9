"""Faster linear layers for the few rows of a decoding step, on a CPU."""

from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor, nn

from env_runners.models import cpu_matmul

# For these row counts, MKL is twice as fast if the weights are the left factor. Otherwise it isn't.
ROWS = range(16, 49)
MAX_PACKED_BYTES = 1 << 30  # Packed weights are copies: some models also read a layer's own.
MIN_PACKED_WEIGHTS = 1 << 16  # A smaller layer gains nothing.


def install(model: Any) -> None:
    """Replace the layers' forward passes. Call it again whenever their weights change."""
    bytes_left = MAX_PACKED_BYTES
    for layer in (layer for layer in model.modules() if type(layer) is nn.Linear):
        weight = layer.weight
        if not cpu_matmul.PREFERS_ONEDNN:
            if weight.dtype == torch.float32:
                vars(layer)["forward"] = partial(_weights_first, layer)
        elif weight.numel() >= MIN_PACKED_WEIGHTS and weight.nbytes <= bytes_left:
            vars(layer)["forward"] = _PackedForward(layer)
            bytes_left -= weight.nbytes
        else:
            vars(layer)["forward"] = partial(cpu_matmul.forward, layer)


class _PackedForward:
    """A linear layer's forward pass, with the weights that it has when it is first called."""

    def __init__(self, layer: nn.Linear) -> None:
        self._layer = layer

    @cached_property
    def _packed(self) -> Tensor:
        return cpu_matmul.pack(self._layer.weight)

    def __call__(self, inputs: Tensor) -> Tensor:
        return cpu_matmul.onednn_linear(inputs, self._packed, self._layer.bias)


def _weights_first(layer: nn.Linear, inputs: Tensor) -> Tensor:
    if inputs.numel() // layer.in_features not in ROWS:
        return nn.functional.linear(inputs, layer.weight, layer.bias)
    outputs = (layer.weight @ inputs.reshape(-1, layer.in_features).T).T.contiguous()
    outputs = outputs if layer.bias is None else outputs.add_(layer.bias)
    return outputs.view(*inputs.shape[:-1], -1)
