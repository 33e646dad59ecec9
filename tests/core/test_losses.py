import math

import pytest
import torch

from learner.core import metrics
from learner.core.forward.packing import PADDED
from learner.core.metric_accumulator import MetricAccumulator
from learner.core.objective.losses import LOSSES, Objective
from learner.core.parallel.data_parallel import FILLER
from learner.core.samples import Likelihoods
from tests import tiny

NAN, INF = math.nan, math.inf
RATIOS = [metrics.POLICY_RATIO, metrics.SAMPLER_RATIO]


def evaluate(objective, logprobs, advantage=-1.0, **columns):
    """The loss, its gradient and the statistics, for one sample with the given log-probs."""
    count = len(logprobs)
    sample = (
        tiny.sample(range(count + 1), advantage=advantage, weight=1 / count) if count else FILLER[0]
    )
    batch = PADDED.pack([sample], torch.device("cpu"))
    logprobs = torch.tensor(logprobs, dtype=torch.float32, requires_grad=True)
    batch["sampler_logprobs"] = batch["reference_logprobs"] = logprobs.detach()
    batch.update({name: torch.as_tensor(values).float() for name, values in columns.items()})
    accumulator = MetricAccumulator()
    loss = objective(Likelihoods(logprobs, torch.zeros(count)), batch, accumulator)
    loss.backward()
    return loss.item(), logprobs.grad, accumulator.summaries()


def stats_for(name, ratios):
    column = "old_logprobs" if name == metrics.POLICY_RATIO else "sampler_logprobs"
    return evaluate(Objective(), [0.0] * len(ratios), **{column: -torch.tensor(ratios).log()})[2]


@pytest.mark.parametrize("loss", LOSSES)
@pytest.mark.parametrize("sequence_ratio", [False, True])
@pytest.mark.parametrize("column", ["old_logprobs", "sampler_logprobs", "reference_logprobs"])
def test_extreme_logprobs_leave_gradients_finite(loss, sequence_ratio, column):
    objective = Objective(LOSSES[loss], sequence_ratio=sequence_ratio, beta=0.1)
    extremes = [-201.0, -181.0, -1.0] + ([] if column == "reference_logprobs" else [NAN, -INF])
    for extreme in extremes:
        value, grad, _ = evaluate(objective, [-101.0, -2.0], **{column: [extreme, -2.0]})
        assert math.isfinite(value)
        assert grad.square().sum().isfinite()


def test_a_non_finite_ratio_adds_no_loss_but_stays_in_the_divisor():
    value, grad, _ = evaluate(Objective(), [-1.0] * 4, sampler_logprobs=[-1, NAN, -INF, -1])
    assert value == pytest.approx(0.5)
    assert grad.tolist() == pytest.approx([0.25, 0, 0, 0.25])


@pytest.mark.parametrize("name", RATIOS)
def test_ratio_metrics_cover_the_finite_ratios(name):
    report = metrics.report(stats_for(name, [0.5, NAN, 2, INF]), steps=1)
    figures = [report[f"{name}/{figure}"] for figure in ("min", "max", "mean", "non_finite")]
    assert figures == pytest.approx([0.5, 2, 1.25, 2])


@pytest.mark.parametrize("name", RATIOS)
@pytest.mark.parametrize("ratios", [[NAN, NAN], []])
def test_with_no_finite_ratio_the_metrics_are_absent(name, ratios):
    report = metrics.report(stats_for(name, ratios), steps=1)
    assert {k: v for k, v in report.items() if k.startswith(name)} == {
        f"{name}/non_finite": len(ratios)
    }
    assert all(math.isfinite(value) for value in report.values())


def test_the_sampler_correction_is_truncated_per_token():
    sampler = -torch.tensor([0.5, 1.0, 10.0]).log()
    _, grad, _ = evaluate(Objective(), [0.0] * 3, sampler_logprobs=sampler)
    assert (grad * 3).tolist() == pytest.approx([0.5, 1, 3])
    _, grad, _ = evaluate(Objective(sampler_cap=None), [0.0] * 3, sampler_logprobs=sampler)
    assert (grad * 3).tolist() == pytest.approx([1, 1, 1])


def test_clipping_is_asymmetric_and_counted():
    old = -torch.tensor([0.7, 1.25, 1.3]).log()
    objective = Objective(epsilon=0.2, epsilon_high=0.28, sampler_cap=None)
    _, grad, stats = evaluate(objective, [0.0] * 3, advantage=1.0, old_logprobs=old)
    assert (grad * 3).tolist() == pytest.approx([-0.7, -1.25, 0])
    assert metrics.report(stats, 1)["clip_ratio/high_mean"] == pytest.approx(1 / 3)


def test_masked_samples_leave_the_token_divisor():
    assert LOSSES["dapo"].token_weights([2, 3, 0, 0], [6] * 4) == [1 / 5, 1 / 5, 0, 0]
    assert LOSSES["dapo"].token_weights([0, 0], [6] * 2) == [0, 0]
