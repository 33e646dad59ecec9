"""The GPU's kernels. A CPU can trace them and run them forwards, but not generate their code."""

import copy
import functools

import pytest
import torch
from torch._dynamo.testing import CompileCounter

from env_runners.models.token_masks import TokenMasks
from learner.core.batch_to_device import to_device
from learner.core.forward import compiling, flex_attention, lm_head, prefix_tree
from learner.core.forward.policy import FAST, Policy
from learner.core.forward.startup_probe import choose_path
from learner.core.metric_accumulator import MetricAccumulator
from learner.core.objective.losses import Objective
from tests import tiny


@pytest.fixture
def compilations(monkeypatch):
    """Takes the GPU's path on the CPU, and counts the graphs that it makes."""
    counter = CompileCounter()
    monkeypatch.setattr(compiling, "compiles_on", lambda device: True)
    monkeypatch.setattr(torch, "compile", functools.partial(torch.compile, backend=counter))
    monkeypatch.setattr(compiling, "compiled", functools.cache(compiling.compiled.__wrapped__))
    monkeypatch.setattr(flex_attention, "_shared_memory", lambda device: 1 << 20)
    torch.compiler.reset()
    return counter


def pack(policy, samples):
    return to_device(policy.packer.pack(samples, policy.device), policy.device)


