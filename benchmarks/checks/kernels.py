"""The learner's kernels, forward and backward, on a tree that branches."""

from collections.abc import Iterator, Sequence
from types import SimpleNamespace

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import normalize

from benchmarks import update
from benchmarks.checks.differences import KERNEL_TOLERANCES, relative_error, worst_error
from benchmarks.checks.records import Difference
from env_runners.models.loading import DTYPES
from learner.core.batch_to_device import to_device
from learner.core.forward import compiling, flex_attention, prefix_tree, recurrence, tree_attention

HEADS, KEY_HEADS = 8, 2


def branching_tree() -> prefix_tree.Tree:
    """Makes a tree with blocks of every kind: hidden, partly seen, wholly seen, and padding."""
    rng = np.random.default_rng(0)
    stem, fork, *ends = (rng.integers(1 << 30, size=n) for n in (270, 20, 5, 140, 1, 9))
    paths = [(stem, fork, ends[0]), (stem, fork, ends[1]), (stem, ends[2]), (ends[3],)]
    return flex_attention.in_whole_blocks(prefix_tree.lay_out([np.concatenate(p) for p in paths]))


def _with_twins(values: Sequence[Tensor], device: str) -> tuple[list[Tensor], list[Tensor]]:
    """Returns leaves on the device, and the same numbers in fp64 on the host."""
    ours = [x.to(device, copy=True).requires_grad_() for x in values]
    return ours, [x.double().requires_grad_() for x in values]


def _differences(
    actual: Tensor, ours: Sequence[Tensor], expected: Tensor, theirs: Sequence[Tensor]
) -> Iterator[Difference]:
    tolerance = KERNEL_TOLERANCES[ours[0].dtype]
    yield Difference("output", relative_error(actual, expected), tolerance)
    upstream = torch.randn(expected.shape).to(actual.dtype)
    gradients = (
        torch.autograd.grad(output, inputs, upstream.to(output))
        for output, inputs in ((actual, ours), (expected, theirs))
    )
    yield Difference("gradients", worst_error(*gradients), tolerance)


def attend(
    device: str,
    precision: str,
    head_size: int = 128,
    window: int | None = None,
    softcap: float | None = None,
    has_sinks: bool = False,
) -> Iterator[Difference]:
    """Compares tree attention with one dense softmax. Only a GPU runs FlexAttention."""
    torch.manual_seed(0)
    layout, place, dtype = branching_tree(), torch.device(device), DTYPES[precision]
    if compiling.compiles_on(place) and not flex_attention.fits(head_size, dtype, place):
        head_size = 128  # On this GPU, a model with wider heads doesn't use the kernel.
    scale = 1.5 * head_size**-0.5  # not the default, which a kernel could fall back on unseen
    shapes = [(1, len(layout.ends), heads, head_size) for heads in (HEADS, KEY_HEADS, KEY_HEADS)]
    values = [*map(torch.randn, shapes), *[torch.randn(HEADS) + 4] * has_sinks]
    ours, theirs = _with_twins([x.to(dtype) for x in values], device)

    batch = {"rewards": np.zeros(1), "tree": tree_attention.plan(layout, place)}
    planned = to_device(batch, place)["tree"]
    config = SimpleNamespace(model_type="", sliding_window=window)
    actual, _ = tree_attention.tree_attention(
        SimpleNamespace(config=config),
        *(x.transpose(1, 2) for x in ours[:3]),
        None,
        prefix_tree=planned.with_masks(config) if compiling.compiles_on(place) else planned,
        scaling=scale,
        sliding_window=window,
        softcap=softcap,
        s_aux=ours[3] if has_sinks else None,
    )
    expected = _dense_attention(_visible(layout, window), scale, softcap, *theirs)
    yield from _differences(actual, ours, expected, theirs)


def _visible(layout: prefix_tree.Tree, window: int | None) -> Tensor:
    """Builds the mask [queries, keys] from the paths alone."""
    visible = torch.eye(len(layout.ends), dtype=torch.bool)
    for path in map(torch.from_numpy, layout.paths):
        causal = torch.ones(len(path), len(path), dtype=torch.bool).tril()
        visible[path[:, None], path] = causal.triu(1 - window) if window else causal
    return visible


def _dense_attention(
    visible: Tensor,
    scale: float,
    softcap: float | None,
    query: Tensor,  # [1, T, heads, D]
    key: Tensor,
    value: Tensor,
    sinks: Tensor | None = None,
) -> Tensor:
    key, value = (x.repeat_interleave(HEADS // KEY_HEADS, dim=2) for x in (key, value))
    scores = scale * torch.einsum("bqhd,bkhd->bhqk", query, key)
    if softcap:
        scores = softcap * (scores / softcap).tanh()
    scores = scores.masked_fill(~visible, -torch.inf)
    if sinks is not None:  # one more key, without a value
        scores = torch.cat([scores, sinks[:, None, None].expand(*scores.shape[:3], 1)], dim=-1)
    return torch.einsum("bhqk,bkhd->bqhd", scores.softmax(-1)[..., : len(visible)], value)


def recur(device: str, has_beta: bool) -> Iterator[Difference]:
    """Compares the recurrence with a loop over each path. A GPU runs flash-linear-attention."""
    torch.manual_seed(0)
    layout, heads, key_size, value_size = branching_tree(), 2, 128, 64
    total = len(layout.ends)
    columns = [*torch.randn(2, total, 1, key_size), torch.randn(total, heads, value_size)]
    # A slow decay, so that a piece's first state still counts at its end. Models give it in fp32.
    values = [*(x.bfloat16() for x in columns), -0.05 * torch.rand(total, heads)]
    ours, theirs = _with_twins(values + [torch.rand(total, heads).bfloat16()] * has_beta, device)
    lineage = recurrence.Lineage(layout, torch.device(device))
    scanned = recurrence.scan(recurrence.Steps(*ours), lineage)
    actual = torch.cat([scanned[path] for path in layout.paths])
    expected = torch.cat([_token_by_token(*(x[path] for x in theirs)) for path in layout.paths])
    yield from _differences(actual, ours, expected, theirs)


def _token_by_token(
    query: Tensor, key: Tensor, value: Tensor, decay: Tensor, beta: Tensor | None = None
) -> Tensor:
    """Runs the recurrence for one head of queries and keys, [T, 1, K], and all of values."""
    if beta is not None:
        query, key = normalize(query, dim=-1) / key.shape[-1] ** 0.5, normalize(key, dim=-1)
    state, outputs = value.new_zeros(value.shape[1], key.shape[2], value.shape[2]), []
    for step, (q, k, written, kept) in enumerate(zip(query, key, value, decay.exp(), strict=True)):
        state = kept[:, None, None] * state
        if beta is not None:
            written = beta[step, :, None] * (written - k[0] @ state)
        state = state + k.T * written[:, None]
        outputs.append(q[0] @ state)
    return torch.stack(outputs)


def compiled_layers(device: str, precision: str) -> Iterator[Difference]:
    """Compares an update's gradient with the padded loop's in fp32. A CPU compiles nothing."""
    place, dtype = torch.device(device), DTYPES[precision]
    model = update.shallow_model(place)
    samples = update.random_groups(2, 200, 70, model.config.vocab_size)
    error = update.gradient_error(model, samples, dtype)
    yield Difference("gradient", error, update.MAX_ERRORS[dtype])
