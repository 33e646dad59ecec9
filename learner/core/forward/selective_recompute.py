"""Halves what a forward pass keeps, by computing its cheapest results again in the backward pass.

Autograd keeps the factors of a product and the input of an activation. Where the next operation
would keep their result too, or a cast of it, it is recomputed. That covers the norms and gated
MLPs of any model, and the gradient stays the same to the last bit. PyTorch's selective
checkpointing can do the same, but makes a CPU's update about a tenth slower.
"""

from collections.abc import Callable
from operator import call
from typing import Any

from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks
from torch.nn.functional import gelu, silu

# By the name of the node that made the result.
FORMULAS: dict[str, Callable[[Any], Tensor]] = {
    "MulBackward0": lambda node: node._saved_self * node._saved_other,
    "SiluBackward0": lambda node: silu(node._saved_self),
    "GeluBackward0": lambda node: gelu(node._saved_self, approximate=node._saved_approximate),
}


def cheap_results() -> saved_tensors_hooks:
    """Turns it on. Not for checkpointed layers, which hand out each saved tensor only once."""
    return saved_tensors_hooks(_pack, call)


def _pack(tensor: Tensor) -> Callable[[], Tensor]:
    whole = tensor if tensor._base is None else tensor._base
    node: Any = whole.grad_fn
    if type(node).__name__ == "ToCopyBackward0":
        node = node.next_functions[0][0]
    formula = FORMULAS.get(type(node).__name__)
    as_made = tensor.grad_fn is not None and whole._version == 0 and whole.is_contiguous()
    # A factor is kept only if the other needs a gradient.
    if formula is None or not as_made or not all(source for source, _ in node.next_functions):
        kept = tensor.detach()  # or a node that keeps its own result would never be freed
        return lambda: kept
    dtype, view = whole.dtype, (tensor.shape, tensor.stride(), tensor.storage_offset())
    return lambda: formula(node).to(dtype).contiguous().as_strided(*view)
