"""The recurrence over a tree, against one step at a time along each path."""

import pytest
import torch
from torch.nn.functional import normalize

from learner.core.forward import flex_attention, prefix_tree
from learner.core.forward.recurrence import Lineage, Steps, scan
from tests import tiny


def stepwise(state, query, key, value, decay, beta=None):
    query, key = (x.repeat_interleave(value.shape[1] // x.shape[1], 1) for x in (query, key))
    if beta is not None:
        query, key = normalize(query, dim=-1) * key.shape[-1] ** -0.5, normalize(key, dim=-1)
    outputs = []
    for n, written in enumerate(value):
        state = state * decay[n].exp()[:, None, None]
        if beta is not None:
            written = beta[n][:, None] * (written - torch.einsum("hk,hkv->hv", key[n], state))
        state = state + key[n][..., None] * written[:, None]
        outputs.append(torch.einsum("hk,hkv->hv", query[n], state))
    return torch.stack(outputs)


def random_tree(seed):
    layout = prefix_tree.lay_out([s.keys for s in tiny.random_samples(seed, groups=2, longest=90)])
    return flex_attention.in_whole_blocks(layout)


def errors(layout, has_beta, device="cpu", dtype=torch.float32, size=8):
    """Of the outputs, and of each gradient."""
    torch.manual_seed(0)
    total = len(layout.ends)
    columns = [*torch.randn(2, total, 1, 2 * size), torch.randn(total, 2, size)]
    columns += [-0.1 * torch.rand(total, 2), *torch.rand(int(has_beta), total, 2)]
    columns = [x.to(device, dtype).float().requires_grad_() for x in columns]
    steps = Steps(*(x if n == 3 else x.to(dtype) for n, x in enumerate(columns)))
    scanned = scan(steps, Lineage(layout, torch.device(device))).float()
    start = scanned.new_zeros(2, 2 * size, size)
    actual = torch.cat([scanned[path] for path in layout.paths])
    expected = torch.cat([stepwise(start, *(x[p] for x in columns)) for p in layout.paths])
    upstream = torch.randn_like(expected)
    both = ((x, *torch.autograd.grad(x, columns, upstream)) for x in (actual, expected))
    return list(map(tiny.relative_error, *both))


@pytest.mark.parametrize("has_beta", [True, False], ids=["delta rule", "mamba2"])
@pytest.mark.parametrize("seed", range(2))
def test_outputs_and_gradients_are_those_of_each_path_alone(seed, has_beta):
    assert max(errors(random_tree(seed), has_beta)) < 1e-4


def test_siblings_run_as_one_batch_however_early_they_part():
    stem, ends = [1] * 100, [[2, 2, 2], [2, 2, 3], [2, 3, 3], [3, 3, 3]]
    layout = prefix_tree.lay_out([tiny.sample(stem + end * 20).keys for end in ends])
    waves = Lineage(layout, torch.device("cpu")).unpadded.waves
    assert [len(wave.pieces) for wave in waves] == [1, 1, 1, 4]
    assert sum(wave.size for wave in waves) == len(layout.ends)


@pytest.mark.gpu
@pytest.mark.parametrize("has_beta", [True, False], ids=["delta rule", "mamba2"])
def test_on_a_gpu_in_bf16(has_beta):
    """With flash-linear-attention, if it is installed."""
    assert max(errors(random_tree(0), has_beta, "cuda:0", torch.bfloat16, size=64)) < 0.03
