"""Recomputed results against plain autograd."""

from contextlib import nullcontext

import pytest
import torch
from torch.nn.functional import gelu, silu

from learner.core.forward import selective_recompute
from learner.core.forward.policy import ComputePath, Policy
from learner.core.forward.startup_probe import obstacle
from tests import tiny
from tests.core.retained_memory import retained_bytes


def forward_pass(architecture, dtype, groups=8):
    policy = Policy(tiny.tiny_model(architecture), dtype=dtype)
    policy.use(ComputePath(tree=obstacle(policy.model) is None, tiled_head=True))
    batch = policy.packer.pack(tiny.random_samples(0, groups), policy.device)
    return policy, lambda: policy(batch).logprobs.sum()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("architecture", tiny.ARCHITECTURES)
def test_a_models_gradient_is_the_same_to_the_last_bit(architecture, dtype, monkeypatch, request):
    # Threads would add up the gradient of gpt-oss's biases in any order.
    torch.use_deterministic_algorithms(True)
    request.addfinalizer(lambda: torch.use_deterministic_algorithms(False))
    policy, loss = forward_pass(architecture, dtype, groups=2)
    loss().backward()
    actual = tiny.gradient(policy)
    monkeypatch.setattr(selective_recompute, "cheap_results", nullcontext)
    loss().backward()
    assert actual.any() and torch.equal(actual, tiny.gradient(policy))


@pytest.mark.parametrize("architecture", ["llama", "gemma3_text"])
def test_less_is_kept(architecture, monkeypatch):
    _, loss = forward_pass(architecture, torch.bfloat16)
    lean = retained_bytes(loss)
    monkeypatch.setattr(selective_recompute, "cheap_results", nullcontext)
    assert lean < 0.7 * retained_bytes(loss)


def changed_behind_autograds_back(a, b):
    product = a * b
    with torch.no_grad():
        product.clamp_(min=0)
    return product


@pytest.mark.parametrize(
    "result",
    [
        lambda a, b: (silu(a) * gelu(b, approximate="tanh")).bfloat16(),
        lambda a, b: (a * b)[1:, ::2].T,
        lambda a, b: a.T * b.T,
        lambda a, b: (a.T * b.T).to(torch.float64, memory_format=torch.contiguous_format),
        lambda a, b: a[0] * b.bfloat16(),
        lambda a, b: a * b.detach(),
        lambda a, b: a * 3,
        lambda a, b: (a + 1).mul_(b),
        lambda a, b: silu(a + b, inplace=True).double(),
        changed_behind_autograds_back,
    ],
)
def test_the_next_operation_gets_back_what_it_saved(result):
    torch.manual_seed(0)
    a, b = (torch.randn(4, 6, requires_grad=True) for _ in range(2))
    with selective_recompute.cheap_results():
        expected = result(a, b)
        after = expected.sin()
    torch.testing.assert_close(after.grad_fn._saved_self, expected, rtol=0, atol=0)


def test_a_pass_that_is_dropped_leaves_nothing_behind():
    _, loss = forward_pass("llama", torch.bfloat16)
    assert retained_bytes(lambda: loss().item()) == 0
