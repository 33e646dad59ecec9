"""The fast paths against each model's own forward pass."""

import copy

import pytest
import torch

from env_runners.models import families
from learner.core.device_check import to_device
from learner.core.forward import lm_head, recurrence, tree_attention
from learner.core.forward.policy import FAST, PLAIN, ComputePath, Policy
from learner.core.forward.startup_probe import choose_path
from tests import tiny
from tests.core.kept import kept_bytes

NOT_SHARING = {
    "falcon_h1": "hybrid layers",
    "bloom": "attention can't be replaced",
}
SHARING = [name for name in tiny.ARCHITECTURES if name not in NOT_SHARING]


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    """So that tiny trees span several blocks, and the vocabulary several tiles."""
    monkeypatch.setattr(tree_attention, "BLOCK_SIZE", 16)
    monkeypatch.setattr(recurrence, "CHUNK", 8)
    monkeypatch.setattr(lm_head, "TILE_ELEMENTS", {"cpu": 1, "cuda": 1})


def score(policy, samples):
    return policy(to_device(policy.packer.pack(samples, policy.device), policy.device))


@pytest.mark.parametrize("architecture", [*SHARING, *NOT_SHARING])
def test_logprobs_and_gradients_are_the_models_own(architecture, device):
    model = tiny.tiny_model(architecture).to(device)
    policy = Policy(copy.deepcopy(model), temperature=0.7)
    note = choose_path(policy)
    reason = NOT_SHARING.get(architecture)
    assert policy.path == ComputePath(tree=reason is None, tiled_head=True), note
    assert note is None if reason is None else reason in note
    for seed in range(4):
        tiny.assert_matches(policy, model, tiny.random_samples(seed))


def test_a_head_of_an_unknown_kind_keeps_whole_logits(device):
    model = tiny.tiny_model().to(device)
    model.register_forward_hook(lambda *call: call[2].__class__(logits=call[2].logits * 3))
    policy = Policy(copy.deepcopy(model))
    assert "whole logits" in choose_path(policy)
    assert policy.path == PLAIN
    tiny.assert_matches(policy, model, tiny.random_samples(0))


def test_a_window_that_only_the_mask_knows_of_is_not_overlooked(monkeypatch):
    monkeypatch.delitem(families.FAMILIES, "phimoe")
    assert "sliding window" in choose_path(Policy(tiny.tiny_model("phimoe")))


@pytest.mark.parametrize("architecture", SHARING)
def test_layers_see_each_distinct_prefix_once(architecture):
    policy = Policy(tiny.tiny_model(architecture))
    choose_path(policy)
    seen = []
    for layer in policy.layers():
        layer.register_forward_pre_hook(lambda _, args: seen.append(args[0].shape[:-1].numel()))
    samples = tiny.random_samples(seed=0)
    score(policy, samples)
    prefixes = {tuple(s.ids[:length]) for s in samples for length in range(1, len(s.ids))}
    assert seen == [len(prefixes)] * policy.model.config.num_hidden_layers
    assert len(prefixes) < sum(len(s.inputs) for s in samples) / 2


def test_entropy_is_the_plain_paths(device):
    policy, samples = Policy(tiny.tiny_model("gemma2").to(device), 0.7), tiny.random_samples(0)
    expected = score(policy, samples).entropy
    policy.use(FAST)
    torch.testing.assert_close(score(policy, samples).entropy, expected, rtol=1e-4, atol=0)


@pytest.mark.parametrize(
    "architecture", ["llama", "gpt2", "qwen3_moe", "qwen3_5_text", "gemma4_text"]
)
def test_checkpointing_saves_less_and_changes_nothing(architecture, device):
    model, samples = tiny.tiny_model(architecture).to(device), tiny.random_samples(0)
    policy = Policy(copy.deepcopy(model))
    choose_path(policy)
    before = saved(policy, samples)
    policy.recomputes = True
    assert saved(policy, samples) < before / 2
    tiny.assert_matches(policy, model, samples)


def saved(policy, samples):
    if policy.device.type == "cpu":  # where the policy's own hooks would hide these
        return kept_bytes(lambda: score(policy, samples))
    sizes = []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: sizes.append(x.numel()), lambda x: x):
        score(policy, samples)
    return sum(sizes)


@pytest.mark.parametrize(
    "architecture",
    ["llama", "gemma2", "qwen3_moe", "gpt2", "qwen3_5_text", "lfm2", "nemotron_h"],
)
def test_bf16_compute_stays_close_and_keeps_fp32_gradients(architecture, device):
    model, samples = tiny.tiny_model(architecture).to(device), tiny.random_samples(0)
    policy = Policy(copy.deepcopy(model), dtype=torch.bfloat16)
    assert choose_path(policy) is None
    expected = torch.cat([tiny.own_logprobs(model, s.ids, s.trained) for s in samples])
    actual = score(policy, samples).logprobs
    expected.sum().backward()
    actual.sum().backward()
    assert 0 < (actual - expected).abs().mean() < 0.03
    assert {p.grad.dtype for p in policy.parameters()} == {torch.float32}
    assert tiny.relative_error(tiny.gradient(policy), tiny.gradient(model)) < 0.15


def test_no_tensor_spans_tokens_and_vocabulary_or_the_whole_pack():
    policy, samples = Policy(tiny.tiny_model(vocab_size=5000)), tiny.random_samples(0, groups=30)
    policy.use(FAST)
    with torch.profiler.profile(record_shapes=True) as profile:
        scores = score(policy, samples)
        scores.logprobs.sum().backward()
    shapes = {tuple(s) for event in profile.events() for s in event.input_shapes if s}
    tokens = policy.packer.pack(samples, policy.device)["obs"]["input_ids"].numel()
    assert any(tokens in shape for shape in shapes)
    assert not any(shape.count(tokens) > 1 for shape in shapes)
    assert {shape for shape in shapes if 5000 in shape} <= {(5000, 64)}


@pytest.mark.parametrize("path", [FAST, PLAIN])
def test_gpt2_scores_a_row_the_same_beside_longer_ones(path):
    policy = Policy(tiny.tiny_model("gpt2"))
    policy.use(path)
    short = tiny.sample([500, 6, 7, 8])
    alone = score(policy, [short]).logprobs
    beside = score(policy, [tiny.sample(range(3, 40)), short, tiny.sample(range(9, 30))]).logprobs
    torch.testing.assert_close(beside[36:39], alone)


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
