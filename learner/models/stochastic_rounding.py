"""Rounds fp32 master weights to the precision that the policy computes in, or is saved in."""

import zlib
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from env_runners.models.loading import DTYPES


class Precisions(NamedTuple):
    """What a policy computes in, and what it is saved in."""

    policy: torch.dtype
    saved: torch.dtype

    @classmethod
    def of(cls, policy: str, save_precision: str) -> "Precisions":
        return cls(DTYPES[policy], DTYPES[policy if save_precision == "auto" else save_precision])


def precision_name(dtype: torch.dtype) -> str:
    return next(name for name in DTYPES if DTYPES[name] == dtype)


def round_stochastically(name: str, values: Tensor, dtype: torch.dtype) -> Tensor:
    """Converts to `dtype`, with stochastic rounding seeded by the tensor's name.

    Most of what training adds to a weight is under half of bf16's step, so rounding to the nearest
    value would give back the starting model. This keeps the change, on average.
    """
    if (values.dtype, dtype) != (torch.float32, torch.bfloat16):
        return values.to(dtype)
    rng = np.random.default_rng(zlib.crc32(name.encode()))
    noise = torch.from_numpy(rng.integers(1 << 16, size=values.shape, dtype=np.int32))
    # bf16 is the upper half of fp32's bits.
    bits = noise.to(values.device).add_(values.view(torch.int32)).bitwise_right_shift_(16)
    return bits.to(torch.int16).view(dtype)


def carried_over(name: str, master: Tensor, before: str, now: str) -> Tensor:
    """Returns master weights that give the same policy in `now` as these gave in `before`."""
    return round_stochastically(name, master.to(DTYPES[before]), DTYPES[now]).float()
