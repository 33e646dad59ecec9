"""Finds a reward that rose in training while the held-out score didn't."""

import math
import re
from collections.abc import Iterator, Mapping
from statistics import fmean, variance
from typing import Any

from learner.monitoring.health_checks import FIRST, MIN_LINES
from learner.report.curves import Lines

MIN_RISE = 3.0  # standard errors, since a run has several rewards that might rise by chance
SOLVED = 0.95  # a held-out pass@1 that has little room to rise


def rising_rewards(lines: Lines, settings: Mapping[str, Any]) -> Iterator[dict[str, Any]]:
    """Yields a diagnosis for each part of the run in which one did."""
    for part, keys in (settings.get("mixture") or {"": {}}).items():
        prefix = part and f"mixture/{part}/"
        # The whole reward would rise on held-out rows too, if a model had learned to cheat it.
        score = "pass@1" if keys.get("pass_reward", settings.get("pass_reward")) else "reward"
        pattern = rf"evaluation/{re.escape(prefix)}([^/]+/)?{score}_stderr"
        evaluated = [line for line in lines if any(re.fullmatch(pattern, key) for key in line)]
        if len(evaluated) < 2:
            continue
        first, last = evaluated[0], evaluated[-1]
        sets = [k.removesuffix("_stderr") for k in last if re.fullmatch(pattern, k) and k in first]
        if not sets or any(_has_risen(first, last, key, score) for key in sets):
            continue
        start, end = first["training_iteration"], last["training_iteration"]
        trained = [line for line in lines if start < line["training_iteration"] <= end]
        if risen := [*_rises(trained, prefix)]:
            held_out = ", ".join(
                f"{key} went from {first[key]:.3g} to {last[key]:.3g} "
                f"(± {last[f'{key}_stderr']:.2g})"
                for key in sets
            )
            text = (
                f"In training, {', '.join(risen)}, but {held_out}. The model may be earning reward "
                "without solving the task, or learning its training rows by heart. Read the best "
                "of its latest completions, and try a mended reward on them with `cohort rescore`."
            )
            yield {"text": text, "first": end, "last": end, "current": True}


def _has_risen(first: Mapping[str, float], last: Mapping[str, float], key: str, score: str) -> bool:
    solved = last.get(f"{key.removesuffix(score)}pass@1", 0) >= SOLVED
    return solved or last[key] - first[key] > last[f"{key}_stderr"]


def _rises(lines: Lines, prefix: str) -> Iterator[str]:
    """Describes each reward whose last lines are clearly above its first."""
    pattern = rf"{re.escape(prefix)}(reward|rewards/.+/mean)"
    keys = dict.fromkeys(key for line in lines for key in line if re.fullmatch(pattern, key))
    series = {tuple(line[key] for line in lines if key in line): key for key in keys}
    for values, key in series.items():
        if (size := min(FIRST, len(values) // 2)) < MIN_LINES:
            continue
        early, late = values[:size], values[-size:]
        error = math.sqrt((variance(early) + variance(late)) / size)
        if fmean(late) - fmean(early) > MIN_RISE * error:
            yield f"{key} rose from {fmean(early):.3g} to {fmean(late):.3g}"
