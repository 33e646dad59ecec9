"""Tree attention on FlexAttention, which skips the blocks of keys that no query's path touches."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention.flex_attention import AuxRequest, BlockMask, flex_attention

from learner.core.forward.prefix_tree import Tree, padded

BLOCK = 128
MIN_BLOCKS = 2  # A dimension of size 1 would be compiled for on its own.
NO_WINDOW = 2**30
ROWS_FOR_STOCK_TILES = 390  # of keys, that shared memory must hold
MIN_TILE = 16

Span = tuple[int | None, int | None]  # a sliding window's size, or else that of fixed chunks


def padded_length(tokens: int) -> int:
    return max(MIN_BLOCKS, -(-tokens // BLOCK)) * BLOCK


def in_whole_blocks(layout: Tree, ranks: int = 1) -> Tree:
    """Pads the tree so that each of the ranks that share it gets whole blocks."""
    return padded(layout, ranks * padded_length(-(-len(layout.ends) // ranks)))


def reach_of(positions: Tensor, window: int | None, chunk: int | None) -> Tensor:
    """The first position that can no longer see each of these."""
    return (positions // chunk + 1) * chunk if chunk else positions + (window or NO_WINDOW)


def block_mask(positions: Tensor, ends: Tensor, window: int | None, chunk: int | None) -> BlockMask:
    """Builds the mask from each block's extremes, with no [T, T] tensor and no wait."""
    size, positions, ends = len(ends), positions.int(), ends.int()
    reach = reach_of(positions, window, chunk)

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
    """A micro-batch's masks. Not a dict, which FSDP would copy on the way to each layer."""

    def __init__(self, positions: Tensor, ends: Tensor, spans: Iterable[Span]) -> None:
        self.by_span = {span: block_mask(positions, ends, *span) for span in spans}
        self.shared_memory = _shared_memory(ends.device)


def _shared_memory(device: torch.device) -> int:
    """The bytes that one of a kernel's blocks may use."""
    gpu: Any = torch.cuda.get_device_properties(device)
    return gpu.shared_memory_per_block_optin


def _rows(head_size: int, dtype: torch.dtype, shared_memory: int) -> int:
    return shared_memory // (dtype.itemsize << (head_size - 1).bit_length())


def fits(head_size: int, dtype: torch.dtype, device: torch.device) -> bool:
    """Whether shared memory holds the smallest kernels: four tiles, and a little more."""
    return _rows(head_size, dtype, _shared_memory(device)) > 4 * MIN_TILE


def _tiling(query: Tensor, shared_memory: int) -> dict[str, int]:
    """Chooses smaller tiles where torch's own, tuned for large GPUs, may not fit."""
    rows = _rows(int(query.shape[-1]), query.dtype, shared_memory)
    if rows >= ROWS_FOR_STOCK_TILES:
        return {}
    forward = next((size for size in (64, 32) if 4 * size <= rows), MIN_TILE)
    backward = max(MIN_TILE, forward // 2)
    return {
        **{f"fwd_BLOCK_{name}": forward for name in ("M", "N")},
        **{f"bwd_BLOCK_{name}": backward for name in ("M1", "N1", "M2", "N2")},
        "num_stages": 1,
        "num_warps": 4,
    }


def attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    sinks: Tensor | None,
    masks: Masks,
    scale: float,
    window: int | None,
    chunk: int | None,
    softcap: float | None,
) -> Tensor:
    """Attends over the tree. Tensors are [1, heads, T, D], with the tokens first in memory."""

    def capped(score: Tensor, *indices: Tensor) -> Tensor:
        return softcap * torch.tanh(score / softcap) if softcap else score

    options: Any = {"IS_DIVISIBLE": True, **_tiling(query, masks.shared_memory)}
    mask = masks.by_span[window, chunk]
    output, extras = flex_attention(
        *(query, key, value, capped, mask, scale),
        enable_gqa=True,
        kernel_options=options,
        return_aux=AuxRequest(lse=sinks is not None),
    )
    if sinks is None:
        return output
    assert extras.lse is not None
    # A sink takes its share of the softmax, and adds nothing to the output.
    return (output * (extras.lse - sinks[:, None]).sigmoid()[..., None]).to(output.dtype)
