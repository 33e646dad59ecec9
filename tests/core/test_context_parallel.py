"""Ranks that share each micro-batch's tokens, against one learner."""

import random
from dataclasses import replace

import numpy as np
import pytest
import torch
import torch.distributed as dist

from env_runners.models import expert_routing
from env_runners.models.loading import ModelSpec
from learner.core.forward.policy import FAST, Policy
from learner.core.metric_accumulator import merge_stats
from learner.core.objective.losses import CORRECTIONS, Objective
from learner.core.objective.stop_tokens import StopTokens
from learner.models import lora
from learner.models.shape import Shape
from tests import tiny
from tests.core.ranks import gloo_ranks, updater
from tests.core.retained_memory import peak_bytes
from tests.training.test_out_of_memory import RunsOut
from tests.vision.models import FAMILIES, noise
from tests.vision.test_policy import asking, prepared, replies_to

pytestmark = pytest.mark.cluster

# The number of ranks, how many share tokens, and whether they are sharded.
LAYOUTS = {"2": (2, 2, False), "4": (4, 4, False), "2x2 with FSDP": (4, 2, True)}
PADDED = {"falcon_h1", "bloom"}
FOUR_HEADS = {"num_attention_heads": 4, "linear_num_value_heads": 4, "linear_num_key_heads": 2}
PLAIN_LOSS = Objective(sampler_cap=None)


