"""A resumed run equals an unbroken one only if no sum depends on which thread comes first."""

import pytest
import torch
from torch import set_num_threads  # By name: vLLM on a CPU replaces torch's with one that warns.

from learner.core.forward.packing import PADDED
from learner.core.forward.policy import ComputePath, Policy
from learner.core.metric_accumulator import MetricAccumulator
from learner.core.objective.losses import Objective
from learner.core.samples import Likelihoods
from tests import tiny

CPU = torch.device("cpu")


def gradients(compute):
    usual = torch.get_num_threads()
    set_num_threads(4)
    try:
        return {compute().numpy().tobytes() for _ in range(20)}
    finally:
        set_num_threads(usual)


@pytest.mark.parametrize("tiled_head", [True, False])
def test_tokens_that_samples_share_get_the_same_gradient_every_time(tiled_head):
    policy = Policy(tiny.tiny_model())
    policy.use(ComputePath(tree=True, tiled_head=tiled_head))
    # Enough trained tokens that torch divides them between threads.
    batch = policy.packer.pack([tiny.sample(range(40))] * 100, CPU)
    weights = torch.randn(len(batch["targets"]))

    def compute():
        policy(batch).logprobs.backward(weights)
        return tiny.gradient(policy.model)

    assert len(gradients(compute)) == 1


def test_a_ratio_for_each_sequence_gives_the_same_gradient_every_time():
    torch.manual_seed(0)
    batch = PADDED.pack([tiny.sample([0] * 50_000, advantage=1.0)], CPU)
    logprobs = -torch.rand(len(batch["targets"]), requires_grad=True)
    batch["weights"] = torch.rand_like(logprobs)
    batch["sampler_logprobs"] = logprobs.detach()

    def compute():
        scores = Likelihoods(logprobs, torch.zeros_like(logprobs))
        loss = Objective(sequence_ratio=True)(scores, batch, MetricAccumulator())
        return torch.autograd.grad(loss, logprobs)[0]

    assert len(gradients(compute)) == 1
