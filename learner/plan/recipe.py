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
from learner.core.advantages import group_advantages
from learner.core.division import deal, token_weights, with_shared_routes
from learner.core.losses import LOSSES, Loss, Objective, Tokens
from learner.core.room import out_of_memory
from learner.core.samples import Sample
from learner.core.update import Work
from learner.settings.validation import Settings
from rewards.errors import InputError, suggestion
from rewards.user_code.loading import is_reference, load, user_traceback
from rewards.user_code.shipping import Frozen

# The share of `lr`, by how much of the run after warm-up has passed.
SCHEDULES: dict[str, Callable[[float], float]] = {
    "constant": lambda progress: 1.0,
    "linear": lambda progress: 1.0 - progress,
    "cosine": lambda progress: (1.0 + math.cos(math.pi * progress)) / 2,
}


class UserFunction:
    """A loss or advantage function of the user's, whose result must be shaped like an input."""

    def __init__(self, key: str, source: Any) -> None:
        if isinstance(source, str) and not is_reference(source):
            known = list(LOSSES) if key == "loss_type" else []
            raise InputError(
                f"{key} is {source!r}, but must be {', '.join([*known, 'file.py:function'])} or a "
                f"function.{suggestion(source, known)}"
            )
        self._key = key
        self._function = Frozen(load(source) if isinstance(source, str) else source, key)

    def __call__(self, like: Tensor, **arguments: Any) -> Tensor:
        try:
            result = torch.as_tensor(self._function(**arguments))
        except Exception as error:
            if out_of_memory(error):
                raise
            raise InputError(f"{self._key} failed:\n{user_traceback(error)}") from None
        if result.shape != like.shape:
            raise InputError(
                f"{self._key} returned shape {list(result.shape)}, but must return one value for "
                f"each of its inputs: {list(like.shape)}."
            )
        return result


def _own_term(function: UserFunction, tokens: Tokens) -> Tensor:
    return function(tokens.logprobs, **tokens._asdict())


@dataclass(frozen=True)
class Recipe:
    settings: Settings
    iterations: int
    objective: Objective
    advantage_fn: UserFunction | None

    @classmethod
    def of(cls, settings: Settings, iterations: int) -> "Recipe":
        """Tries the user's functions out, so that a mistake shows before the model loads."""
        if isinstance(settings.loss_type, str) and settings.loss_type in LOSSES:
            loss = LOSSES[settings.loss_type]
        else:
            loss = Loss(partial(_own_term, UserFunction("loss_type", settings.loss_type)))
            logprobs = torch.full((3,), -1.0, requires_grad=True)
            trial = Tokens(
                logprobs, logprobs.detach(), (logprobs + 1).exp(), torch.ones(3), 0.2, 0.2
            )
            if not loss.term(trial).requires_grad:
                raise InputError("loss_type has no gradient. Compute it from logprobs or ratio.")
        objective = Objective(
            loss,
            settings.epsilon,
            settings.epsilon_high,
            sequence_ratio=settings.importance_sampling_level == "sequence",
            beta=settings.beta,
            sampler_cap=settings.sampler_correction_cap if settings.sampler_correction else None,
        )
        own = settings.advantage_fn
        recipe = cls(
            settings, iterations, objective, (own and UserFunction("advantage_fn", own)) or None
        )
        shape = settings.prompts_per_iteration, settings.num_generations
        recipe.advantages(torch.linspace(0, 1, math.prod(shape)).view(shape).tolist())
        return recipe

    @property
    def steps_per_iteration(self) -> int:
        settings = self.settings
        return settings.num_epochs * settings.prompts_per_iteration // settings.prompts_per_step

    def advantages(self, rewards: list[list[float | None]]) -> list[list[float]]:
        values = [[math.nan if reward is None else reward for reward in row] for row in rewards]
        table = torch.tensor(values, dtype=torch.float64)
        if self.advantage_fn is None:
            return group_advantages(table, self.settings.scale_rewards).tolist()
        advantages = self.advantage_fn(table, rewards=table.clone()).where(~table.isnan(), 0.0)
        if not advantages.isfinite().all():
            raise InputError(
                "advantage_fn returned NaN or infinity for a scored completion. Guard its "
                "divisions, and use nanmean, since a reward of None arrives as NaN."
            )
        return advantages.tolist()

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
        self, groups: list[Group], advantages: list[list[float]], version: int, ranks: int
    ) -> list[Work]:
        size, hands = self.settings.prompts_per_step, []
        for start in range(0, len(groups), size):
            step = slice(start, start + size)
            samples = list(self._samples(groups[step], advantages[step], version))
            if not self.objective.beta and self.objective.loss in LOSSES.values():
                # These add nothing to the gradient. One stays, to measure the sampler's gap on.
                samples = [sample for sample in samples if sample.advantages.any()] or samples[:1]
            hands.append(deal(with_shared_routes(samples), ranks))
        rates = self.learning_rates(version)
        return [Work([hand[rank] for hand in hands], rates, version) for rank in range(ranks)]

    def _samples(
        self, groups: list[Group], advantages: list[list[float]], version: int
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
        for (index, episode, reward, advantage), weight in zip(members, weights, strict=True):
            for path in episode.paths if weight else ():
                yield Sample(
                    ids=path.ids,
                    trained=path.sampled,
                    sampler_logprobs=path.logprobs,
                    fresh=path.versions == version,
                    advantages=np.full(len(path.sampled), advantage, np.float32),
                    weights=np.full(len(path.sampled), weight, np.float32),
                    group=index,
                    reward=math.nan if reward is None else reward,
                    visual=path.visual,
                    routes=path.routes,
                )
