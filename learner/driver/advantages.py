"""Turns a train batch's rewards into advantages, in the way that the keys ask for."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice

import torch
from torch import Tensor

from env_runners.group_summary import GroupSummary
from env_runners.records import Task
from learner.core.objective.advantages import decoupled_advantages, group_advantages
from learner.driver.custom_advantages import OFFERED, custom_advantages, made_up_summary
from learner.plan.plan import Plan
from learner.plan.user_functions import UserFunction
from learner.records import Advantage, Progress
from learner.settings.validation import Settings


@dataclass(frozen=True)
class AdvantageEstimator:
    settings: Settings
    weights: Mapping[str, Mapping[str, float]]  # of the rewards, by part and by name
    function: UserFunction | None = None

    @classmethod
    def of(cls, plan: Plan) -> "AdvantageEstimator":
        """Calls any `advantage_fn` once on made-up groups, so that a mistake shows early."""
        settings, weights = plan.settings, {n: p.reward_weights for n, p in plan.parts.items()}
        if (own := settings.advantage_fn) is None:
            return cls(settings, weights)
        estimator = cls(settings, weights, UserFunction("advantage_fn", own, ["rewards"], OFFERED))
        if settings.iterations == 0:
            return estimator
        shape = settings.prompts_per_iteration, settings.num_generations
        tasks = [draw.task for draw in islice(plan.training.draws(Progress()), shape[0])]
        rows = zip(tasks, torch.linspace(0, 1, math.prod(shape)).view(shape).tolist(), strict=True)
        estimator(tasks, [made_up_summary(task, weights[task.part], row) for task, row in rows])
        return estimator

    def __call__(self, tasks: list[Task], groups: list[GroupSummary]) -> list[list[Advantage]]:
        rewards = _table(group.rewards for group in groups)
        if self.function is not None:
            return custom_advantages(self.function, tasks, groups, rewards, self._scores(groups))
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


def _table(rows: Iterable[Sequence[float | None]]) -> Tensor:
    values = [[math.nan if value is None else value for value in row] for row in rows]
    return torch.tensor(values, dtype=torch.float64)
