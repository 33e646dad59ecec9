"""Figures about sampled groups. One that has nothing behind it is left out."""

import re
from collections.abc import Collection, Iterable
from statistics import fmean, stdev
from typing import Any, get_args

import numpy as np
from ray.tune.result import AUTO_RESULT_KEYS

from env_runners.records import Ending, Group
from learner.records import TrainBatch

# Built-in names that an iteration may lack, or that are only added to its result.
RESERVED = re.compile(
    r"reward(_std|_stderr)?|pass@\d+(_stderr)?|loss|entropy|kl|grad_norm|idle/(learners|runners)"
    r"|clip_ratio/(low|high|region)_mean|(policy_ratio|sampling/\w+(ratio|difference))/(min|mean|max)"
    r"|evaluation(/.*)?|env_runners(/episode_return_mean)?|learners|done|should_checkpoint|"
    + "|".join(AUTO_RESULT_KEYS)
)


def _spread(values: Iterable[float | None], mean: str, std: str) -> dict[str, float]:
    given = [value for value in values if value is not None]
    figures = {mean: fmean(given)} if given else {}
    return figures | ({std: stdev(given)} if len(given) > 1 else {})


def logged_metrics(groups: list[Group], built_in: Collection[str]) -> dict[str, float]:
    """What reward functions gave `log_metric`. A built-in metric's name moves under `logged/`."""
    functions = (*groups[0].scores.by_function, "env")
    taken = {*built_in, *(f"rewards/{name}/{end}" for name in functions for end in ("mean", "std"))}
    metrics = {}
    for name in dict.fromkeys(name for group in groups for name in group.scores.metrics):
        values = (value for group in groups for value in group.scores.metrics.get(name, []))
        clashes = name in taken or RESERVED.fullmatch(name)
        metrics[f"logged/{name}" if clashes else name] = fmean(values)
    return metrics


def group_metrics(groups: list[Group]) -> dict[str, float]:
    """Each reward function's scores, and how the episodes went."""
    episodes = [episode for group in groups for episode in group.episodes]
    lengths = [len(episode.versions) for episode in episodes]
    turns = (sum(m["role"] == "assistant" for m in episode.messages) for episode in episodes)
    metrics: dict[str, float] = {}
    for name in groups[0].scores.by_function:
        scores = (score for group in groups for score in group.scores.by_function[name])
        metrics |= _spread(scores, f"rewards/{name}/mean", f"rewards/{name}/std")
        metrics[f"rewards/{name}/failures"] = sum(group.scores.failures[name] for group in groups)
    return metrics | {
        "completions/mean_length": fmean(lengths),
        "completions/max_length": max(lengths),
        "completions/clipped_ratio": fmean(episode.cut for episode in episodes),
        "episodes/mean_turns": fmean(turns),
        "episodes/invalid_actions": sum(episode.invalid_actions for episode in episodes),
        "episodes/tool_errors": sum(episode.tool_errors for episode in episodes),
        **{f"episodes/{end}": sum(e.ending == end for e in episodes) for end in get_args(Ending)},
        **_spread((e.env_reward for e in episodes), "rewards/env/mean", "rewards/env/std"),
    }


def batch_metrics(batch: TrainBatch, seconds: float) -> dict[str, Any]:
    """Rewards and lengths cover all that was sampled: dynamic sampling would bias them."""
    groups = batch.groups + batch.replaced
    rewards = _spread((r for group in groups for r in group.rewards), "reward", "reward_std")
    tokens = sum(len(episode.versions) for group in groups for episode in group.episodes)
    trained = [episode.versions for group in batch.groups for episode in group.episodes]
    staleness = batch.after.iteration - 1 - np.concatenate(trained)
    return {
        **group_metrics(groups),
        **rewards,
        "env_runners": {"episode_return_mean": rewards["reward"]} if rewards else {},
        "frac_reward_zero_std": fmean(not group.is_informative for group in groups),
        "completions/tokens": tokens,
        "tokens_per_second": tokens / seconds,
        "num_tokens": batch.after.num_tokens,
        "prompts/too_long": batch.too_long,
        "prompts/failed": len(batch.failed),
        "prompts/replaced": len(batch.replaced),
        "staleness/mean": float(staleness.mean()),
        "staleness/max": int(staleness.max()),
    }
