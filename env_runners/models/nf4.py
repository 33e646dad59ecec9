"""A frozen base in NF4, quantised as vLLM's plugin does it, so that both hold the same numbers."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from env_runners.models.introspection import linear_layers, stored_tensors

BLOCK = 64  # weights that share a scale
BYTES_PER_WEIGHT = 1 / 2 + 4 / BLOCK
SCALES = "nf4_scales"  # They stay in fp32.


def count(model: Any) -> int:
    return sum(layer.weight.numel() for layer in linear_layers(model).values())


def quantise(model: Any, device: torch.device) -> None:
    """Quantise the linear layers. Add any adapter first: peft doesn't know `Nf4Linear`."""
    for name, layer in linear_layers(model).items():
        model.set_submodule(name, Nf4Linear(layer, device))


def restored(model: Any) -> Iterator[tuple[str, Tensor]]:
    """Yield the model's stored tensors, with quantised ones dequantised to fp32."""
    for name, tensor in stored_tensors(model).items():
        owner, _, leaf = name.rpartition(".")
        if leaf == "weight" and isinstance(layer := model.get_submodule(owner), Nf4Linear):
            scales = layer.nf4_scales.cpu()
            yield name, _dequantise(tensor.cpu(), scales, layer.shape, torch.float32)
        elif leaf != SCALES:
            yield name, tensor


class Nf4Linear(nn.Module):
    """A frozen NF4 layer. On some CPUs bitsandbytes' own repacks, and loses its gradient."""

    def __init__(self, layer: nn.Linear, device: torch.device) -> None:
        from bitsandbytes import functional

        super().__init__()
        weight = layer.weight.detach().to(device).contiguous()
        packed, state = functional.quantize_4bit(
            weight, blocksize=BLOCK, compress_statistics=True, quant_type="nf4"
        )
        scales = functional.dequantize_blockwise(state.absmax, state.state2) + state.offset
        self.weight = nn.Parameter(packed, requires_grad=False)
        self.nf4_scales = nn.Parameter(scales.float(), requires_grad=False)
        self.bias, self.shape = layer.bias, tuple(weight.shape)

    def forward(self, inputs: Tensor) -> Tensor:
        if torch.is_autocast_enabled(kind := inputs.device.type):
            inputs = inputs.to(torch.get_autocast_dtype(kind))
        outputs = _Nf4Matmul.apply(inputs, self.weight, self.nf4_scales, self.shape)
        return outputs if self.bias is None else outputs + self.bias


class _Nf4Matmul(torch.autograd.Function):
    """A matmul that saves only the packed weight for the backward pass."""

    @staticmethod
    def forward(ctx: Any, inputs: Tensor, packed: Tensor, scales: Tensor, shape: Any) -> Tensor:
        ctx.save_for_backward(packed, scales)
        ctx.shape = shape
        return torch.ops.bitsandbytes.gemm_4bit(inputs, packed, shape, scales, BLOCK, "nf4")

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        packed, scales = ctx.saved_tensors
        return gradient @ _dequantise(packed, scales, ctx.shape, gradient.dtype), None, None, None


def _dequantise(packed: Tensor, scales: Tensor, shape: Any, dtype: torch.dtype) -> Tensor:
    return torch.ops.bitsandbytes.dequantize_4bit(packed, scales, BLOCK, "nf4", shape, dtype)
