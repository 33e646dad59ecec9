"""Matrix products by the faster of torch's two libraries for a CPU.

torch gives bf16 products to oneDNN and fp32 ones to MKL, which uses AVX-512 only on Intel's CPUs.
On AMD's that have it, oneDNN is twice as fast in fp32.
"""

from typing import Any

import torch
from torch import Tensor

_has = torch.cpu.get_capabilities().get
# Only AMD has SSE4a.
PREFERS_ONEDNN = bool(_has("sse4a") and _has("avx512_f") and torch.backends.mkldnn.is_available())
MIN_MULTIPLICATIONS = 2**20  # In a smaller product, the call to oneDNN costs more than it saves.
PACKED_FOR_ROWS = 32  # A hint: a packed weight serves any number.


def suits_onednn(device: torch.device, dtype: torch.dtype) -> bool:
    return PREFERS_ONEDNN and device.type == "cpu" and dtype == torch.float32


def matmul(left: Tensor, right: Tensor) -> Tensor:
    """Multiply two matrices, outside autograd."""
    small = len(left) * right.numel() < MIN_MULTIPLICATIONS
    if small or not suits_onednn(left.device, left.dtype):
        return left @ right
    # With any other strides, oneDNN would take its reference kernel.
    weight = right.T if right.is_contiguous() else right.T.contiguous()
    return onednn_linear(left, weight)


def onednn_linear(inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Compute torch's `linear` with oneDNN, outside autograd. The weight may be packed."""
    return torch.ops.mkldnn._linear_pointwise.default(inputs, weight, bias, "none", [], "")


def pack(weight: Tensor) -> Tensor:
    """Copy a weight to oneDNN's own layout, which each product would otherwise make afresh."""
    return torch.ops.mkldnn._reorder_linear_weight(weight.detach().contiguous(), PACKED_FOR_ROWS)


def forward(layer: torch.nn.Linear, inputs: Tensor) -> Tensor:
    return linear(inputs, layer.weight, layer.bias)


def linear(inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Compute torch's `linear`, and its gradients, with `matmul`."""
    # A compiler picks its own kernels, and would make a graph for each side of the size limit.
    if torch.compiler.is_compiling() or not suits_onednn(inputs.device, inputs.dtype):
        return torch.nn.functional.linear(inputs, weight, bias)
    outputs = _Linear.apply(inputs.reshape(-1, inputs.shape[-1]), weight, bias)
    return outputs.view(*inputs.shape[:-1], len(weight))


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(inputs if ctx.needs_input_grad[1] else None, weight)
        outputs = matmul(inputs, weight.T)
        return outputs if bias is None else outputs.add_(bias)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        (upstream,), (inputs, weight), needs = gradients, ctx.saved_tensors, ctx.needs_input_grad
        return (
            matmul(upstream, weight) if needs[0] else None,
            matmul(upstream.T, inputs) if needs[1] else None,
            upstream.sum(0) if needs[2] else None,
        )
