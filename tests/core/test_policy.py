"""The fast paths against each model's own forward pass."""

import copy

import pytest
import torch

from learner.core.batch_to_device import to_device
from learner.core.forward import lm_head, onednn_attention, recurrence, tree_attention
from learner.core.forward.policy import FAST, PLAIN, ComputePath, Policy
from learner.core.forward.startup_probe import choose_path
from tests import tiny
from tests.core.retained_memory import retained_bytes

NOT_SHARING = {
    "falcon_h1": "hybrid layers",
    "bloom": "attention can't be replaced",
}
SHARING = [name for name in tiny.ARCHITECTURES if name not in NOT_SHARING]


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    """So that tiny trees span several blocks, and the vocabulary several tiles."""
    monkeypatch.setattr(tree_attention, "BLOCK_SIZE", 16)
    monkeypatch.setattr(onednn_attention, "BLOCK_SIZE", 16)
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
    for seed in range(2):
        tiny.assert_matches(policy, model, tiny.random_samples(seed))


@pytest.mark.parametrize("architecture", ["llama", "gpt_oss", "qwen3_moe"])
@pytest.mark.parametrize("recomputes", [False, True])
def test_either_cpu_library_gives_the_models_own_gradients(architecture, recomputes, cpu_library):
    model = tiny.tiny_model(architecture)
    policy = Policy(copy.deepcopy(model))
    policy.use(FAST)
    policy.recomputes = recomputes
    tiny.assert_matches(policy, model, tiny.random_samples(0))


@pytest.mark.parametrize("architecture", SHARING)
def test_layers_see_each_distinct_prefix_once(architecture):
    policy = Policy(tiny.tiny_model(architecture))
    policy.use(FAST)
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
        return retained_bytes(lambda: score(policy, samples))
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
    policy, samples = Policy(tiny.tiny_model(vocab_size=5000)), tiny.random_samples(0, groups=12)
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
