"""The learning rate of each optimizer step."""

import math
from collections.abc import Callable

from learner.settings.validation import Settings

# The share of `lr`, by how much of the run after `warmup_steps` has passed.
SCHEDULES: dict[str, Callable[[float], float]] = {
    "constant": lambda progress: 1.0,
    "linear": lambda progress: 1.0 - progress,
    "cosine": lambda progress: (1.0 + math.cos(math.pi * progress)) / 2,
}


def learning_rates(settings: Settings, finished: int, iterations: int) -> list[float]:
    """Returns a rate for each step of the iteration that follows `finished` of `iterations`."""
    steps = settings.num_epochs * settings.prompts_per_iteration // settings.prompts_per_step
    numbers = range(finished * steps, (finished + 1) * steps)
    return [float(settings.lr) * _share(settings, step, iterations * steps) for step in numbers]


def demonstration_rate(settings: Settings, finished: int, iterations: int) -> float:
    """Returns the rate of the step that follows `finished` of a warm-up's `iterations`."""
    return float(settings.demonstration_lr) * _share(settings, finished, iterations)


def _share(settings: Settings, step: int, steps: int) -> float:
    if step < (rising := settings.warmup_steps):
        return (step + 1) / rising
    return SCHEDULES[settings.lr_scheduler_type](min(1.0, (step - rising) / max(1, steps - rising)))
