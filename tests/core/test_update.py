import copy
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
import torch

from learner.core.forward.policy import FAST, PLAIN, Policy
from learner.core.objective.losses import LOSSES, Objective
from learner.core.optim.adam import Adam
from learner.core.update import RankBatch
from tests import tiny

UNCORRECTED = Objective(sampler_cap=None)


def gradient_of(model, samples, path, max_tokens, objective=UNCORRECTED, grad_clip=None, **options):
    policy = Policy(copy.deepcopy(model), **options)
    policy.use(path)
    recorder = tiny.Recorder(policy)
    report = tiny.run_update(
        policy,
        recorder,
        RankBatch([samples], [0.0]),
        objective,
        max_tokens=max_tokens,
        grad_clip=grad_clip,
    )
    return recorder.gradients[0], report


@pytest.mark.parametrize("path", [FAST, PLAIN])
@pytest.mark.parametrize("max_tokens", [1, 100])
def test_the_loss_is_a_token_mean_under_any_split(path, max_tokens):
    model = tiny.tiny_model()
    samples = [
        tiny.sample([5, 6, 7], 2, advantage=1.0),
        tiny.sample([5, 6, 8, 9, 2], 2, advantage=-1.0),
    ]
    actual, report = gradient_of(model, tiny.weighed(samples, LOSSES["dapo"], 8), path, max_tokens)
    sum(
        -s.advantages[0] * tiny.own_logprobs(model, s.ids, s.trained).sum() / 4 for s in samples
    ).backward()
    assert report["loss"] == pytest.approx(0.5)
    assert report["learner/microbatches"] == (2 if max_tokens == 1 else 1)
    assert tiny.relative_error(actual, tiny.gradient(model)) < 1e-5


def test_in_bf16_many_micro_batches_round_no_worse_than_one():
    model, samples = tiny.tiny_model(), tiny.random_samples(0, groups=8)
    samples = tiny.weighed(samples, LOSSES["dapo"], 64)
    exact, _ = gradient_of(model, samples, FAST, 10_000)
    many, one = (gradient_of(model, samples, FAST, n, dtype=torch.bfloat16)[0] for n in (1, 10_000))
    assert tiny.relative_error(many, exact) < 1.2 * tiny.relative_error(one, exact) < 0.05


@pytest.mark.parametrize("seed", range(5))
def test_any_budget_gives_the_padded_twins_gradient(seed, device):
    model, loss = tiny.tiny_model(seed=seed).to(device), list(LOSSES.values())[seed]
    samples = tiny.weighed(tiny.random_samples(seed), loss, 64)
    objective = replace(UNCORRECTED, loss=loss, sequence_ratio=seed % 2 == 1)
    expected, _ = gradient_of(model, samples, PLAIN, 10_000, objective)
    for max_tokens in (1, 90, 10_000):
        actual, _ = gradient_of(model, samples, FAST, max_tokens, objective)
        assert tiny.relative_error(actual, expected) < 1e-5


def test_the_gradient_is_clipped_and_its_norm_reported_unclipped():
    model, samples = tiny.tiny_model(), tiny.random_samples(0)
    whole, _ = gradient_of(model, samples, FAST, 1000)
    clipped, report = gradient_of(model, samples, FAST, 1000, grad_clip=0.01)
    assert report["grad_norm"] == pytest.approx(whole.norm().item(), rel=1e-4)
    assert tiny.relative_error(clipped, whole / whole.norm() * 0.01) < 1e-4


def test_a_non_finite_gradient_skips_the_step_and_is_counted():
    policy = Policy(tiny.tiny_model())
    before = copy.deepcopy(policy.state_dict())
    policy.model.lm_head.weight.register_hook(lambda grad: grad * torch.nan)
    work = RankBatch([tiny.random_samples(0)], [0.1])
    report = tiny.run_update(policy, Adam(policy), work, max_tokens=1000)
    assert report["skipped_steps"] == 1
    assert "grad_norm" not in report
    torch.testing.assert_close(policy.state_dict(), before, rtol=0, atol=0)
    assert all(p.grad is None for p in policy.parameters())


def test_a_tiny_step_survives_bf16_compute(device):
    policy = Policy(tiny.tiny_model().to(device), dtype=torch.bfloat16)
    policy.use(FAST)
    weight = policy.model.model.layers[0].mlp.up_proj.weight
    weight.data.fill_(0.02)
    work = RankBatch([tiny.random_samples(0)], [1e-6])
    tiny.run_update(policy, Adam(policy), work, UNCORRECTED, max_tokens=1000)
    assert (weight - 0.02).abs().median().item() == pytest.approx(1e-6, rel=0.02)


def test_later_steps_compare_with_the_weights_before_the_first():
    model, samples = tiny.tiny_model(), tiny.random_samples(0, groups=2)
    policy, seen = Policy(copy.deepcopy(model)), []

    def objective(scores, batch, accumulator):
        seen.append(batch.get("old_logprobs", scores.logprobs).detach())
        return UNCORRECTED(scores, batch, accumulator)

    work = RankBatch([samples[:1], samples[4:5]], [1e-2] * 4)
    report = tiny.run_update(policy, Adam(policy), work, objective, max_tokens=1000)
    expected = [tiny.own_logprobs(model, s.ids, s.trained) for s in (samples[0], samples[4])]
    torch.testing.assert_close(seen, expected * 2)
    assert abs(np.log(report["policy_ratio/max"])) > 0.01


def test_an_empty_step_has_a_zero_gradient():
    gradient, report = gradient_of(tiny.tiny_model(), [], FAST, 100)
    assert not gradient.any()
    assert report["loss"] == 0


def test_core_imports_without_the_cluster_libraries():
    code = """
import sys
absent = ["ray", "vllm", "gymnasium", "datasets"]
absent += [name for name in sys.modules if name.partition(".")[0] in absent]
sys.modules.update(dict.fromkeys(absent))
import learner.core.update, learner.core.forward.startup_probe
import learner.core.parallel.load_balancing
import benchmarks.update, tests.tiny
"""
    subprocess.run([sys.executable, "-X", "preloaded", "-c", code], check=True)
