"""Attention over a prefix tree, as an implementation that transformers' models can select.

A GPU runs `flex_attention`. Elsewhere queries go in blocks. Depth first, all that a block can
see outside itself is on the path to its first token, so its keys number that path plus the block,
whatever the size of the tree. On some CPUs, `onednn_attention` takes the common case.
"""

from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint
from transformers import AttentionInterface

from env_runners.models import cpu_matmul
from env_runners.models.families import by_position, family
from env_runners.models.introspection import text_layers
from learner.core.forward import compiling, flex_attention, onednn_attention
from learner.core.forward.prefix_tree import Tree
from learner.core.forward.recurrence import Lineage
from learner.core.forward.token_split import UNSPLIT, TokenSplit

NAME = "cohort_prefix_tree"

BLOCK_SIZE = 128  # Each query also pays for the rest of its block.
SPAN_KEYS = ("sliding_window", "attention_chunk_size")


class CannotShare(NotImplementedError):
    """The model's attention does something that is known not to work on a tree."""


class Block(NamedTuple):
    start: int
    stop: int
    keys: Tensor  # the path to `start`, then the block itself
    lowest_position: int


class PrefixTree(NamedTuple):
    positions: Tensor  # [T]
    ends: Tensor  # [T]
    lineage: Lineage  # for recurrent layers
    blocks: list[Block]  # on a CPU
    onednn_blocks: list[onednn_attention.QueryBlock]  # on a CPU that prefers oneDNN
    split: TokenSplit
    masks: flex_attention.Masks | None = None  # on a GPU

    def with_masks(self, config: Any) -> "PrefixTree":
        """Adds FlexAttention's masks once for all layers. The tree must be on its GPU."""
        window, chunk = (getattr(config, key, None) for key in SPAN_KEYS)
        spans = {(None, None), (window, None), (None, chunk)}
        return self._replace(masks=flex_attention.Masks(self.positions, self.ends, spans))


class Options(NamedTuple):
    scale: float
    window: int | None
    chunk: int | None
    softcap: float | None


def plan(layout: Tree, device: torch.device, split: TokenSplit = UNSPLIT) -> PrefixTree:
    total, blocks = len(layout.ends), []
    for start in () if compiling.compiles_on(device) else range(0, total, BLOCK_SIZE):
        stop = min(start + BLOCK_SIZE, total)
        keys = torch.from_numpy(np.flatnonzero(layout.ends[:stop] > start))
        blocks.append(Block(start, stop, keys, int(layout.positions[start:stop].min())))
    positions, ends = torch.from_numpy(layout.positions), torch.from_numpy(layout.ends)
    onednn = onednn_attention.plan(layout.ends) if blocks and cpu_matmul.PREFERS_ONEDNN else ()
    return PrefixTree(positions, ends, Lineage(layout, device, split), blocks, [*onednn], split)


def _masked_blocks(tree: PrefixTree, options: Options) -> Iterator[tuple[slice, Tensor, Tensor]]:
    """Each block's queries, its keys [K], and what to add to their scores [Q, K]: 0 or -inf."""
    _, window, chunk, _ = options
    reach = flex_attention.reach_of(tree.positions, window, chunk)
    for start, stop, keys, lowest_position in tree.blocks:
        if window or chunk:
            # Along the path, a key's index is its position.
            keys = keys[max(0, lowest_position - (chunk or window or 0) + 1) :]
        queries = torch.arange(start, stop, device=keys.device)[:, None]
        mask = (keys <= queries) & (queries < tree.ends[keys])
        if window or chunk:
            mask &= tree.positions[queries] < reach[keys]
        yield slice(start, stop), keys, torch.where(mask, 0.0, -torch.inf)


# The kernels behind `scaled_dot_product_attention`. Through autograd, each block would keep its own
# keys and mask, and memory would grow with the square of a path's length.
_KERNEL = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
_KERNEL_GRADIENT = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward


class _BlockAttention(torch.autograd.Function):
    """Attention by blocks on a CPU. It computes in fp32, several times faster than in bf16."""

    @staticmethod
    def forward(
        ctx: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        sinks: Tensor | None,
        tree: PrefixTree,
        options: Options,
    ) -> Tensor:
        # Tokens first in memory, so that what is saved here is what the next layer saves too.
        output, normalisers = query.new_empty(query.transpose(1, 2).shape).transpose(1, 2), []
        q, k, v = query.float(), key.float(), value.float()
        for rows, keys, mask in _masked_blocks(tree, options):
            block = q[:, :, rows], k.index_select(2, keys), v.index_select(2, keys)
            result, normaliser = _KERNEL(*block, attn_mask=mask, scale=options.scale)
            if sinks is not None:  # With these in the normaliser, the kernel's gradient holds.
                result *= (normaliser - sinks[:, None]).sigmoid()[..., None]
                normaliser = normaliser.logaddexp(sinks[:, None].float())
            output[:, :, rows] = result
            normalisers.append(normaliser)
        ctx.save_for_backward(sinks, query, key, value, output, *normalisers)
        ctx.tree, ctx.options = tree, options
        return output

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        sinks, *saved = ctx.saved_tensors
        upstream, q, k, v, output, *normalisers = (x.float() for x in (*gradients, *saved))
        query_grad, key_grad, value_grad = map(torch.zeros_like, (q, k, v))
        blocks = _masked_blocks(ctx.tree, ctx.options)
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
        sink_grad = None
        if sinks is not None:
            shares = (sinks[:, None] - torch.cat(normalisers, 2)).exp()
            sink_grad = -(shares * (upstream * output).sum(-1)).sum((0, 2))
        return query_grad, key_grad, value_grad, sink_grad, None, None


