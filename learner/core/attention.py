"""Attention over a prefix tree, as an implementation that transformers' models can select.

A GPU runs `fused_attention`. Elsewhere queries go in blocks. Depth first, all that a block can
see outside itself is on the path to its first token, so its keys number that path plus the block,
whatever the size of the tree.
"""

from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint
from transformers import AttentionInterface

from learner.core import compiling, fused_attention
from learner.core.tree import Tree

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
    masks: fused_attention.Masks | None = None  # or for that one

    def with_masks(self, config: Any) -> "PrefixTree":
        """Once it is on its GPU. Inside a compiled layer, every layer would make them again."""
        windows = {None, getattr(config, "sliding_window", None)}
        return self._replace(masks=fused_attention.Masks(self.positions, self.ends, windows))


class Options(NamedTuple):
    scale: float
    window: int | None
    softcap: float | None


def plan(layout: Tree, device: torch.device) -> PrefixTree:
    total, blocks = len(layout.ends), []
    for start in () if compiling.compiles_on(device) else range(0, total, BLOCK_SIZE):
        stop = min(start + BLOCK_SIZE, total)
        keys = torch.from_numpy(np.flatnonzero(layout.ends[:stop] > start))
        blocks.append(Block(start, stop, keys, int(layout.positions[start:stop].min())))
    positions, ends = torch.from_numpy(layout.positions), torch.from_numpy(layout.ends)
    return PrefixTree(positions, ends, blocks)


def _masked_blocks(tree: PrefixTree, window: int | None) -> Iterator[tuple[slice, Tensor, Tensor]]:
    """Each block's queries, its keys [K], and what to add to their scores [Q, K]: 0 or -inf."""
    for start, stop, keys, lowest_position in tree.blocks:
        if window is not None:
            # Along the path, a key's index is its position.
            keys = keys[max(0, lowest_position - window + 1) :]
        queries = torch.arange(start, stop, device=keys.device)[:, None]
        mask = (keys <= queries) & (queries < tree.ends[keys])
        if window is not None:
            mask &= tree.positions[queries] - tree.positions[keys] < window
        yield slice(start, stop), keys, torch.where(mask, 0.0, -torch.inf)


# The kernels behind `scaled_dot_product_attention`. Through autograd, each block would keep its own
# keys and mask, and memory would grow with the square of a path's length.
_KERNEL = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
_KERNEL_GRADIENT = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward


class _BlockAttention(torch.autograd.Function):
    """Computes in fp32, in which the kernels are several times faster than in bf16."""

    @staticmethod
    def forward(
        ctx: Any, query: Tensor, key: Tensor, value: Tensor, tree: PrefixTree, options: Options
    ) -> Tensor:
        # Tokens first in memory, so that what is saved here is what the next layer saves too.
        output, normalisers = query.new_empty(query.transpose(1, 2).shape).transpose(1, 2), []
        q, k, v = query.float(), key.float(), value.float()
        for rows, keys, mask in _masked_blocks(tree, options.window):
            block = q[:, :, rows], k.index_select(2, keys), v.index_select(2, keys)
            output[:, :, rows], normaliser = _KERNEL(*block, attn_mask=mask, scale=options.scale)
            normalisers.append(normaliser)
        ctx.save_for_backward(query, key, value, output, *normalisers)
        ctx.tree, ctx.options = tree, options
        return output

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        upstream, q, k, v, output, *normalisers = (
            tensor.float() for tensor in (*gradients, *ctx.saved_tensors)
        )
        query_grad, key_grad, value_grad = map(torch.zeros_like, (q, k, v))
        blocks = _masked_blocks(ctx.tree, ctx.options.window)
        for (rows, keys, mask), normaliser in zip(blocks, normalisers, strict=True):
            block = q[:, :, rows], k.index_select(2, keys), v.index_select(2, keys)
            query_grad[:, :, rows], of_keys, of_values = _KERNEL_GRADIENT(
                upstream[:, :, rows],
                *block,
                output[:, :, rows],
                normaliser,
                dropout_p=0.0,
                is_causal=False,
                attn_mask=mask,
                scale=ctx.options.scale,
            )
            key_grad.index_add_(2, keys, of_keys)
            value_grad.index_add_(2, keys, of_values)
        return query_grad, key_grad, value_grad, None, None


def _plain_block(q: Tensor, k: Tensor, v: Tensor, mask: Tensor, options: Options) -> Tensor:
    # In fp32, as in fused kernels: some models' scores are too large for bf16 to tell apart.
    scores = q.float().unflatten(1, (k.shape[1], -1)) @ k.float()[:, :, None].mT * options.scale
    if options.softcap is not None:
        scores = (scores / options.softcap).tanh() * options.softcap
    return ((scores + mask).softmax(-1) @ v.float()[:, :, None]).flatten(1, 2).to(v.dtype)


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
    # A probe shorter than the window wouldn't notice. Compiled, this would tell the layers apart.
    if not torch.compiler.is_compiling() and sliding_window is None and _declares_window(module):
        raise NotImplementedError("it applies its sliding window through the mask")
    options = Options(scaling or query.shape[-1] ** -0.5, sliding_window, softcap)
    # Under autocast, rotary positions leave queries and keys in fp32.
    query, key = query.to(value.dtype), key.to(value.dtype)
    if prefix_tree.masks is None:
        output = _in_blocks(query, key, value, prefix_tree, options)
    else:
        attend = fused_attention.attend
        attend = attend if torch.compiler.is_compiling() else compiling.compiled(attend)
        output = attend(query, key, value, prefix_tree.masks, *options)
    return output.transpose(1, 2).contiguous(), None  # The kernels write it in this order already.


def _in_blocks(
    query: Tensor, key: Tensor, value: Tensor, tree: PrefixTree, options: Options
) -> Tensor:
    with torch.autocast(query.device.type, enabled=False):
        # The kernels have no cap on scores, and one size for all heads.
        if options.softcap is None and query.shape[-1] == value.shape[-1]:
            return _BlockAttention.apply(query, key, value, tree, options)
        recomputed = partial(checkpoint, _plain_block, use_reentrant=False)
        outputs = [
            recomputed(query[:, :, rows], key[:, :, keys], value[:, :, keys], mask, options)
            for rows, keys, mask in _masked_blocks(tree, options.window)
        ]
        return torch.cat(outputs, dim=2)


def _declares_window(module: Any) -> bool:
    if layer_types := getattr(module.config, "layer_types", None):
        return layer_types[module.layer_idx] == "sliding_attention"
    return bool(getattr(module.config, "sliding_window", None))


AttentionInterface.register(NAME, tree_attention)
