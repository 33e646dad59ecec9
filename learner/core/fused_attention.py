"""Tree attention on FlexAttention, which skips the blocks of keys that no query's path touches."""

import torch
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask, flex_attention
from torch.nn.functional import pad

from learner.core.compiling import compiled

BLOCK = 128
MIN_BLOCKS = 2  # A dimension of size 1 would be compiled for on its own.
NO_WINDOW = 2**30


def block_mask(positions: Tensor, ends: Tensor, window: int | None) -> BlockMask:
    """From each block's extremes, so that no [T, T] tensor is made and the host never waits."""
    length = len(ends)
    size = max(MIN_BLOCKS, -(-length // BLOCK)) * BLOCK
    # Padding sees only itself.
    ends = torch.cat([ends, torch.arange(length, size, device=ends.device) + 1]).int()
    positions = pad(positions, (0, size - length)).int()
    reach = positions + (window or NO_WINDOW)

    def sees(batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        return (key <= query) & (query < ends[key]) & (positions[query] < reach[key])

    (first_end, last_end), (least_reach, most_reach), (lowest, highest) = (
        values.view(-1, BLOCK).aminmax(dim=1) for values in (ends, reach, positions)
    )
    keys = torch.arange(0, size, BLOCK, device=ends.device)
    queries = keys[:, None]
    some = (keys <= queries) & (queries < last_end) & (lowest[:, None] < most_reach)
    whole = (keys < queries) & (queries + BLOCK <= first_end) & (highest[:, None] < least_reach)

    def listed(blocks: Tensor) -> tuple[Tensor, Tensor]:
        blocks = blocks[None, None].int()
        return blocks.sum(-1).int(), blocks.argsort(dim=-1, descending=True, stable=True).int()

    return BlockMask.from_kv_blocks(*listed(some & ~whole), *listed(whole), BLOCK, sees)


class Masks:
    """A micro-batch's masks, made by the first layer that needs each.

    Not a dict, which DDP and FSDP would copy on the way to each layer.
    """

    def __init__(self) -> None:
        self.by_window: dict[int | None, BlockMask] = {}


def _kernel(
    query: Tensor, key: Tensor, value: Tensor, mask: BlockMask, scale: float, softcap: float | None
) -> Tensor:
    def capped(score: Tensor, *indices: Tensor) -> Tensor:
        return softcap * torch.tanh(score / softcap) if softcap else score

    return flex_attention(query, key, value, capped, mask, scale, enable_gqa=True)


def attend(
    query: Tensor, key: Tensor, value: Tensor, mask: BlockMask, scale: float, softcap: float | None
) -> Tensor:
    """Takes and returns [1, heads, T, D]."""
    length = query.shape[2]
    # Contiguous, since other strides would be compiled for again.
    padding = 0, 0, 0, mask.shape[-1] - length
    query, key, value = (pad(part, padding).contiguous() for part in (query, key, value))
    return compiled(_kernel)(query, key, value, mask, scale, softcap)[:, :, :length]
