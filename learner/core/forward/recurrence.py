"""A linear recurrence over a prefix tree: the gated delta rule, or Mamba2's plainer one.

The tree is cut into pieces that don't branch. A piece starts from its parent's final state, and
pieces that are equally far from their last descendant run together, as a wave.
"""

from functools import cached_property, partial
from importlib.util import find_spec
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad
from torch.utils.checkpoint import checkpoint

from env_runners.weight_sync.pinned_copies import sent_to
from learner.core.forward.prefix_tree import Tree
from learner.core.forward.token_split import UNSPLIT, TokenSplit

CHUNK = 64  # the most tokens in a piece, without flash-linear-attention
ROOT = -1
NEGLIGIBLE = -20.0  # the logarithm of a share that is below the rounding of fp32


class Steps(NamedTuple):
    """The recurrence's inputs.

    For each token, `state = exp(decay) * state + key ⊗ value`, and `query @ state` comes out.
    With `beta`, queries and keys are normalised, and what is written is that share of the value's
    difference from `key @ state`.
    """

    query: Tensor  # [T, heads or fewer, K]
    key: Tensor
    value: Tensor  # [T, heads, V]
    decay: Tensor  # [T, heads]
    beta: Tensor | None = None  # [T, heads]


class Wave(NamedTuple):
    pieces: list[int]
    parents: list[int]
    size: int  # in tokens, with any padding
    bounds: dict[str, Tensor]  # between its pieces, where they aren't padded


class Schedule(NamedTuple):
    waves: list[Wave]
    reads: Tensor  # the tokens of all waves in turn. Padding reads one past the last.
    writes: Tensor  # [T] where each token is among those


class Lineage:
    """Each token's parent, and the waves. Computed lazily, as most models need neither."""

    def __init__(self, layout: Tree, device: torch.device, split: TokenSplit = UNSPLIT) -> None:
        self._layout, self._device, self.split = layout, device, split

    @cached_property
    def _parents(self) -> np.ndarray:
        """The parent of each token that is on a path. Padding comes after them."""
        parents = np.full(max(path[-1] for path in self._layout.paths) + 1, ROOT)
        for path in self._layout.paths:
            parents[path[1:]] = path[:-1]
        return parents

    @cached_property
    def parents(self) -> Tensor:
        """Each token's parent, [T + 1]. The last index stands for what precedes a path."""
        total = len(self._layout.ends)
        parents = np.pad(self._parents, (0, total + 1 - len(self._parents)), constant_values=ROOT)
        return self._sent(parents % (total + 1))

    @cached_property
    def in_chunks(self) -> Schedule:
        return self._schedule(CHUNK)

    @cached_property
    def unpadded(self) -> Schedule:
        return self._schedule(None)

    def _sent(self, values: np.ndarray) -> Tensor:
        return sent_to(torch.from_numpy(values), self._device)

    def _schedule(self, chunk: int | None) -> Schedule:
        parents, total = self._parents, len(self._layout.ends)
        # Depth first, a token's first child comes right after it.
        forks = np.flatnonzero(parents != np.arange(len(parents)) - 1)
        cuts = np.unique([0, *forks, *(parents[forks] + 1), len(parents)])
        starts = np.concatenate([np.arange(a, b, chunk or total) for a, b in pairwise(cuts)])
        lengths = np.diff(starts, append=len(parents))
        above = np.searchsorted(starts, parents[starts], side="right") - 1
        heights = np.zeros(len(starts), dtype=int)
        for piece in np.flatnonzero(above != ROOT)[::-1]:
            heights[above[piece]] = max(heights[above[piece]], heights[piece] + 1)

        waves, reads = [], []
        for height in range(heights.max(), -1, -1):
            pieces = np.flatnonzero(heights == height)
            offsets = np.arange(lengths[pieces].max())
            tokens, real = starts[pieces, None] + offsets, offsets < lengths[pieces, None]
            reads.append(np.where(real, tokens, total).flatten() if chunk else tokens[real])
            bounds = {}
            if not chunk:
                ends = np.cumsum([0, *lengths[pieces]])
                bounds = {"cu_seqlens": self._sent(ends), "cu_seqlens_cpu": torch.from_numpy(ends)}
            waves.append(Wave(pieces.tolist(), above[pieces].tolist(), len(reads[-1]), bounds))
        order, writes = np.concatenate(reads), np.zeros(total + 1, dtype=np.int64)
        writes[order] = np.arange(len(order))
        return Schedule(waves, self._sent(order), self._sent(writes[:total]))


