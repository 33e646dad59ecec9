"""The learning rate of each optimizer step."""

import math
from collections.abc import Callable

from learner.settings.validation import Settings

# The share of `lr`, by how much of the run after warm-up has passed.
SCHEDULES: dict[str, Callable[[float], float]] = {
    "constant": lambda progress: 1.0,
    "linear": lambda progress: 1.0 - progress,
    "cosine": lambda progress: (1.0 + math.cos(math.pi * progress)) / 2,
}


def learning_rates(settings: Settings, finished: int, iterations: int) -> list[float]:
    """Returns a rate for each step of the iteration that follows `finished` of `iterations`."""
    steps = settings.num_epochs * settings.prompts_per_iteration // settings.prompts_per_step
    schedule, warmup = SCHEDULES[settings.lr_scheduler_type], settings.warmup_steps

    def share(step: int) -> float:
        if step < warmup:
            return (step + 1) / warmup
        return schedule(min(1.0, (step - warmup) / max(1, iterations * steps - warmup)))

    return [float(settings.lr) * share(finished * steps + step) for step in range(steps)]
