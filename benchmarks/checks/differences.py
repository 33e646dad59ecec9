"""How far apart two results are, and how far rounding can take them."""

from collections.abc import Iterable

import torch
from torch import Tensor

# Of one kernel. fp32 rounds to 6e-8 and bf16 to 4e-3. A kernel rounds a few times to its inputs'
# type, and adds up hundreds of terms in fp32. TF32 in place of fp32 would be off by 1e-3.
KERNEL_TOLERANCES = {torch.float32: 1e-4, torch.bfloat16: 2e-2}


def relative_error(actual: Tensor, expected: Tensor) -> float:
    actual, expected = (x.detach().cpu().double() for x in (actual, expected))
    return float((actual - expected).norm() / expected.norm())


def worst_error(actual: Iterable[Tensor], expected: Iterable[Tensor]) -> float:
    """Tensor by tensor, so that a small one can't hide. Python's own `max` would drop a NaN."""
    errors = [relative_error(*pair) for pair in zip(actual, expected, strict=True)]
    return float(torch.tensor(errors).max())