def fla_obstacle(device: torch.device, dtype: torch.dtype) -> str | None:
    """Why flash-linear-attention's kernels can't be used."""
    if device.type != "cuda":
        return "they need a GPU"
    if dtype != torch.bfloat16:
        return "they need bf16"
    return None if find_spec("fla") else "it isn't installed (it is Cohort's `fla` extra)"


def scan(steps: Steps, lineage: Lineage) -> Tensor:
    """Runs the recurrence, and returns each token's output [T, heads, V]."""
    split, factors = lineage.split, (column for column in steps[3:] if column is not None)
    steps = Steps(*split.by_heads(*steps[:3]), *split.by_heads(*factors))
    value = steps.value
    fused = fla_obstacle(value.device, value.dtype) is None
    waves, reads, writes = lineage.unpadded if fused else lineage.in_chunks

    def by_wave(column: Tensor) -> tuple[Tensor, ...]:
        # A step of zeros leaves the state as it is.
        padded = column if fused else pad(column, (0, 0) * (column.ndim - 1) + (0, 1))
        return padded.index_select(0, reads).split([wave.size for wave in waves])

    columns = [by_wave(column) for column in steps if column is not None]
    shape = value.shape[1], steps.key.shape[2], value.shape[2]
    states, outputs = {ROOT: value.new_zeros(shape, dtype=torch.float32)}, []
    # Like the kernels, this keeps only its inputs for the backward pass.
    in_chunks = partial(checkpoint, _chunks, use_reentrant=False, preserve_rng_state=False)
    with torch.autocast(value.device.type, enabled=False):
        for wave, *own in zip(waves, *columns, strict=True):
            state = torch.stack([states[parent] for parent in wave.parents])
            output, state = _fused(wave, state, *own) if fused else in_chunks(state, *own)
            states.update(zip(wave.pieces, state.unbind(), strict=True))
            outputs.append(output)
    return split.by_tokens(torch.cat(outputs).index_select(0, writes))


def _for_each_head(query: Tensor, key: Tensor, heads: int) -> list[Tensor]:
    return [
        x.unsqueeze(2).expand(-1, -1, heads // x.shape[1], -1).flatten(1, 2) for x in (query, key)
    ]


def _fused(wave: Wave, state: Tensor, query: Tensor, key: Tensor, *rest: Tensor) -> Any:
    from fla.ops.gated_delta_rule import chunk_gated_delta_rule
    from fla.ops.simple_gla import chunk_simple_gla

    kernel = partial(chunk_simple_gla, scale=1.0)
    if len(rest) == 3:
        kernel = partial(chunk_gated_delta_rule, use_qk_l2norm_in_kernel=True)
    columns = (x[None] for x in (*_for_each_head(query, key, state.shape[1]), *rest))
    output, state = kernel(*columns, initial_state=state, output_final_state=True, **wave.bounds)
    return output[0], state


def _exp_flushed(logarithm: Tensor) -> Tensor:
    """`exp`, but with tiny results set to zero: a CPU is many times slower on denormals."""
    return logarithm.masked_fill(logarithm < NEGLIGIBLE, -torch.inf).exp()


def _chunks(state: Tensor, query: Tensor, key: Tensor, *rest: Tensor) -> tuple[Tensor, Tensor]:
    """Runs N pieces of C steps from their states [N, heads, K, V], by matrix products in fp32."""
    columns = (*_for_each_head(query, key, state.shape[1]), *rest)
    q, k, v, decay, *beta = (
        x.unflatten(0, (len(state), -1)).transpose(1, 2).contiguous().float() for x in columns
    )
    since_start = decay.cumsum(-1)[..., None]  # [N, heads, C, 1]
    identity = torch.eye(since_start.shape[2], device=q.device)
    later = torch.ones_like(identity, dtype=torch.bool).triu(1)
    between = _exp_flushed((since_start - since_start.mT).masked_fill(later, -torch.inf))
    left = _exp_flushed(since_start)  # of the state that the piece starts from
    if beta:
        q, k = (x * (x.square().sum(-1, keepdim=True) + 1e-6).rsqrt() for x in (q, k))
        q, share = q * q.shape[-1] ** -0.5, beta[0][..., None]
        # What a step writes depends on all that the steps before it wrote: a triangular system.
        system = k @ k.mT * between * share
        inverse = torch.linalg.solve_triangular(system, identity, upper=False, unitriangular=True)
        v = (inverse * share.mT) @ (v - left * (k @ state))
    output = left * (q @ state) + (q @ k.mT * between) @ v
    state = left[:, :, -1:] * state + k.mT @ (between[:, :, -1:].mT * v)
    return output.transpose(1, 2).flatten(0, 1).to(rest[0].dtype), state
