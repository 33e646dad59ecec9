"""Attention over a prefix tree as plain matrix products, for CPUs where oneDNN is the faster.

There torch's fused kernel multiplies with MKL, and in fp32 only. Here the heads that share a key
are further rows of one product.
"""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from env_runners.models.cpu_matmul import matmul

BLOCK_SIZE = 128
KEY_MULTIPLE = 16  # oneDNN generates a kernel for each new shape.


class QueryBlock(NamedTuple):
    rows: slice  # Q of them
    keys: Tensor  # [K] the path to the block, the block itself, and padding
    mask: Tensor  # [Q, K or fewer] to add to the last keys' scores: 0 or -inf


def plan(ends: np.ndarray) -> Iterator[QueryBlock]:
    for start in range(0, len(ends), BLOCK_SIZE):
        stop = min(start + BLOCK_SIZE, len(ends))
        keys = np.flatnonzero(ends[:stop] > start)
        keys = np.pad(keys, (0, -len(keys) % KEY_MULTIPLE), constant_values=-1)
        # The first keys are on the path to every query, and need no mask.
        last, queries = keys[(ends[:start] >= stop).sum() :], np.arange(start, stop)[:, None]
        visible = torch.from_numpy((last >= 0) & (last <= queries) & (queries < ends[last]))
        mask = torch.where(visible, 0.0, -torch.inf)
        yield QueryBlock(slice(start, stop), torch.from_numpy(keys.clip(0)), mask)


def attend(
    query: Tensor, key: Tensor, value: Tensor, blocks: Sequence[QueryBlock], scale: float
) -> Tensor:
    """Takes and returns [1, heads, T, D]. The backward pass computes each softmax again."""
    return _Attention.apply(query, key, value, blocks, scale)


def _rows(tensor: Tensor, block: QueryBlock, key_heads: int) -> Tensor:
    """Views a block's rows of [1, heads, T, D] as [kv heads, heads of each, Q, D]."""
    return tensor[0, :, block.rows].unflatten(0, (key_heads, -1))


def _softmax(queries: Tensor, keys: Tensor, mask: Tensor) -> Tensor:
    """Computes in fp32, since some models' scores are too large for bf16 to tell apart."""
    scores = matmul(queries.float(), keys.T)
    scores.unflatten(0, (-1, len(mask)))[..., -mask.shape[1] :].add_(mask)
    return torch.softmax(scores, -1, out=scores).to(queries.dtype)


def _add_product(total: Tensor, keys: Tensor, of_scores: Tensor, rows: Tensor) -> None:
    """Adds `of_scores.T @ rows` to the rows `keys` of `total`."""
    # In fp32, oneDNN copies a left factor that is transposed, so that had better be the small one.
    turned = rows.dtype == torch.float32
    product = matmul(rows.T, of_scores).T if turned else matmul(of_scores.T, rows)
    total.index_add_(0, keys, product.float().contiguous())


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        blocks: Sequence[QueryBlock],
        scale: float,
    ) -> Tensor:
        ctx.save_for_backward(query, key, value)
        ctx.blocks, ctx.scale = blocks, scale
        # Tokens first in memory, as the next layer takes them.
        output = query.new_empty(1, query.shape[2], query.shape[1], value.shape[3]).transpose(1, 2)
        k, v = (key[0].float() * scale).contiguous(), value[0].contiguous()
        for block in blocks:
            seen = (x.index_select(1, block.keys) for x in (k, v))
            rows = (_rows(x, block, len(k)) for x in (query, output))
            for keys, values, queries, result in zip(*seen, *rows, strict=True):
                weights = _softmax(queries.flatten(0, 1), keys, block.mask)
                result.copy_(matmul(weights, values).view_as(result))
        return output

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        query, key, value = ctx.saved_tensors
        k, v = (key[0].float() * ctx.scale).contiguous(), value[0].contiguous()
        query_grad, dtype = torch.empty_like(query), query.dtype
        key_grad, value_grad = (torch.zeros_like(x, dtype=torch.float32) for x in (k, v))
        for block in ctx.blocks:
            seen = (x.index_select(1, block.keys) for x in (k, v))
            rows = (_rows(x, block, len(k)).flatten(1, 2) for x in (query, *gradients))
            results = _rows(query_grad, block, len(k))
            for head, (keys, values, queries, upstream) in enumerate(
                zip(*seen, *rows, strict=True)
            ):
                weights, result = _softmax(queries, keys, block.mask), results[head]
                of_weights = matmul(upstream, values.T)
                of_scores = torch._softmax_backward_data(of_weights, weights, -1, dtype)
                result.copy_(matmul(of_scores, keys.to(dtype)).view_as(result))
                _add_product(key_grad[head], block.keys, of_scores, queries)
                _add_product(value_grad[head], block.keys, weights, upstream)
        return query_grad, key_grad.mul_(ctx.scale)[None], value_grad[None], None, None
