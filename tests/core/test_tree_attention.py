"""Attention in blocks against one dense softmax, on paths longer than the kernel's own tiles."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch

from learner.core.forward import prefix_tree, tree_attention


@pytest.mark.parametrize(
    ("window", "chunk", "has_sinks"), [(None, None, False), (100, None, True), (None, 200, False)]
)
@pytest.mark.parametrize(("softcap", "value_size"), [(None, 16), (2.0, 16), (None, 8)])
def test_outputs_and_gradients_are_those_of_a_dense_mask(
    window, chunk, has_sinks, softcap, value_size, cpu_library
):
    rng = np.random.default_rng(0)
    stems = [rng.integers(1000, size=length) for length in (600, 30)]
    paths = [
        np.append(stems[i // 3], rng.integers(1000, size=rng.integers(1, 90))) for i in range(6)
    ]
    layout = prefix_tree.lay_out(paths)
    total = len(layout.ends)
    visible = torch.zeros(total, total, dtype=torch.bool)
    for path in layout.paths:
        for depth, token in enumerate(path):
            first = depth - depth % chunk if chunk else max(0, depth + 1 - (window or total))
            visible[token, path[first : depth + 1]] = True

    torch.manual_seed(0)
    shapes = (4, 16), (2, 16), (2, value_size)
    q, k, v = (torch.randn(1, heads, total, size, requires_grad=True) for heads, size in shapes)
    scores = q @ k.repeat_interleave(2, 1).mT * 0.3
    scores = (scores / softcap).tanh() * softcap if softcap else scores
    sinks = (torch.randn(4) + 3).requires_grad_() if has_sinks else None
    spare = (sinks if has_sinks else torch.full([4], -torch.inf)).view(1, 4, 1, 1)
    scores = torch.cat([scores.masked_fill(~visible, -torch.inf), spare.expand(1, 4, total, 1)], -1)
    weights = scores.softmax(-1)[..., :-1]
    expected = (weights @ v.repeat_interleave(2, 1)).transpose(1, 2)

    module = SimpleNamespace(config=SimpleNamespace(model_type=""), cohort_span=(None, chunk))
    planned, inputs = (
        tree_attention.plan(layout, torch.device("cpu")),
        (q, k, v, sinks)[: 3 + has_sinks],
    )
    options = {"scaling": 0.3, "sliding_window": window, "softcap": softcap, "s_aux": sinks}
    actual, _ = tree_attention.tree_attention(module, q, k, v, None, prefix_tree=planned, **options)
    upstream = torch.randn_like(expected)
    torch.testing.assert_close(
        *((x, *torch.autograd.grad(x, inputs, upstream)) for x in (actual, expected)),
        rtol=1e-4,
        atol=1e-4,
    )


@pytest.mark.parametrize("seed", range(3))
def test_in_bf16_large_scores_are_still_told_apart(seed, cpu_library):
    rng = np.random.default_rng(seed)
    stem = rng.integers(1000, size=rng.integers(1, 200))
    paths = [np.append(stem, rng.integers(1000, size=rng.integers(1, 60))) for _ in range(4)]
    layout = prefix_tree.lay_out(paths)
    planned = tree_attention.plan(layout, torch.device("cpu"))
    module = SimpleNamespace(config=SimpleNamespace(model_type=""))
    torch.manual_seed(seed)
    # As a large bias on the keys does, this adds about 500 to every score.
    q, k, v = (torch.randn(1, n, len(layout.ends), 16).bfloat16() for n in (4, 2, 2))
    q[..., 0], k[..., 0] = 40, 50

    def results(dtype):
        inputs = [x.to(dtype).requires_grad_() for x in (q, k, v)]
        output = tree_attention.tree_attention(module, *inputs, None, prefix_tree=planned)[0]
        return output, *torch.autograd.grad(output.square().sum(), inputs[1:])

    for actual, expected in zip(results(torch.bfloat16), results(torch.float32), strict=True):
        assert (actual - expected).norm() < 0.02 * expected.norm()
