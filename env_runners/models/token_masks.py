"""Which tokens a grammar allowed, and how engine and learner apply that to logits."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

# Bit j of byte k allows token 8k + j, and tokens past the end aren't allowed. None allows all.
Mask = bytes | None
FORCED = b""  # stands for a mask that allowed one token, which the model then didn't choose
EXCLUDED = -1e9  # Finite, since an entropy multiplies each logit by its probability.


def exp_excluded_(logprobs: Tensor) -> Tensor:
    """Exponentiate in place, as `exp_` does, which on a CPU is slow for excluded tokens."""
    return logprobs.mul_(math.log2(math.e)).exp2_()


class TokenMasks(NamedTuple):
    """The masks of N tokens, of which M are distinct."""

    table: Tensor  # [M, ceil(V / 8)] bytes
    rows: Tensor  # [N]

    @classmethod
    def of(cls, masks: Sequence[Mask], vocabulary: int) -> "TokenMasks":
        width = -(-vocabulary // 8)
        numbers: dict[Mask, int] = {None: 0}  # A table of one row would be compiled for anew.
        rows = [numbers.setdefault(mask, len(numbers)) for mask in masks]
        whole = (b"\xff" * width if one is None else one.ljust(width, b"\0") for one in numbers)
        table = np.stack([np.frombuffer(one, np.uint8, width) for one in whole])
        return cls(torch.from_numpy(table), torch.tensor(rows))

    def columns(self, start: int, stop: int) -> "TokenMasks":
        """The masks of the tokens from `start`, which is a multiple of 8."""
        return self._replace(table=self.table[:, start // 8 : -(-stop // 8)].contiguous())

    def apply_(self, logits: Tensor) -> Tensor:
        """Lower the excluded ones among logits [N, V], so that they get no probability."""
        values = torch.arange(256, device=logits.device)
        penalties = (~values[:, None] >> values[:8] & 1) * EXCLUDED  # [256, 8]
        own = torch.nn.functional.embedding(self.table[self.rows].int(), penalties.to(logits.dtype))
        return logits.add_(own.flatten(1)[:, : logits.shape[1]])
