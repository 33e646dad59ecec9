"""A faster matmul for the few rows of a decoding step, on a CPU in fp32."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

# For these row counts, MKL is twice as fast if the weights are the left factor. Otherwise it isn't.
ROWS = range(16, 49)


def install(model: Any) -> None:
    for layer in model.modules():
        if type(layer) is nn.Linear and layer.weight.dtype == torch.float32:
            layer.forward = partial(_linear, layer)  # type: ignore[method-assign]


def _linear(layer: nn.Linear, inputs: Tensor) -> Tensor:
    if inputs.numel() // layer.in_features not in ROWS:
        return nn.functional.linear(inputs, layer.weight, layer.bias)
    outputs = (layer.weight @ inputs.reshape(-1, layer.in_features).T).T.contiguous()
    outputs = outputs if layer.bias is None else outputs.add_(layer.bias)
    return outputs.view(*inputs.shape[:-1], -1)
