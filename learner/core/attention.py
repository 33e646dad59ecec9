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
from torch.nn.functional import scaled_dot_product_attention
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


def _attend(query: Tensor, key: Tensor, value: Tensor, mask: Tensor, options: Options) -> Tensor:
    """Takes queries [kv heads, queries per kv head, Q, D], keys and values [kv heads, 1, K, D]."""
    key, value = (part.expand(-1, query.shape[1], -1, -1) for part in (key, value))
    if options.softcap is None:
        return scaled_dot_product_attention(query, key, value, mask, scale=options.scale)
    scores = torch.tanh((query @ key.mT).float() * (options.scale / options.softcap))
    weights = (scores * options.softcap).masked_fill(~mask, -torch.inf).softmax(-1)
    return weights.to(value.dtype) @ value


class _BlockAttention(torch.autograd.Function):
    """Redoes each block in the backward pass, or a path's keys would be saved once per block."""

    @staticmethod
    def forward(
        ctx: Any, query: Tensor, key: Tensor, value: Tensor, tree: PrefixTree, options: Options
    ) -> Tensor:
        ctx.save_for_backward(query, key, value)
        ctx.tree, ctx.options = tree, options
        outputs = [
            _attend(query[:, :, rows], key[:, :, keys], value[:, :, keys], mask, options)
            for rows, keys, mask in _masked_blocks(tree, options.window)
        ]
        return torch.cat(outputs, dim=2)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        query, key, value = ctx.saved_tensors
        query_grad = torch.empty_like(query)
        key_grad, value_grad = (torch.zeros_like(x, dtype=torch.float32) for x in (key, value))
        for rows, keys, mask in _masked_blocks(ctx.tree, ctx.options.window):
            parts = query[:, :, rows], key[:, :, keys], value[:, :, keys]
            q, k, v = (part.detach().requires_grad_() for part in parts)
            with torch.enable_grad():
                output = _attend(q, k, v, mask, ctx.options)
            grads = torch.autograd.grad(output, (q, k, v), gradients[0][:, :, rows])
            query_grad[:, :, rows] = grads[0]
            key_grad.index_add_(2, keys, grads[1].float())
            value_grad.index_add_(2, keys, grads[2].float())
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
    parts = query[0].unflatten(0, (key.shape[1], -1)), key.transpose(0, 1), value.transpose(0, 1)
    return _BlockAttention.apply(*parts, tree, options).flatten(0, 1)[None]


def _declares_window(module: Any) -> bool:
    if layer_types := getattr(module.config, "layer_types", None):
        return layer_types[module.layer_idx] == "sliding_attention"
    return bool(getattr(module.config, "sliding_window", None))


AttentionInterface.register(NAME, tree_attention)
