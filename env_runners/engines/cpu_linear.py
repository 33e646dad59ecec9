"""A linear layer's product for the few rows of a decoding step, on a CPU in fp32."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

# With so many rows, MKL is twice as fast if the weights are the left factor. Otherwise it isn't.
ROWS = range(16, 49)


def use_in(model: Any) -> None:
    for layer in model.modules():
        if type(layer) is nn.Linear and layer.weight.dtype == torch.float32:
            layer.forward = partial(_product, layer)  # type: ignore[method-assign]


def _product(layer: nn.Linear, inputs: Tensor) -> Tensor:
    if inputs.numel() // layer.in_features not in ROWS:
        return nn.functional.linear(inputs, layer.weight, layer.bias)
    outputs = (layer.weight @ inputs.reshape(-1, layer.in_features).T).T.contiguous()
    outputs = outputs if layer.bias is None else outputs.add_(layer.bias)
    return outputs.view(*inputs.shape[:-1], -1)
