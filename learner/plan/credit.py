"""From an iteration's scored groups to an advantage for each episode, or for each token."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from env_runners.episodes.rules import whole_row
from env_runners.prompts.chat import Turn
from env_runners.records import Episode, Group, Task, TokenPath
from learner.core.advantages import decoupled_advantages, group_advantages
from learner.plan.user_functions import UserFunction
from learner.records import Advantage
from learner.settings.validation import Settings
from rewards.errors import InputError
from rewards.records import Scores

Weights = Mapping[str, Mapping[str, float]]  # of the rewards, by part and by name
OFFERED = ("scores", "lengths", "rows", "turn_rewards", "turn_lengths")


@dataclass(frozen=True)
class Credit:
    settings: Settings
    weights: Weights
    function: UserFunction | None

    @classmethod
    def of(cls, settings: Settings, weights: Weights, tasks: Iterable[Task]) -> "Credit":
        """Tries the user's function out on made-up answers to `tasks`."""
        if (own := settings.advantage_fn) is None:
            return cls(settings, weights, None)
        credit = cls(settings, weights, UserFunction("advantage_fn", own, ["rewards"], OFFERED))
        shape = settings.prompts_per_iteration, settings.num_generations
        rows = torch.linspace(0, 1, math.prod(shape)).view(shape).tolist()
        credit([_made_up(t, weights[t.part], row) for t, row in zip(tasks, rows, strict=True)])
        return credit

    def __call__(self, groups: list[Group]) -> list[list[Advantage]]:
        rewards = _table(group.rewards for group in groups)
        if self.function is not None:
            return self._own(self.function, groups, rewards)
        if self.settings.multi_objective_aggregation == "sum_then_normalize":
            return group_advantages(rewards, self.settings.scale_rewards).tolist()
        if not (scores := self._scores(groups)):  # Only a teacher teaches.
            return torch.zeros_like(rewards).tolist()
        weights = _table(
            [self.weights[g.task.part].get(name, 0) for g in groups] for name in scores
        )
        failed = _each(groups, lambda episode: episode.ending == "failed")
        stacked = torch.stack([*scores.values()])
        return decoupled_advantages(stacked, weights[..., None], rewards, failed).tolist()

    def _scores(self, groups: list[Group]) -> dict[str, Tensor]:
        names = dict.fromkeys(name for part in self.weights.values() for name in part)
        blank: list[float | None] = [None] * len(groups[0].episodes)
        return {name: _table(g.all_scores.get(name, blank) for g in groups) for name in names}

    def _own(
        self, function: UserFunction, groups: list[Group], rewards: Tensor
    ) -> list[list[Advantage]]:
        turn_lengths, turn_rewards = _turns(groups, rewards)
        lengths = turn_lengths.sum(-1)
        by_token = torch.Size([*rewards.shape, int(lengths.max())])
        result = function(
            {rewards.shape: "completion", turn_lengths.shape: "turn", by_token: "token"},
            rewards=rewards.clone(),
            scores=self._scores(groups),
            lengths=lengths.clone(),
            rows=[whole_row(group.task.row, Turn(group.task.row.prompt)) for group in groups],
            turn_rewards=turn_rewards,
            turn_lengths=turn_lengths.clone(),
        ).double()

        def own(index: tuple[int, int]) -> Advantage:
            if rewards[index].isnan():
                return 0.0
            values = result[index]
            if result.shape == turn_lengths.shape:
                values = values.repeat_interleave(turn_lengths[index])
            elif result.shape == by_token:
                values = values[: lengths[index]]
            if not values.isfinite().all():
                raise InputError(
                    "advantage_fn returned NaN or infinity for a scored completion. Guard its "
                    "divisions, and use nanmean, since a reward of None arrives as NaN."
                )
            return values.detach().numpy() if values.ndim else values.item()

        return [[own((g, s)) for s in range(rewards.shape[1])] for g in range(len(groups))]


def by_path(episode: Episode, advantage: Advantage) -> list[np.ndarray]:
    """A value for each sampled token."""
    if not isinstance(advantage, np.ndarray):
        return [np.full(len(path.sampled), advantage, np.float32) for path in episode.paths]
    arrays, start = [np.empty(len(path.sampled), np.float32) for path in episode.paths], 0
    for number, places in episode.spans:
        arrays[number][places] = advantage[start : (start := start + len(places))]
    return arrays


def _table(rows: Iterable[Sequence[float | None]]) -> Tensor:
    values = [[math.nan if value is None else value for value in row] for row in rows]
    return torch.tensor(values, dtype=torch.float64)


def _each(groups: list[Group], read: Callable[[Episode], Any]) -> Tensor:
    return torch.tensor([[read(episode) for episode in group.episodes] for group in groups])


def _turns(groups: list[Group], rewards: Tensor) -> tuple[Tensor, Tensor]:
    """Each turn's tokens and reward [groups, samples, turns]. The last gets what no step gave."""
    episodes = [episode for group in groups for episode in group.episodes]
    each = [[len(places) for _, places in episode.spans] for episode in episodes]
    width = max(map(len, each))
    width += width == max(map(sum, each))  # or a result by turn would look like one by token
    lengths, given = np.zeros((len(each), width), int), np.full((len(each), width), np.nan)
    for row, (episode, own, total) in enumerate(
        zip(episodes, each, rewards.flatten(), strict=True)
    ):
        lengths[row, : len(own)] = own
        if own and not total.isnan():
            earlier = [*episode.turn_rewards, *[0.0] * len(own)][: len(own) - 1]
            given[row, : len(own)] = [*earlier, total.item() - sum(earlier)]
    shape = *rewards.shape, width
    return torch.from_numpy(lengths).view(shape), torch.from_numpy(given).view(shape)


def _made_up(task: Task, names: Iterable[str], values: list[float | None]) -> Group:
    """Its episodes have `values` for every score, and differ in their lengths."""
    sampled = (np.arange(1, 3 + index) for index in range(task.size))
    paths = (TokenPath(np.arange(len(s) + 1), s, 0.0 * s, 0 * s) for s in sampled)
    episodes = [Episode([path], [], "terminated") for path in paths]
    return Group(task, "", episodes, Scores(values, dict.fromkeys(names, values), {}), 1)
