"""Turns an iteration's scored groups into each learner's work."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from env_runners.records import Group
from learner.core.division import deal, token_weights, with_shared_routes
from learner.core.losses import CORRECTIONS, LOSSES, Loss, Objective, Tokens
from learner.core.samples import Sample
from learner.core.update import Work
from learner.plan.credit import by_path
from learner.plan.user_functions import UserFunction
from learner.records import Advantage
from learner.settings.validation import Settings
from rewards.errors import InputError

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

        return [self.settings.lr * share(iteration * steps + step) for step in range(steps)]

    def work(
        self, groups: list[Group], advantages: list[list[Advantage]], version: int, ranks: int
    ) -> list[Work]:
        size, hands = self.settings.prompts_per_step, []
        for start in range(0, len(groups), size):
            step = slice(start, start + size)
            samples = list(self._samples(groups[step], advantages[step], version))
            if self.objective.needs_advantage:
                # These add nothing to the gradient. One stays, to measure the sampler's gap on.
                samples = [sample for sample in samples if sample.advantages.any()] or samples[:1]
            hands.append(deal(with_shared_routes(samples), ranks))
        rates = self.learning_rates(version)
        return [Work([hand[rank] for hand in hands], rates, version) for rank in range(ranks)]

    def _samples(
        self, groups: list[Group], advantages: list[list[Advantage]], version: int
    ) -> Iterator[Sample]:
        """Of one optimizer step. Divisors count all of it, before anything is skipped or dealt."""
        members = [
            (index, *member)
            for index, group in enumerate(groups)
            for member in zip(group.episodes, group.rewards, advantages[index], strict=True)
        ]
        masking = self.settings.mask_truncated_completions
        lengths = [0 if masking and e.cut else len(e.versions) for _, e, _, _ in members]
        limits = [groups[index].token_limit for index, *_ in members]
        weights = token_weights(lengths, limits, self.objective.loss)
        share = 1 / max(1, sum(lengths))
        for (index, episode, reward, advantage), weight in zip(members, weights, strict=True):
            paths = zip(episode.paths, by_path(episode, advantage), strict=True)
            for path, own in paths if weight else ():
                yield Sample(
                    ids=path.ids,
                    trained=path.sampled,
                    sampler_logprobs=path.logprobs,
                    fresh=path.versions == version,
                    advantages=own,
                    weights=np.full(len(path.sampled), weight, np.float32),
                    group=index,
                    reward=math.nan if reward is None else reward,
                    visual=path.visual,
                    routes=path.routes,
                    share=share,
                )


def untrained_samples(groups: list[Group]) -> list[Sample]:
    """For scoring the sampled tokens."""
    return [
        Sample(path.ids, path.sampled, zeros, zeros, zeros, zeros, number, visual=path.visual)
        for number, group in enumerate(groups)
        for episode in group.episodes
        for path in episode.paths
        for zeros in [np.zeros(len(path.sampled))]
    ]
