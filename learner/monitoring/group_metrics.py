"""Computes the metrics of sampled groups. One with no values behind it is left out."""

import re
from collections import Counter
from collections.abc import Collection, Iterable
from statistics import fmean
from typing import Any, get_args

import numpy as np
from ray.tune.result import AUTO_RESULT_KEYS

from env_runners.group_summary import GroupSummary
from env_runners.records import Ending
from learner.monitoring.health_checks import CHOSEN, FAILED
from learner.records import TrainBatch
from learner.settings.validation import Settings

# Built-in names that an iteration may lack, or that are only added to its result.
RESERVED = re.compile(
    r"reward(_std|_stderr)?|pass@\d+(_stderr)?|loss|entropy|(teacher_)?kl|grad_norm|idle/(learners|runners)"
    r"|clip_ratio/(low|high|region)_mean|(policy_ratio|sampling/\w+(ratio|difference))/(min|mean|max)"
    r"|demonstrations/(loss|tokens|too_long)"
    r"|evaluation(/.*)?|env_runners(/episode_return_mean)?|learners|done|should_checkpoint|"
    + "|".join(AUTO_RESULT_KEYS)
)


def _mean_and_std(values: Iterable[float | None], mean: str, std: str) -> dict[str, float]:
    given = [value for value in values if value is not None]
    metrics = {mean: fmean(given)} if given else {}
    if len(given) > 1:  # Shifted, so that equal values give exactly 0.
        metrics[std] = float(np.subtract(given, given[0], dtype=float).std(ddof=1))
    return metrics


def function_names(groups: list[GroupSummary]) -> list[str]:
    return list(dict.fromkeys(name for group in groups for name in group.scores.by_function))


def logged_metrics(groups: list[GroupSummary], built_in: Collection[str]) -> dict[str, float]:
    """Averages what rewards and envs logged. A built-in metric's name moves under `logged/`."""
    functions = (*function_names(groups), "env")
    taken = {*built_in, *(f"rewards/{name}/{end}" for name in functions for end in ("mean", "std"))}
    metrics = {}
    for name in dict.fromkeys(name for group in groups for name in group.scores.metrics):
        values = (value for group in groups for value in group.scores.metrics.get(name, []))
        clashes = name in taken or RESERVED.fullmatch(name)
        metrics[f"logged/{name}" if clashes else name] = fmean(values)
    return metrics


def group_metrics(groups: list[GroupSummary]) -> dict[str, float]:
    """Summarises each reward function's scores, and the episodes' lengths and endings."""
    lengths = [length for group in groups for length in group.lengths]
    endings = Counter(ending for group in groups for ending in group.endings)
    return _by_function(groups) | {
        "completions/mean_length": fmean(lengths),
        "completions/max_length": max(lengths),
        "completions/clipped_ratio": sum(sum(group.cut) for group in groups) / len(lengths),
        FAILED: sum(len(group.failed) for group in groups) / len(lengths),
        "episodes/mean_turns": sum(group.turns for group in groups) / len(lengths),
        "episodes/invalid_actions": sum(group.invalid_actions for group in groups),
        "episodes/tool_errors": sum(group.tool_errors for group in groups),
        **{f"episodes/{ending}": endings[ending] for ending in get_args(Ending)},
    }


def _by_function(groups: list[GroupSummary]) -> dict[str, float]:
    metrics: dict[str, float] = {}
    for name in function_names(groups):
        scored = [group.scores for group in groups if name in group.scores.by_function]
        scores = (score for own in scored for score in own.by_function[name])
        metrics |= _mean_and_std(scores, f"rewards/{name}/mean", f"rewards/{name}/std")
        metrics[f"rewards/{name}/failures"] = sum(own.failures[name] for own in scored)
    returns = (reward for group in groups for reward in group.env_rewards)
    return metrics | _mean_and_std(returns, "rewards/env/mean", "rewards/env/std")


def _total_reward(groups: list[GroupSummary]) -> dict[str, float]:
    return _mean_and_std(
        (reward for group in groups for reward in group.rewards), "reward", "reward_std"
    )


def _prefixed(
    prefix: str, groups: list[GroupSummary], metrics: dict[str, float]
) -> dict[str, float]:
    metrics = metrics | _total_reward(groups) | {"groups": len(groups)}
    return {f"{prefix}/{k}": v for k, v in (metrics | logged_metrics(groups, metrics)).items()}


def part_metrics(groups: list[GroupSummary], parts: Iterable[str]) -> dict[str, float]:
    metrics: dict[str, float] = {}
    for name in parts:
        own = [group for group in groups if group.part == name]
        of_part = group_metrics(own) | _zero_std_share(own) if own else {}
        metrics |= _prefixed(f"mixture/{name}", own, of_part)
    return metrics


def source_metrics(groups: list[GroupSummary]) -> dict[str, float]:
    """Summarises rewards by verl's `data_source` column."""
    by_source: dict[str, list[GroupSummary]] = {}
    for group in groups:
        if group.source:
            by_source.setdefault(group.source, []).append(group)
    metrics: dict[str, float] = {}
    for name, own in sorted(by_source.items()):
        metrics |= _prefixed(f"data_source/{name}", own, _by_function(own))
    return metrics


def _zero_std_share(groups: list[GroupSummary]) -> dict[str, float]:
    return {"frac_reward_zero_std": fmean(not group.varies() for group in groups)}


def _sampled_tokens(groups: list[GroupSummary]) -> int:
    return sum(sum(group.lengths) for group in groups)


def _selection(batch: TrainBatch) -> dict[str, float]:
    chosen = len(batch.summaries)
    return {
        CHOSEN: chosen / (chosen + batch.skipped),
        "prompts/skipped": batch.skipped,
        "screening/prompts": len(batch.screens),
        "screening/tokens": _sampled_tokens(batch.screens),
    }


def _staleness(batch: TrainBatch) -> dict[str, float]:
    trained = [group.summary for group in batch.groups if any(group.summary.lengths)]
    if not trained:
        return {}
    version, tokens = batch.after.iteration - 1, _sampled_tokens(trained)
    return {
        "staleness/mean": (version * tokens - sum(group.version_sum for group in trained)) / tokens,
        "staleness/max": version - min(group.oldest_version for group in trained),
    }


def batch_metrics(batch: TrainBatch, seconds: float, settings: Settings) -> dict[str, Any]:
    """Summarises an iteration, replaced groups included: leaving them out would be a bias."""
    groups = batch.summaries
    rewards, tokens = _total_reward(groups), _sampled_tokens(groups)
    return {
        **group_metrics(groups),
        **rewards,
        "env_runners": {"episode_return_mean": rewards["reward"]} if rewards else {},
        **_zero_std_share(groups),
        **part_metrics(groups, settings.mixture),
        **source_metrics(groups),
        "completions/tokens": tokens,
        "tokens_per_second": (tokens + _sampled_tokens(batch.screens)) / seconds,
        "num_tokens": batch.after.num_tokens,
        "prompts/too_long": batch.too_long,
        "prompts/failed": sum(group.all_failed for group in groups),
        "prompts/replaced": len(batch.replaced),
        **_staleness(batch),
        **(_selection(batch) if settings.prompt_selection == "adaptive" else {}),
    }
