import pytest
import torch

from learner.core.objective.advantages import SCALES, group_advantages

NAN = float("nan")


@pytest.mark.parametrize("scale", SCALES)
def test_equal_rewards_give_exactly_zero(scale):
    torch.manual_seed(0)
    levels = torch.cat([torch.tensor([0.9, 0.1, -3e7]).double(), torch.randn(200).double()])
    assert not group_advantages(levels[:, None].expand(-1, 3), scale).any()


def test_an_unscored_completion_leaves_the_baseline():
    advantages = group_advantages(torch.tensor([[1, NAN, 0.5], [NAN, NAN, NAN], [NAN, 4, NAN]]))
    assert advantages[0].tolist() == pytest.approx([0.707, 0, -0.707], abs=1e-3)
    assert not advantages[1:].any()


@pytest.mark.parametrize("seed", range(5))
def test_scales_match_their_definitions(seed):
    torch.manual_seed(seed)
    rewards = torch.randn(5, 6).double()
    centred = rewards - rewards.mean(1, keepdim=True)
    divisors = {
        "group": rewards.std(1, keepdim=True) + 1e-4,
        "batch": rewards.std() + 1e-4,
        "none": 1,
    }
    for scale, divisor in divisors.items():
        torch.testing.assert_close(group_advantages(rewards, scale), centred / divisor)
