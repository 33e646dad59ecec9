"""From an iteration's scored groups to an advantage for each episode, or for each token."""

import math
from collections.abc import Iterable, Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from env_runners.episodes.episode_config import row_with_prompt
from env_runners.group_summary import GroupSummary
from env_runners.prompts.chat import Turn
from env_runners.records import Episode, Group, Task, TokenPath
from learner.core.objective.advantages import decoupled_advantages, group_advantages
from learner.plan.user_functions import UserFunction
from learner.records import Advantage
from learner.settings.validation import Settings
from rewards.base.errors import InputError
from rewards.records import Scores

Weights = Mapping[str, Mapping[str, float]]  # of the rewards, by part and by name
OFFERED = ("scores", "lengths", "rows", "turn_rewards", "turn_lengths")


@dataclass(frozen=True)
class AdvantageEstimator:
    settings: Settings
    weights: Weights
    function: UserFunction | None

    @classmethod
    def of(
        cls, settings: Settings, weights: Weights, tasks: Iterable[Task]
    ) -> "AdvantageEstimator":
        """Tries the user's function out on made-up answers to `tasks`."""
        if (own := settings.advantage_fn) is None:
            return cls(settings, weights, None)
        credit = cls(settings, weights, UserFunction("advantage_fn", own, ["rewards"], OFFERED))
        shape = settings.prompts_per_iteration, settings.num_generations
        rows = torch.linspace(0, 1, math.prod(shape)).view(shape).tolist()
        tasks = list(tasks)
        pairs = zip(tasks, rows, strict=True)
        credit(tasks, [_made_up(task, weights[task.part], row) for task, row in pairs])
        return credit

    def __call__(self, tasks: list[Task], groups: list[GroupSummary]) -> list[list[Advantage]]:
        rewards = _table(group.rewards for group in groups)
        if self.function is not None:
            return self._own(self.function, tasks, groups, rewards)
        if self.settings.multi_objective_aggregation == "sum_then_normalize":
            return group_advantages(rewards, self.settings.scale_rewards).tolist()
        if not (scores := self._scores(groups)):  # Only a teacher teaches.
            return torch.zeros_like(rewards).tolist()
        weights = _table([self.weights[g.part].get(name, 0) for g in groups] for name in scores)
        stacked = torch.stack([*scores.values()])
        return decoupled_advantages(stacked, weights[..., None], rewards).tolist()

    def _scores(self, groups: list[GroupSummary]) -> dict[str, Tensor]:
        names = dict.fromkeys(name for part in self.weights.values() for name in part)
        blank: list[float | None] = [None] * len(groups[0].rewards)
        return {name: _table(g.all_scores.get(name, blank) for g in groups) for name in names}

    def _own(
        self, function: UserFunction, tasks: list[Task], groups: list[GroupSummary], rewards: Tensor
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
            scores=self._scores(groups),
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


def mean_advantage(advantage: Advantage, turn_lengths: Sequence[int]) -> float:
    """Over an episode's tokens."""
    if isinstance(advantage, float):
        return advantage
    total = np.dot(advantage, turn_lengths) if isinstance(advantage, tuple) else np.sum(advantage)
    return float(total / max(1, sum(turn_lengths)))


def _table(rows: Iterable[Sequence[float | None]]) -> Tensor:
    values = [[math.nan if value is None else value for value in row] for row in rows]
    return torch.tensor(values, dtype=torch.float64)


def _turns(groups: list[GroupSummary], rewards: Tensor) -> tuple[Tensor, Tensor]:
    """Each turn's tokens and reward [groups, samples, turns]. The last gets what no step gave."""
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


def _made_up(task: Task, names: Iterable[str], values: list[float | None]) -> GroupSummary:
    """Its episodes have `values` for every score, and differ in their lengths."""
    sampled = (np.arange(1, 3 + index) for index in range(task.size))
    paths = (TokenPath(np.arange(len(s) + 1), s, 0.0 * s, 0 * s) for s in sampled)
    episodes = [Episode([path], [], "terminated") for path in paths]
    scores = Scores(values, dict.fromkeys(names, values), {})
    return GroupSummary.of(Group(task, "", episodes, scores, 1))
