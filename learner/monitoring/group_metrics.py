"""Figures about sampled groups. One that has nothing behind it is left out."""

from collections.abc import Iterable
from statistics import fmean, stdev
from typing import get_args

import numpy as np

from env_runners.records import Ending, Group
from learner.driver.batches import TrainBatch, is_informative


def _spread(values: Iterable[float | None], mean: str, std: str) -> dict[str, float]:
    given = [value for value in values if value is not None]
    figures = {mean: fmean(given)} if given else {}
    return figures | ({std: stdev(given)} if len(given) > 1 else {})


def function_metrics(groups: list[Group]) -> dict[str, float]:
    """Each reward function's scores, and what the functions logged."""
    metrics: dict[str, float] = {}
    for name in dict.fromkeys(name for group in groups for name in group.scores.metrics):
        logged = [value for group in groups for value in group.scores.metrics.get(name, [])]
        if finite := [value for value in logged if np.isfinite(value)]:
            metrics[name] = fmean(finite)
    for name in groups[0].scores.by_function:
        scores = (score for group in groups for score in group.scores.by_function[name])
        metrics |= _spread(scores, f"rewards/{name}/mean", f"rewards/{name}/std")
        metrics[f"rewards/{name}/failures"] = sum(group.scores.failures[name] for group in groups)
    return metrics


def completion_metrics(groups: list[Group]) -> dict[str, float]:
    trajectories = [trajectory for group in groups for trajectory in group.trajectories]
    lengths = [len(trajectory.sampled) for trajectory in trajectories]
    return {
        "completions/mean_length": fmean(lengths),
        "completions/max_length": max(lengths),
        "completions/clipped_ratio": fmean(t.cut for t in trajectories),
        "episodes/mean_turns": fmean(
            sum(m["role"] == "assistant" for m in t.messages) for t in trajectories
        ),
        "episodes/invalid_actions": sum(t.invalid_actions for t in trajectories),
        **{f"episodes/{e}": sum(t.ending == e for t in trajectories) for e in get_args(Ending)},
        **_spread((t.env_reward for t in trajectories), "rewards/env/mean", "rewards/env/std"),
    }


def batch_metrics(batch: TrainBatch, version: int) -> dict[str, float]:
    """Rewards and lengths cover all that was sampled: dynamic sampling would bias them."""
    groups = batch.groups + batch.replaced
    trajectories = [trajectory for group in groups for trajectory in group.trajectories]
    trained = [trajectory.versions for group in batch.groups for trajectory in group.trajectories]
    staleness = version - np.concatenate(trained)
    return {
        **function_metrics(groups),
        **completion_metrics(groups),
        **_spread((reward for group in groups for reward in group.rewards), "reward", "reward_std"),
        "frac_reward_zero_std": fmean(not is_informative(group) for group in groups),
        "completions/tokens": sum(len(trajectory.sampled) for trajectory in trajectories),
        "prompts/too_long": batch.too_long,
        "prompts/failed": len(batch.failed),
        "prompts/replaced": len(batch.replaced),
        "staleness/mean": float(staleness.mean()),
        "staleness/max": int(staleness.max()),
    }
