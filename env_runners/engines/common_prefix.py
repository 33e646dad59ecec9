"""A decoding step's attention to the tokens that all prompts start with, by oneDNN on a CPU.

Their keys and values are packed once for a batch, and meet all rows' queries in one product.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from env_runners.models import cpu_matmul

MIN_LENGTH = 512  # A shorter prefix saves less than the further calls cost.

# The kernel behind `scaled_dot_product_attention`, which also returns each query's log-sum-exp.
_KERNEL = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu


class CommonPrefix:
    """The first `length` places of a batch's cache, which are the same in every row."""

    def __init__(self, length: int) -> None:
        self._length = length
        self._packed: dict[Any, list[tuple[Tensor, Tensor]]] = {}  # by module and kv head

    def attend(
        self,
        module: Any,
        query: Tensor,  # [rows, kv heads, Q, D]
        key: Tensor,  # [rows, kv heads, K, D]
        value: Tensor,
        mask: Tensor,  # [rows, 1, Q, K] to add to the scores
        scale: float,
    ) -> Tensor:
        common, own = slice(self._length), slice(self._length, None)
        if module not in self._packed:
            # One more place stands for all of a row's own. Scores need fp32 to be told apart.
            keys, values = (pad(x[0, :, common], (0, 0, 0, 1)) for x in (key, value))
            heads = zip(keys.float() * scale, values.mT, strict=True)
            self._packed[module] = [(cpu_matmul.pack(k), cpu_matmul.pack(v)) for k, v in heads]
        rest = key[:, :, own], value[:, :, own]
        output, normalisers = _KERNEL(query, *rest, attn_mask=mask[..., own], scale=scale)
        for head, (keys, values) in enumerate(self._packed[module]):
            scores = cpu_matmul.onednn_linear(query[:, head].float(), keys)
            scores[..., -1] = normalisers[:, head]
            weights = scores.softmax(-1).to(value.dtype)
            output[:, head].mul_(weights[..., -1:]).add_(cpu_matmul.onednn_linear(weights, values))
        return output