@pytest.mark.parametrize(
    ("window", "chunk"), [(None, None), (1, None), (100, None), (300, None), (None, 300)]
)
@pytest.mark.parametrize("seed", range(2))
def test_blocks_are_skipped_or_left_unmasked_only_where_that_is_right(seed, window, chunk):
    layout = prefix_tree.lay_out([s.keys for s in tiny.random_samples(seed, longest=500)])
    layout = flex_attention.in_whole_blocks(layout)
    positions, ends = torch.from_numpy(layout.positions), torch.from_numpy(layout.ends)
    mask = flex_attention.block_mask(positions, ends, window, chunk)
    size, block = mask.shape[-1], flex_attention.BLOCK
    expected = torch.eye(size, dtype=torch.bool)
    for path in map(torch.from_numpy, layout.paths):
        visible = torch.ones(len(path), len(path), dtype=torch.bool).tril()
        chunks = torch.arange(len(path)) // (chunk or size)
        visible &= chunks[:, None] == chunks
        expected[path[:, None], path] = visible.triu(1 - (window or size))

    def spread(counts, indices):
        listed = torch.arange(indices.shape[-1]) < counts[0, 0, :, None]
        blocks = torch.zeros_like(listed).scatter(1, indices[0, 0].long(), listed)
        return blocks.repeat_interleave(block, 0).repeat_interleave(block, 1)

    partial = spread(mask.kv_num_blocks, mask.kv_indices)
    whole = spread(mask.full_kv_num_blocks, mask.full_kv_indices)
    each = mask.mask_mod(0, 0, torch.arange(size)[:, None], torch.arange(size))
    assert torch.equal(whole | (partial & each), expected)
    assert not (partial & whole).any()
    if window is chunk is None:
        needed = expected.view(-1, block, size // block, block).any(3).any(1)
        assert torch.equal((partial | whole)[::block, ::block], needed)


# The head's, and one for each kind of layer, or of part in a layer with recurrence or experts.
GRAPHS = {"llama": 2, "gemma2": 3, "qwen3_5_text": 6, "qwen3_next": 5, "nemotron_h": 6, "lfm2": 5}
GRAPHS |= {"gpt_oss": 4, "llama4_text": 4, "gemma4_text": 11}
QUICK = ("llama", "gemma2")


@pytest.mark.parametrize(
    "architecture",
    [pytest.param(name, marks=() if name in QUICK else pytest.mark.fake_gpu) for name in GRAPHS],
)
@torch.no_grad()
@pytest.mark.fake_gpu
def test_the_kernels_give_the_models_logprobs_and_compile_once(architecture, compilations):
    policy, counts = Policy(tiny.tiny_model(architecture), 0.7), []
    model, lengths = tiny.tiny_model(architecture), set()
    policy.use(FAST)
    for seed, longest in enumerate([30, 10, 120, 200]):
        samples = tiny.random_samples(seed, groups=2, size=3, longest=longest)
        lengths.add(pack(policy, samples)["obs"]["input_ids"].numel())
        expected = torch.cat([tiny.own_logprobs(model, s.ids, s.trained, 0.7) for s in samples])
        actual = policy(pack(policy, samples)).logprobs
        torch.testing.assert_close(actual, expected, rtol=1e-4, atol=0)
        counts.append(compilations.frame_count)
    assert counts == [GRAPHS[architecture]] * 4
    assert len(lengths) > 1


@pytest.mark.fake_gpu
@torch.no_grad()
def test_layers_that_share_keys_compile_whole_and_once_for_each_kind(compilations):
    kinds = {"layer_types": tiny.WINDOWED["layer_types"] * 6, "num_kv_shared_layers": 6}
    model = tiny.tiny_model("gemma4_text", enable_moe_block=False, num_hidden_layers=12, **kinds)
    policy, samples = Policy(copy.deepcopy(model)), tiny.random_samples(0)
    policy.use(FAST)
    expected = torch.cat([tiny.own_logprobs(model, s.ids, s.trained) for s in samples])
    torch.testing.assert_close(policy(pack(policy, samples)).logprobs, expected, rtol=1e-4, atol=0)
    # Sliding or not, and with keys of its own, kept for others or borrowed. And the head.
    assert compilations.frame_count == 2 * 3 + 1


def test_heads_too_wide_for_a_card_take_the_padded_path_and_say_so(compilations, monkeypatch):
    monkeypatch.setattr(flex_attention, "_shared_memory", lambda device: 65_536)  # a T4's
    policy = Policy(tiny.tiny_model("qwen3_5_text", head_dim=256))
    assert "heads of size 256 don't fit" in choose_path(policy)
    assert not policy.path.tree
    assert flex_attention.fits(128, torch.float32, policy.device)


@pytest.mark.parametrize("masked", [False, True])
def test_the_heads_gradient_compiles_once(compilations, monkeypatch, masked):
    monkeypatch.setattr(lm_head, "TILE_ELEMENTS", {"cpu": 1})
    torch.manual_seed(0)
    layer, counts = torch.nn.Linear(16, 600), []
    for length in (7, 50, 1, 33):
        hidden = torch.randn(length, 16, requires_grad=True)
        targets, inputs = torch.randint(600, (length,)), (hidden, *layer.parameters())
        bits = [bytes([255] * 75 + [n % 9]) for n in range(length)]
        masks = TokenMasks.of(bits, 600) if masked else None
        transform = lm_head.LogitTransform(temperature=0.7)
        tiled = lm_head.tiled_scores(hidden, layer, targets, transform, True, masks=masks)
        plain = lm_head.plain_scores(layer(hidden), targets, 0.7, masks=masks)
        gradients = (torch.autograd.grad(s.logprobs.sum(), inputs) for s in (tiled, plain))
        torch.testing.assert_close(*gradients)
        counts.append(compilations.frame_count)
    assert counts == [2] * 4


def test_too_many_recompilations_are_an_error(compilations):
    double = compiling.compiled(lambda x: 2 * x)
    with pytest.raises(torch._dynamo.exc.FailOnRecompileLimitHit):
        for dimensions in range(1, compiling.MAX_GRAPHS + 2):
            double(torch.ones([1] * dimensions))


@pytest.mark.gpu
def test_a_micro_batch_neither_waits_for_the_gpu_nor_recompiles():
    torch.compiler.reset()
    policy = Policy(tiny.tiny_model("qwen3").cuda(), dtype=torch.bfloat16)
    policy.use(FAST)

    def train(batch):
        Objective()(policy(batch), batch, MetricAccumulator()).backward()

    train(pack(policy, tiny.random_samples(0)))
    batches = [pack(policy, tiny.random_samples(1, longest=n)) for n in (10, 120, 200)]
    torch.cuda.set_sync_debug_mode("error")
    try:
        with torch.compiler.set_stance("fail_on_recompile"):
            for batch in batches:
                train(batch)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert tiny.gradient(policy).isfinite().all()
