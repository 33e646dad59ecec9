"""Calls the user's `advantage_fn`, for an advantage by episode, by turn or by token."""

import math
from collections.abc import Iterable
from copy import deepcopy

import numpy as np
import torch
from torch import Tensor

from env_runners.episodes.episode_config import row_with_prompt
from env_runners.group_summary import GroupSummary
from env_runners.prompts.chat import Turn
from env_runners.records import Episode, Group, Task, TokenPath
from learner.plan.user_functions import UserFunction
from learner.records import Advantage
from rewards.base.errors import InputError
from rewards.records import Scores

OFFERED = ("scores", "lengths", "rows", "turn_rewards", "turn_lengths")


def custom_advantages(
    function: UserFunction,
    tasks: list[Task],
    groups: list[GroupSummary],
    rewards: Tensor,
    scores: dict[str, Tensor],
) -> list[list[Advantage]]:
    turn_lengths, turn_rewards = _turns(groups, rewards)
    lengths = turn_lengths.sum(-1)
    if not lengths.any():  # Every episode failed before its first reply.
        return torch.zeros_like(rewards).tolist()
    rows = (deepcopy(row_with_prompt(task.row, Turn(task.row.prompt))) for task in tasks)
    by_token = torch.Size([*rewards.shape, int(lengths.max())])
    result = function(
        {rewards.shape: "completion", turn_lengths.shape: "turn", by_token: "token"},
        rewards=rewards.clone(),
        scores=scores,
        lengths=lengths.clone(),
        rows=list(rows) if "rows" in function.keywords else None,
        turn_rewards=turn_rewards,
        turn_lengths=turn_lengths.clone(),
    ).double()

    def own(group: int, sample: int) -> Advantage:
        if math.isnan(unscored[group, sample]) or not groups[group].lengths[sample]:
            return 0.0
        values, summary = array[group, sample], groups[group]
        if result.shape == turn_lengths.shape:
            values = values[: len(summary.turn_lengths[sample])]
        elif result.shape == by_token:
            values = values[: summary.lengths[sample]]
        if not np.isfinite(values).all():
            raise InputError(
                "advantage_fn returned NaN or infinity for a scored completion. Guard its "
                "divisions, and use nanmean, since a reward of None arrives as NaN."
            )
        if result.shape == turn_lengths.shape:
            return tuple(values.tolist())
        return values if values.ndim else values.item()

    array, unscored = result.detach().numpy(), rewards.numpy()
    return [[own(g, s) for s in range(rewards.shape[1])] for g in range(len(groups))]


def _turns(groups: list[GroupSummary], rewards: Tensor) -> tuple[Tensor, Tensor]:
    """Returns each turn's tokens and reward [groups, samples, turns]. The last gets the rest."""
    each = [lengths for group in groups for lengths in group.turn_lengths]
    steps = [own for group in groups for own in group.turn_rewards]
    width = max(map(len, each))
    width += width == max(map(sum, each))  # or a result by turn would look like one by token
    lengths, given = np.zeros((len(each), width), int), np.full((len(each), width), np.nan)
    totals = rewards.flatten().tolist()
    for row, (stepped, own, total) in enumerate(zip(steps, each, totals, strict=True)):
        lengths[row, : len(own)] = own
        if own and not math.isnan(total):
            earlier = [*stepped, *[0.0] * len(own)][: len(own) - 1]
            given[row, : len(own)] = [*earlier, total - sum(earlier)]
    shape = *rewards.shape, width
    return torch.from_numpy(lengths).view(shape), torch.from_numpy(given).view(shape)


def made_up_summary(task: Task, names: Iterable[str], values: list[float | None]) -> GroupSummary:
    """Builds a group for a trial call. Its episodes score `values`, and differ in length."""
    sampled = (np.arange(1, 3 + index) for index in range(task.size))
    paths = (TokenPath(np.arange(len(s) + 1), s, 0.0 * s, 0 * s) for s in sampled)
    episodes = [Episode([path], [], "terminated") for path in paths]
    scores = Scores(values, dict.fromkeys(names, values), {})
    return GroupSummary.of(Group(task, "", episodes, scores, 1))
