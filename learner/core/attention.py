"""Attention over a prefix tree, as an implementation that transformers' models can select.

A GPU runs `fused_attention`. Elsewhere queries go in blocks. Depth first, all that a block can
see outside itself is on the path to its first token, so its keys number that path plus the block,
whatever the size of the tree.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from transformers import AttentionInterface

from learner.core import compiling, fused_attention
from learner.core.tree import Layout

NAME = "cohort_prefix_tree"

BLOCK_SIZE = 128  # Each query also pays for the rest of its block.


class Block(NamedTuple):
    start: int
    stop: int
    keys: Tensor  # the path to `start`, then the block itself
    lowest_position: int


class PrefixTree(NamedTuple):
    positions: Tensor  # [T]
    ends: Tensor  # [T]
    blocks: list[Block]  # for this module
    masks: fused_attention.Masks  # or for that one


class Options(NamedTuple):
    scale: float
    window: int | None
    softcap: float | None


def plan(layout: Layout, device: torch.device) -> PrefixTree:
    total, blocks = len(layout.ends), []
    for start in () if compiling.compiles_on(device) else range(0, total, BLOCK_SIZE):
        stop = min(start + BLOCK_SIZE, total)
        keys = torch.from_numpy(np.flatnonzero(layout.ends[:stop] > start))
        blocks.append(Block(start, stop, keys, int(layout.positions[start:stop].min())))
    positions, ends = torch.from_numpy(layout.positions), torch.from_numpy(layout.ends)
    return PrefixTree(positions, ends, blocks, fused_attention.Masks())


def _masked_blocks(tree: PrefixTree, window: int | None) -> Iterator[tuple[slice, Tensor, Tensor]]:
    """Each block's queries, its keys [K] and which of them each query sees [Q, K]."""
    for start, stop, keys, lowest_position in tree.blocks:
        if window is not None:
            # Along the path, a key's index is its position.
            keys = keys[max(0, lowest_position - window + 1) :]
        queries = torch.arange(start, stop, device=keys.device)[:, None]
        mask = (keys <= queries) & (queries < tree.ends[keys])
        if window is not None:
            mask &= tree.positions[queries] - tree.positions[keys] < window
        yield slice(start, stop), keys, mask


def _weights(query: Tensor, key: Tensor, mask: Tensor, options: Options) -> tuple[Tensor, Any]:
    """The softmax [kv heads, queries per kv head * Q, K], and the slope of what went into it."""
    # In fp32, as in fused kernels: some models' scores are too large for bf16 to tell apart.
    with torch.autocast(query.device.type, enabled=False):
        scores = query.float() @ (key.float() * options.scale).mT
    slope: Any = options.scale
    if options.softcap is not None:
        slope = slope * (1.0 - scores.div_(options.softcap).tanh_().square())
        scores.mul_(options.softcap)
    scores.unflatten(1, (-1, len(mask))).add_(torch.where(mask, 0.0, -torch.inf))
    return scores.softmax(-1), slope


class _BlockAttention(torch.autograd.Function):
    """Takes queries [kv heads, queries per kv head, T, D], keys and values [kv heads, T, D].

    Plain products, since torch's fused CPU kernel is several times slower in bf16. The backward
    pass redoes each block's softmax, or memory would grow with the square of a path's length.
    """

    @staticmethod
    def forward(
        ctx: Any, query: Tensor, key: Tensor, value: Tensor, tree: PrefixTree, options: Options
    ) -> Tensor:
        ctx.save_for_backward(query, key, value)
        ctx.tree, ctx.options = tree, options
        outputs = []
        for rows, keys, mask in _masked_blocks(tree, options.window):
            k, v = key.index_select(1, keys), value.index_select(1, keys)
            weights, _ = _weights(query[:, :, rows].flatten(1, 2), k, mask, options)
            outputs.append((weights.to(v.dtype) @ v).unflatten(1, (-1, len(mask))))
        return torch.cat(outputs, dim=2)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        query, key, value = ctx.saved_tensors
        query_grad = torch.empty_like(query)
        key_grad, value_grad = (torch.zeros(x.shape, device=x.device) for x in (key, value))
        for rows, keys, mask in _masked_blocks(ctx.tree, ctx.options.window):
            q, upstream = (x[:, :, rows].flatten(1, 2) for x in (query, gradients[0]))
            k, v = key.index_select(1, keys), value.index_select(1, keys)
            weights, slope = _weights(q, k, mask, ctx.options)
            value_grad.index_add_(1, keys, (weights.to(v.dtype).mT @ upstream).float())
            grad = torch._softmax_backward_data(
                (upstream @ v.mT).float(), weights, -1, weights.dtype
            )
            grad = grad.mul_(slope).to(q.dtype)
            query_grad[:, :, rows] = (grad @ k).unflatten(1, (-1, len(mask)))
            key_grad.index_add_(1, keys, (grad.mT @ q).float())
        return query_grad, key_grad, value_grad, None, None


def tree_attention(
    module: torch.nn.Module,
    query: Tensor,  # [1, heads, T, D]
    key: Tensor,  # [1, kv heads, T, D]
    value: Tensor,
    attention_mask: Tensor | None,
    *,
    prefix_tree: PrefixTree,
    scaling: float | None = None,
    sliding_window: int | None = None,
    softcap: float | None = None,
    **kwargs: Any,
) -> tuple[Tensor, None]:
    if attention_mask is not None or kwargs.get("s_aux") is not None:
        raise NotImplementedError("it has attention sinks or biases")
    if sliding_window is None and _declares_window(module):
        # A probe shorter than the window wouldn't notice.
        raise NotImplementedError("it applies its sliding window through the mask")
    options = Options(scaling or query.shape[-1] ** -0.5, sliding_window, softcap)
    # Under autocast, rotary positions leave queries and keys in fp32.
    query, key = query.to(value.dtype), key.to(value.dtype)
    attend = _fused if compiling.compiles_on(query.device) else _in_blocks
    return attend(query, key, value, prefix_tree, options).transpose(1, 2).contiguous(), None


def _fused(query: Tensor, key: Tensor, value: Tensor, tree: PrefixTree, options: Options) -> Tensor:
    masks, window = tree.masks.by_window, options.window
    if window not in masks:
        masks[window] = fused_attention.block_mask(tree.positions, tree.ends, window)
    return fused_attention.attend(query, key, value, masks[window], options.scale, options.softcap)


def _in_blocks(
    query: Tensor, key: Tensor, value: Tensor, tree: PrefixTree, options: Options
) -> Tensor:
    parts = query[0].unflatten(0, (key.shape[1], -1)), key[0], value[0]
    return _BlockAttention.apply(*parts, tree, options).flatten(0, 1)[None]


def _declares_window(module: Any) -> bool:
    if layer_types := getattr(module.config, "layer_types", None):
        return layer_types[module.layer_idx] == "sliding_attention"
    return bool(getattr(module.config, "sliding_window", None))


AttentionInterface.register(NAME, tree_attention)
