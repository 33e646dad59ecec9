"""Turns an iteration's scored groups into each learner's order."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import islice
from typing import Any

import numpy as np
import torch
from torch import Tensor

from learner.core.objective.losses import CORRECTIONS, LOSSES, Loss, Objective, Tokens
from learner.core.parallel.load_balancing import GroupSlice, balance, token_weights
from learner.plan.user_functions import UserFunction
from learner.records import Advantage, AssignedEpisodes, GroupRefs, LearnerAssignment, SampledGroup
from learner.settings.validation import Settings
from rewards.base.errors import InputError

# The share of `lr`, by how much of the run after warm-up has passed.
SCHEDULES: dict[str, Callable[[float], float]] = {
    "constant": lambda progress: 1.0,
    "linear": lambda progress: 1.0 - progress,
    "cosine": lambda progress: (1.0 + math.cos(math.pi * progress)) / 2,
}


def _own_term(function: UserFunction, tokens: Tokens) -> Tensor:
    return function({tokens.logprobs.shape: "token"}, **tokens._asdict())


def _loss(loss_type: Any) -> Loss:
    """Tries the user's function out, so that a mistake shows before the model loads."""
    if isinstance(loss_type, str) and loss_type in LOSSES:
        return LOSSES[loss_type]
    basic = Tokens._fields[: Tokens._fields.index("entropy")]
    function = UserFunction("loss_type", loss_type, basic, Tokens._fields[len(basic) :])
    logprobs, ids = torch.full((3,), -1.0, requires_grad=True), torch.tensor([0, 0, 1])
    old, ratio, entropy = logprobs.detach(), (logprobs + 1).exp(), -logprobs
    trial = Tokens(logprobs, old, ratio, torch.ones(3), 0.2, 0.2, entropy, ids, ids)
    if not _own_term(function, trial).requires_grad:
        raise InputError("loss_type has no gradient. Compute it from logprobs or ratio.")
    return Loss(partial(_own_term, function))


@dataclass(frozen=True)
class Recipe:
    settings: Settings
    iterations: int
    objective: Objective

    @classmethod
    def of(cls, settings: Settings, iterations: int) -> "Recipe":
        objective = Objective(
            _loss(settings.loss_type),
            settings.epsilon,
            settings.epsilon_high,
            sequence_ratio=settings.importance_sampling_level == "sequence",
            beta=settings.beta,
            sampler_cap=settings.sampler_correction_cap if settings.sampler_correction else None,
            correction=CORRECTIONS[settings.sampler_correction_mode],
            off_policy_threshold=settings.off_policy_mask_threshold,
            entropy_coef=settings.entropy_coef,
            teacher_weight=settings.teacher_weight if settings.teacher_model_id else None,
        )
        return cls(settings, iterations, objective)

    @property
    def steps_per_iteration(self) -> int:
        settings = self.settings
        return settings.num_epochs * settings.prompts_per_iteration // settings.prompts_per_step

    def learning_rates(self, iteration: int) -> list[float]:
        """For each optimizer step that follows `iteration` finished iterations."""
        steps, warmup = self.steps_per_iteration, self.settings.warmup_steps
        schedule = SCHEDULES[self.settings.lr_scheduler_type]

        def share(step: int) -> float:
            if step < warmup:
                return (step + 1) / warmup
            return schedule(min(1.0, (step - warmup) / max(1, self.iterations * steps - warmup)))

        rate = float(self.settings.lr)
        return [rate * share(iteration * steps + step) for step in range(steps)]

    def assignments(
        self,
        groups: list[SampledGroup],
        advantages: list[list[Advantage]],
        version: int,
        ranks: int,
    ) -> list[LearnerAssignment]:
        size = self.settings.prompts_per_step
        steps = [
            self._step(groups[start : start + size], advantages[start : start + size], ranks)
            for start in range(0, len(groups), size)
        ]
        rates = self.learning_rates(version)
        return [
            LearnerAssignment([step[rank] for step in steps], rates, version)
            for rank in range(ranks)
        ]

    def _step(
        self, groups: list[SampledGroup], advantages: list[list[Advantage]], ranks: int
    ) -> list[list[AssignedEpisodes]]:
        """Divisors count all of an optimizer step, before anything is skipped or dealt."""
        summaries, masking = [g.summary for g in groups], self.settings.mask_truncated_completions
        lengths = [
            0 if masking and cut else length
            for summary in summaries
            for length, cut in zip(summary.lengths, summary.cut, strict=True)
        ]
        limits = [summary.token_limit for summary in summaries for _ in summary.lengths]
        flat = iter(token_weights(lengths, limits, self.objective.loss))
        weights = [list(islice(flat, len(summary.lengths))) for summary in summaries]
        trained = [[index for index, weight in enumerate(own) if weight] for own in weights]
        if self.objective.needs_advantage:
            trained = _with_an_advantage(trained, advantages)
        return _dealt(groups, trained, advantages, weights, 1 / max(1, sum(lengths)), ranks)


def _with_an_advantage(
    trained: list[list[int]], advantages: list[list[Advantage]]
) -> list[list[int]]:
    """The others add nothing to the gradient. One stays, to measure the sampler's gap on."""

    def counts(advantage: Advantage) -> object:
        return advantage if isinstance(advantage, float) else np.any(advantage)

    pairs = zip(trained, advantages, strict=True)
    kept = [[index for index in episodes if counts(own[index])] for episodes, own in pairs]
    if not any(kept) and any(trained):
        first = next(number for number, episodes in enumerate(trained) if episodes)
        kept[first] = trained[first][:1]
    return kept


def _dealt(
    groups: list[SampledGroup],
    chosen: list[list[int]],
    advantages: Sequence[Sequence[Advantage]],
    weights: Sequence[Sequence[float]],
    share: float,
    ranks: int,
) -> list[list[AssignedEpisodes]]:
    task_batches: dict[GroupRefs, list[GroupSlice]] = {}
    for index, (group, episodes) in enumerate(zip(groups, chosen, strict=True)):
        if episodes:
            group_slice = GroupSlice(
                index, episodes, group.summary.shared_tokens, group.summary.own_tokens
            )
            task_batches.setdefault(group.refs, []).append(group_slice)

    def assigned(group_slice: GroupSlice) -> AssignedEpisodes:
        index, group = group_slice.group, groups[group_slice.group]
        own = group_slice.episodes, advantages[index], weights[index]
        return AssignedEpisodes(group.refs.groups, group.task_id, index, *own, share)

    return [[*map(assigned, hand)] for hand in balance(list(task_batches.values()), ranks)]


def scoring_assignments(groups: list[SampledGroup], ranks: int) -> list[LearnerAssignment]:
    """For scoring every sampled token, and training none."""
    zeros = [[0.0] * len(group.summary.lengths) for group in groups]
    chosen = [[n for n, length in enumerate(g.summary.lengths) if length] for g in groups]
    return [LearnerAssignment([hand]) for hand in _dealt(groups, chosen, zeros, zeros, 0.0, ranks)]
