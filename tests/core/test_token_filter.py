"""The learner's log-probs under top-p, top-k and min-p."""

import copy
import math

import pytest
import torch

from env_runners.engines import sampling
from env_runners.records import Sampling
from learner.core.forward import lm_head
from learner.core.forward.policy import FAST, Policy
from learner.core.objective import top_p_filter
from learner.core.objective.top_p_filter import TokenFilter
from tests import tiny

FILTERS = [
    {"top_p": 0.8},
    {"top_k": 5},
    {"min_p": 0.1},
    {"top_p": 0.7, "top_k": 20, "min_p": 0.02},
    {"top_k": 5000},
]


def as_sampled(logits, keys):
    """The engine's own log-probs, through which autograd gives the expected gradient."""
    kept = sampling._filter(logits.detach(), Sampling(1, **keys)).isfinite()
    return logits.masked_fill(~kept, -1e9).log_softmax(-1)


def of_each_token(logits, own_filter):
    tokens = torch.arange(len(logits))
    return lm_head.plain_scores(logits.expand(len(logits), -1), tokens, 1.0, own_filter).logprobs


@pytest.mark.parametrize("keys", FILTERS, ids=str)
@pytest.mark.parametrize("softcap", [None, 6.0])
@pytest.mark.parametrize("splits_ties", [False, True])
def test_both_heads_give_the_samplers_values_and_their_gradients(
    keys, softcap, splits_ties, monkeypatch, device
):
    monkeypatch.setitem(lm_head.TILE_ELEMENTS, device.type, 1)
    monkeypatch.setitem(top_p_filter.CHUNK_ELEMENTS, device.type, 4 * 700)
    torch.manual_seed(0)
    with device:
        layer, hidden = torch.nn.Linear(16, 700), torch.randn(9, 16, requires_grad=True)
        upstream = torch.randn(2, 9)

    def with_gradients(logprobs, entropy, *_):
        loss = (torch.stack([logprobs, entropy]) * upstream).sum()
        inputs = [hidden, *layer.parameters()]
        return logprobs, entropy, *torch.autograd.grad(loss, inputs, retain_graph=True)

    logits = 3 * layer(hidden)
    logits = softcap * (logits / softcap).tanh() if softcap else logits
    odds = torch.distributions.Categorical(logits=as_sampled(logits / 0.7, keys))
    targets, own = odds.sample(), TokenFilter(**keys, splits_ties=splits_ties)
    expected = with_gradients(odds.log_prob(targets), odds.entropy())
    transform = lm_head.LogitTransform(3.0, softcap, 0.7)
    tiled = lm_head.tiled_scores(hidden, layer, targets, transform, token_filter=own)
    for scores in (tiled, lm_head.plain_scores(logits, targets, 0.7, own)):
        torch.testing.assert_close(with_gradients(*scores), expected, rtol=1e-4, atol=2e-5)


@pytest.mark.parametrize("keys", FILTERS[:4], ids=str)
def test_in_bf16_the_tiled_head_has_the_plain_ones_gradient(keys, monkeypatch):
    monkeypatch.setitem(lm_head.TILE_ELEMENTS, "cpu", 1)
    monkeypatch.setitem(top_p_filter.CHUNK_ELEMENTS, "cpu", 16 * 700)
    torch.manual_seed(0)
    layer = torch.nn.Linear(16, 700).bfloat16()
    layer.bias.data += 16  # where bf16's steps are an eighth, so that many logits tie
    hidden = (3 * torch.randn(100, 16)).bfloat16().requires_grad_()
    odds = torch.distributions.Categorical(logits=as_sampled(layer(hidden).float(), keys))
    targets, own = odds.sample(), TokenFilter(**keys)
    tiled = lm_head.tiled_scores(hidden, layer, targets, lm_head.LogitTransform(), token_filter=own)
    plain = lm_head.plain_scores(layer(hidden), targets, 1.0, own)
    for scores in (tiled, plain):
        torch.testing.assert_close(scores.logprobs, odds.log_prob(targets), rtol=0, atol=1e-5)
    actual, expected = (
        torch.autograd.grad(scores.logprobs.sum(), [hidden, layer.weight])
        for scores in (tiled, plain)
    )
    assert max(map(tiny.relative_error, actual, expected)) < 0.01


@pytest.mark.parametrize(
    ("own_filter", "mass"),
    [
        (TokenFilter(top_p=0.65), 0.7),
        (TokenFilter(top_k=3, splits_ties=True), 0.7),
        (TokenFilter(top_k=3), 1.0),
    ],
)
def test_it_does_not_matter_which_tied_tokens_the_engine_kept(own_filter, mass):
    odds = torch.tensor([0.15, 0.4, 0.15, 0.15, 0.15])
    torch.testing.assert_close(of_each_token(odds.log(), own_filter).exp(), odds / mass)


@pytest.mark.parametrize("keys", FILTERS[:4], ids=str)
def test_rounding_at_the_cutoff_leaves_the_mean_ratio_at_one(keys):
    torch.manual_seed(0)
    exact, means = 2 * torch.randn(600, 40) + 20, []
    samplers, learners = ((exact + 0.04 * torch.randn_like(exact)).bfloat16() for _ in range(2))
    for theirs, ours in zip(as_sampled(samplers.float(), keys), learners, strict=True):
        means.append(of_each_token(ours, TokenFilter(**keys)).exp()[theirs > -1e8].sum())
    assert torch.stack(means).mean().item() == pytest.approx(1, abs=0.004)


@pytest.mark.parametrize("keys", [{"top_p": 0.6}, {"top_k": 2}, {"min_p": 0.9}], ids=str)
def test_a_token_that_has_fallen_out_of_the_filter_keeps_a_log_prob(keys):
    logits = torch.tensor([0.7, 0.2, 0.1, 0.0]).log()
    assert of_each_token(logits, TokenFilter(**keys))[2].item() == pytest.approx(math.log(1 / 8))


def test_a_filter_holds_only_a_few_rows_of_logits(monkeypatch):
    monkeypatch.setitem(top_p_filter.CHUNK_ELEMENTS, "cpu", 50 * 5000)
    policy = Policy(copy.deepcopy(tiny.tiny_model(vocab_size=5000)))
    policy.use(FAST)
    policy.token_filter = TokenFilter(top_p=0.9)
    batch = policy.packer.pack(tiny.random_samples(0, groups=10), policy.device)
    with torch.profiler.profile(record_shapes=True) as profile:
        policy(batch).logprobs.sum().backward()
    shapes = {tuple(s) for event in profile.events() for s in event.input_shapes if s}
    assert len(batch["targets"]) > 300
    assert max(shape[0] for shape in shapes if shape[1:] == (5000,)) == 50