@pytest.fixture(scope="module")
def worlds(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    with gloo_ranks(2, folder / "two") as two, gloo_ranks(4, folder / "four") as four:
        yield {2: two, 4: four}


def on_tree(architecture="qwen3", seed=0, adapter=None, dtype=torch.float32, **sizes):
    given = tiny.COMMON | tiny.ARCHITECTURES[architecture]
    sizes = {key: size for key, size in FOUR_HEADS.items() if key in given} | sizes
    sizes |= {"head_dim": 16} if architecture.startswith(("lfm2", "granite", "gpt2")) else {}
    model = tiny.tiny_model(architecture, seed, **sizes)
    if adapter:
        lora.attach(model, ModelSpec("", "fp32", lora=adapter), with_reference=False)
        for name, parameter in model.named_parameters():
            if "lora_B" in name:
                parameter.data.normal_(0, 0.1)
    policy = Policy(model, dtype=dtype)
    policy.use(FAST)
    return policy


def compare(worlds, layout, job, *args, tolerance=1e-5):
    """`job` takes its layout's keywords, and returns a list of updates' results."""
    size, context, sharded = LAYOUTS[layout]
    each = worlds[size](job, *args, context=context, sharded=sharded)
    for (expected, stats), *results in zip(job(*args), *each, strict=True):
        assert max(tiny.relative_error(gradient, expected) for gradient, _ in results) < tolerance
        merged = merge_stats(own for _, own in results[::context])
        for name in stats.keys() - {"tokens", "seconds", "loss"}:
            assert merged[name].finite == stats[name].finite, name
            assert merged[name].total == pytest.approx(stats[name].total, rel=10 * tolerance), name
    return each


def of_family(architecture, **layout):
    policy, samples = on_tree(architecture), tiny.random_samples(1)
    assert Shape.of(policy.model).divisible % 4 == 0
    return [updater(policy, PLAIN_LOSS, **layout)(samples)]


@pytest.mark.parametrize("layout", [pytest.param("2", marks=pytest.mark.thorough), *[*LAYOUTS][1:]])
@pytest.mark.parametrize("architecture", [a for a in tiny.ARCHITECTURES if a not in PADDED])
def test_each_familys_gradient_is_one_learners(worlds, architecture, layout):
    compare(worlds, layout, of_family, architecture)


def of_random_trees(seed, **layout):
    """Some end in so few trained tokens that most ranks have none, and one is a single token."""
    rng = random.Random(seed)
    policy = on_tree(rng.choice(["mistral", "qwen3_5_text"]), num_key_value_heads=1)
    update = updater(policy, PLAIN_LOSS, max_tokens=rng.choice([20, 4096]), **layout)
    cases = [
        tiny.random_samples(rng.randrange(999), *(rng.randint(1, 3) for _ in "gs"), 70)
        for _ in range(4)
    ]
    for length in (2, *rng.sample(range(3, 300), 3)):
        ids = rng.choices(range(tiny.VOCABULARY), k=length)
        cases.append([tiny.sample(ids, length - 1, advantage=1.0, weight=1.0)])
    return [update(samples) for samples in cases]


@pytest.mark.parametrize(("layout", "seed"), [*zip([*LAYOUTS] * 2, range(6), strict=True)])
def test_random_trees_of_any_length_give_one_learners_gradient(worlds, layout, seed):
    compare(worlds, layout, of_random_trees, seed)


def with_everything(adapter, dtype, **layout):
    policy = on_tree("qwen3_moe", adapter=adapter, dtype=dtype)
    policy.recomputes, rng = True, np.random.default_rng(0)
    others = {"reference": on_tree(seed=1, dtype=dtype), "teacher": on_tree("gemma2", dtype=dtype)}
    samples = [
        replace(
            one,
            sampler_logprobs=rng.normal(-6.6, 0.1, len(one.trained)),
            routes=expert_routing.Routes([(one.inputs[:, None, None] + np.eye(2, dtype=int)) % 4]),
            share=0.01,
            masks=[],
        )
        for one in tiny.random_samples(2)
    ]
    for one in samples:
        allowed = sum(1 << int(token) for token in {*one.ids, 5, 6}).to_bytes(76, "little")
        one.masks[:] = [allowed if n % 2 else None for n in range(len(one.trained))]
    stops = StopTokens(frozenset(int(one.ids[-1]) for one in samples[:3]), frozenset({5}))
    keys = {"sequence_ratio": True, "correction": CORRECTIONS["sequence_truncate"], "beta": 0.1}
    objective = Objective(**keys, entropy_coef=0.1, teacher_weight=0.5, stop_tokens=stops)
    return [updater(policy, objective, max_tokens=40, **others, **layout)(samples)]


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(
    ("adapter", "dtype", "tolerance"),
    [
        (None, torch.float32, 1e-5),
        ({"r": 4, "target_modules": ["v_proj", "o_proj"]}, torch.float32, 1e-5),
        (None, torch.bfloat16, 5e-2),
    ],
    ids=["full", "LoRA", "bf16"],
)
def test_it_goes_with_routes_recomputation_grammars_other_models_and_sequence_ratios(
    worlds, layout, adapter, dtype, tolerance
):
    compare(worlds, layout, with_everything, adapter, dtype, tolerance=tolerance)


def with_scaled_rotary(**layout):
    factors = {"short_factor": [1.0] * 16, "long_factor": [4.0] * 16, "rope_theta": 1e4}
    rope = {"rope_type": "longrope", "original_max_position_embeddings": 40, **factors}
    samples = [tiny.sample(range(60), advantage=1.0, weight=1.0)]
    return [updater(on_tree("llama", rope_parameters=rope), PLAIN_LOSS, **layout)(samples)]


def test_all_ranks_scale_their_rotary_frequencies_by_the_whole_length(worlds):
    compare(worlds, "2", with_scaled_rotary)


def with_images(folder, **layout):
    chat, _, policy, _ = prepared(folder)
    turns = [asking("Look: ", noise(0), " and ", noise(2, 32, 64), "Which?"), asking("No image.")]
    samples = [
        replace(one, advantages=one.advantages + n - 2.5, weights=one.weights + 1)
        for n, one in enumerate(replies_to(chat, turns[0], 0) + replies_to(chat, turns[1], 1))
    ]
    return [updater(policy, PLAIN_LOSS, max_tokens=30, **layout)(samples)]


@pytest.mark.parametrize("layout", ["2", "2x2 with FSDP"])
@pytest.mark.parametrize("family", [family for family in FAMILIES if family != "gemma3"])
def test_images_may_lie_across_ranks(worlds, vlm_folder, family, layout):
    compare(worlds, layout, with_images, vlm_folder(family))


def running_out(**layout):
    policy, samples = on_tree("qwen3_5_text"), tiny.random_samples(3, longest=14)
    policy.recomputes, rng = True, random.Random(0)
    update = updater(policy, PLAIN_LOSS, max_tokens=60, **layout)
    update(samples)  # FSDP sets itself up in the first.
    with RunsOut(()) as seen:
        update(samples)
    results = []
    for trial in range(8):
        own = layout and dist.get_rank() in (trial % dist.get_world_size(), trial - 4)
        with RunsOut([rng.randint(1, 999) * seen.count // 1050 + 1] if own else ()):
            results.append(update(samples))
    return results


@pytest.mark.parametrize("layout", LAYOUTS)
def test_ranks_that_run_out_of_memory_anywhere_leave_none_waiting_and_change_nothing(
    worlds, layout
):
    first, *_ = compare(worlds, layout, running_out)
    assert all(stats["retry_tokens"].finite for _, stats in first)


def activation_peak(**layout):
    policy = on_tree(num_hidden_layers=4, head_dim=16, hidden_size=128, intermediate_size=512)
    update = updater(policy, PLAIN_LOSS, **layout)
    ids = np.random.default_rng(0).integers(tiny.VOCABULARY, size=16_385)
    return peak_bytes(lambda: update([tiny.sample(ids, advantage=1.0, weight=1.0)]))


def test_each_rank_holds_its_share_of_a_long_samples_activations(worlds):
    alone = activation_peak()
    shares = [max(worlds[size](activation_peak, context=size)) / alone for size in (2, 4)]
    print(f"{alone / 2**20:.0f} MiB alone, and shares of {shares}")
    assert shares[0] <= 0.6 and shares[1] <= 0.35