def _plain_block(
    q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None, mask: Tensor, options: Options
) -> Tensor:
    # In fp32, as in fused kernels: some models' scores are too large for bf16 to tell apart.
    scores = q.float().unflatten(1, (k.shape[1], -1)) @ k.float()[:, :, None].mT * options.scale
    if options.softcap is not None:
        scores = (scores / options.softcap).tanh() * options.softcap
    output = ((scores := scores + mask).softmax(-1) @ v.float()[:, :, None]).flatten(1, 2)
    if sinks is not None:
        output = output * (scores.logsumexp(-1).flatten(1, 2) - sinks[:, None]).sigmoid()[..., None]
    return output.to(v.dtype)


def tree_attention(
    module: torch.nn.Module,
    query: Tensor,  # [1, heads, T, D]
    key: Tensor,  # [1, kv heads, T, D]
    value: Tensor,
    attention_mask: Tensor | None,
    *,
    prefix_tree: PrefixTree | None = None,
    scaling: float | None = None,
    sliding_window: int | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,  # [heads] the sinks
    **kwargs: Any,
) -> tuple[Tensor, None]:
    if prefix_tree is None:
        raise CannotShare("its layers don't pass their arguments on to attention")
    if attention_mask is not None:
        raise CannotShare("it has attention biases")
    window, chunk = getattr(module, "cohort_span", (None, None))
    window = sliding_window or window
    # A probe shorter than the window wouldn't notice. Compiled, this would tell the layers apart.
    if not window and not torch.compiler.is_compiling() and _declared(module)[0]:
        raise CannotShare("it applies its sliding window through the mask")
    options = Options(scaling or query.shape[-1] ** -0.5, window, chunk, softcap)
    split = prefix_tree.split
    query = by_position(module, query, key.shape[2], split.own(prefix_tree.positions)[None])
    # Under autocast, rotary positions leave queries and keys in fp32.
    query, key = query.to(value.dtype), key.to(value.dtype)
    if split.size > 1:
        exchanged = split.by_heads(*(x[0].transpose(0, 1) for x in (query, key, value)))
        query, key, value = (x[None].transpose(1, 2) for x in exchanged)
    inputs = query, key, value, None if s_aux is None else split.own(s_aux)
    if prefix_tree.masks is None:
        output = _in_blocks(*inputs, prefix_tree, options)
    else:
        attend = flex_attention.attend
        attend = attend if torch.compiler.is_compiling() else compiling.compiled(attend)
        output = attend(*inputs, prefix_tree.masks, *options)
    output = output.transpose(1, 2).contiguous()  # The kernels write it in this order already.
    return output if split.size == 1 else split.by_tokens(output[0])[None], None


def _in_blocks(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    sinks: Tensor | None,
    tree: PrefixTree,
    options: Options,
) -> Tensor:
    with torch.autocast(query.device.type, enabled=False):
        plain = sinks is None and not (options.window or options.chunk or options.softcap)
        if tree.onednn_blocks and plain:
            return onednn_attention.attend(query, key, value, tree.onednn_blocks, options.scale)
        # The kernels have no cap on scores, and one size for all heads.
        if options.softcap is None and query.shape[-1] == value.shape[-1]:
            return _BlockAttention.apply(query, key, value, sinks, tree, options)
        recomputed = partial(checkpoint, _plain_block, use_reentrant=False)
        outputs = [
            recomputed(query[:, :, rows], key[:, :, keys], value[:, :, keys], sinks, mask, options)
            for rows, keys, mask in _masked_blocks(tree, options)
        ]
        return torch.cat(outputs, dim=2)


def note_spans(model: Any) -> None:
    """Tells each attention of the limits that the model would apply through its mask."""
    in_mask = family(model.config).window_in_mask
    for module in (module for layer in text_layers(model) for module in layer.modules()):
        if hasattr(module, "config") and getattr(module, "layer_idx", None) is not None:
            window, chunk = _declared(module)
            vars(module)["cohort_span"] = window if in_mask else None, chunk


def _declared(module: Any) -> flex_attention.Span:
    window, chunk = (getattr(module.config, key, None) for key in SPAN_KEYS)
    if not (layer_types := getattr(module.config, "layer_types", None)):
        return window, None
    kind = layer_types[module.layer_idx]
    return (
        window if kind == "sliding_attention" else None,
        chunk if kind == "chunked_attention" else None,
    )


AttentionInterface.register(NAME, tree_attention)
