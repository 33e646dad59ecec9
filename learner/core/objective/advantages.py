"""Rewards to group-relative advantages."""

from collections.abc import Callable

import torch
from torch import Tensor

STD_FLOOR = 1e-4


def _std(rewards: Tensor) -> Tensor:
    """Bessel's standard deviation of each row, leaving NaNs out."""
    squares = (rewards - rewards.nanmean(-1, keepdim=True)).square().nansum(-1, keepdim=True)
    count = (~rewards.isnan()).sum(-1, keepdim=True)
    return (squares / (count - 1).clamp(min=1)).sqrt()


SCALES: dict[str, Callable[[Tensor], Tensor | float]] = {
    "group": lambda rewards: _std(rewards) + STD_FLOOR,
    "batch": lambda rewards: _std(rewards.reshape(1, -1)) + STD_FLOOR,
    "none": lambda rewards: 1.0,
}


def group_advantages(rewards: Tensor, scale: str = "group") -> Tensor:
    """Maps rewards [groups, samples] to advantages. NaN means unscored, and gets 0."""
    rewards = rewards.double()
    # The mean of equal floats can differ from them by rounding; the mean of zeros can't.
    shifted = rewards - rewards.nan_to_num(nan=-torch.inf).amax(-1, keepdim=True)
    centred = shifted - shifted.nanmean(-1, keepdim=True)
    return (centred / SCALES[scale](rewards)).nan_to_num(nan=0.0)


def decoupled_advantages(scores: Tensor, weights: Tensor, rewards: Tensor) -> Tensor:
    """GDPO: each of K rewards' scores [K, groups, samples] is normalised before it is weighed.

    `weights` are [K, groups, 1]. The sum is normalised once more, over the whole batch.
    """
    summed = (group_advantages(scores) * weights).sum(0).where(~rewards.isnan(), torch.nan)
    return group_advantages(summed.view(1, -1)).view_as(summed)
