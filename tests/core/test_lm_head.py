import numpy as np
import pytest
import torch

from env_runners.models.token_masks import TokenMasks
from learner.core.forward import lm_head
from learner.core.objective import top_p_filter
from learner.core.objective.top_p_filter import TokenFilter


def test_temperature_is_part_of_the_logprob():
    layer = torch.nn.Linear(1, 3, bias=False)
    layer.weight.data = torch.tensor([[2.0], [1.0], [0.0]])
    hidden, targets = torch.ones(1, 1), torch.tensor([0])
    tiled = lm_head.tiled_scores(hidden, layer, targets, lm_head.LogitTransform(temperature=0.5))
    plain = lm_head.plain_scores(layer(hidden), targets, 0.5)
    assert [tiled.logprobs.item(), plain.logprobs.item()] == pytest.approx([-0.1429] * 2, abs=1e-4)


@pytest.mark.parametrize("softcap", [None, 2.0])
@pytest.mark.parametrize("with_logprobs", [False, True])
def test_the_entropys_gradient_is_that_of_whole_logits(softcap, with_logprobs, monkeypatch):
    monkeypatch.setitem(lm_head.TILE_ELEMENTS, "cpu", 1)
    torch.manual_seed(0)
    layer, hidden = torch.nn.Linear(16, 700), torch.randn(9, 16, requires_grad=True)
    targets, upstream = torch.randint(700, (9,)), torch.randn(2, 9)

    def gradients(logprobs, entropy, *_):
        loss = (entropy * upstream[0]).sum()
        loss = loss + (logprobs * upstream[1]).sum() if with_logprobs else loss
        return torch.autograd.grad(loss, [hidden, *layer.parameters()], retain_graph=True)

    logits = 3 * layer(hidden)
    logits = softcap * (logits / softcap).tanh() if softcap else logits
    odds = torch.distributions.Categorical(logits=logits / 0.7)
    expected = gradients(odds.log_prob(targets), odds.entropy())
    transform = lm_head.LogitTransform(3.0, softcap, 0.7)
    tiled = lm_head.tiled_scores(hidden, layer, targets, transform)
    for scores in (tiled, lm_head.plain_scores(logits, targets, 0.7)):
        torch.testing.assert_close(gradients(*scores), expected, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("softcap", [None, 2.0])
@pytest.mark.parametrize("token_filter", [None, TokenFilter(top_p=0.9, top_k=7)], ids=str)
def test_a_mask_gives_the_distribution_over_what_it_allows(softcap, token_filter, monkeypatch):
    monkeypatch.setitem(lm_head.TILE_ELEMENTS, "cpu", 1)
    monkeypatch.setitem(top_p_filter.CHUNK_ELEMENTS, "cpu", 4 * 701)
    torch.manual_seed(0)
    layer, hidden = torch.nn.Linear(16, 701), torch.randn(9, 16, requires_grad=True)
    allowed, targets = torch.rand(9, 701) < 0.3, torch.randint(300, 600, (9,))
    allowed[0], allowed[1], allowed[2, :300], allowed[:, 680:] = True, False, False, False
    allowed[1, 5] = allowed[0] = allowed[range(9), targets] = True
    masks = [np.packbits(row[:680], bitorder="little").tobytes() for row in allowed.numpy()]
    masks = TokenMasks.of([None, *masks[1:]], 701)

    def with_gradients(logprobs, entropy, *_):
        loss = logprobs.sum() + 0.3 * entropy.sum()
        return (
            logprobs,
            entropy,
            torch.autograd.grad(loss, [hidden, *layer.parameters()], retain_graph=True),
        )

    logits = softcap * (layer(hidden) / softcap).tanh() if softcap else layer(hidden)
    rows = (
        lm_head.plain_scores(row[own][None], own[:target].sum()[None], 0.7, token_filter)[:2]
        for row, own, target in zip(logits, allowed, targets, strict=True)
    )
    expected = with_gradients(*map(torch.cat, zip(*rows, strict=True)))
    transform = lm_head.LogitTransform(1.0, softcap, 0.7)
    tiled = lm_head.tiled_scores(hidden, layer, targets, transform, False, token_filter, masks)
    for scores in (tiled, lm_head.plain_scores(logits, targets, 0.7, token_filter, masks)):
        torch.testing.assert_close(with_gradients(*scores), expected, rtol=1e-4, atol=1e-5)
