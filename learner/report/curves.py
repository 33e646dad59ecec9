"""Turns a run's metrics into curves, downsampled to fit the page."""

import math
import re
from collections.abc import Callable, Iterator, Sequence
from statistics import fmean
from typing import Any, NamedTuple

from learner.monitoring.health_checks import CHOSEN

MAX_POINTS = 500  # about a chart's width in pixels
Lines = Sequence[dict[str, Any]]


class Curve(NamedTuple):
    chart: str
    key: str
    label: str
    band: str  # "range", "stderr" or ""


# In the page's order: a pattern of keys, the chart's title, the curve's label, and its band.
CHARTS = (
    (r"reward", "Total reward", "", ""),
    (r"demonstrations/loss", "Loss on demonstrations", "", ""),
    (r"mixture/([^/]+)/reward", "Reward by part", r"\1", ""),
    (r"data_source/(.+)/reward", "Reward by data source", r"\1", ""),
    (r"rewards/(.+)/mean", r"Reward: \1", "", ""),
    (r"mixture/([^/]+)/rewards/(.+)/mean", r"Reward by part: \2", r"\1", ""),
    (
        r"evaluation/(?:mixture/)?(?:(.+)/)?reward",
        "Evaluation reward ± standard error",
        r"\1",
        "stderr",
    ),
    (r"evaluation/(?:mixture/)?((?:.+/)?pass@\d+)", "Evaluation pass@k", r"\1", ""),
    (r"completions/mean_length", "Completion length, tokens", "", ""),
    (r"mixture/([^/]+)/completions/mean_length", "Completion length by part", r"\1", ""),
    (r"completions/clipped_ratio", "Share of completions truncated", "", ""),
    (
        r"(?:(evaluation.*)/)?completions/failed_ratio",
        "Share of completions that failed",
        r"\1",
        "",
    ),
    (r"frac_reward_zero_std", "Share of groups with equal rewards", "", ""),
    (r"mixture/([^/]+)/frac_reward_zero_std", "Groups with equal rewards by part", r"\1", ""),
    (CHOSEN, "Share of rows chosen", "", ""),
    (r"env/(.+)", r"Env: \1", "", ""),
    (r"entropy", "Entropy", "", ""),
    (r"kl", "KL from the reference model", "", ""),
    (r"(?:(evaluation.*)/)?teacher_kl", "KL to the teacher", r"\1", ""),
    (r"sampling/(\w+)_masked_ratio", "Share of tokens masked", r"\1", ""),
    (r"policy_ratio/mean", "Policy ratio: min, mean, max", "", "range"),
    (r"sampling/importance_sampling_ratio/mean", "Sampler ratio: min, mean, max", "", "range"),
    (r"grad_norm", "Gradient norm", "", ""),
    (r"step_time", "Seconds an iteration", "", ""),
)


def curves(lines: Lines, budget: int) -> list[dict[str, Any]]:
    """A run's curves, of about `budget` points in all. A point is the mean of `span` values."""
    keys = list(dict.fromkeys(key for line in lines for key in line))
    wanted = list(_wanted(keys))
    points = max(2, min(MAX_POINTS, budget // max(1, len(wanted))))
    traced = ({"order": order} | _trace(curve, lines, points) for order, curve in wanted)
    return [curve for curve in traced if curve["x"]]


def _wanted(keys: list[str]) -> Iterator[tuple[int, Curve]]:
    for order, (pattern, chart, label, band) in enumerate(CHARTS):
        for key in keys:
            if (match := re.fullmatch(pattern, key)) and not _is_lone_reward(key, keys):
                yield order, Curve(match.expand(chart), key, match.expand(label), band)


def _is_lone_reward(key: str, keys: list[str]) -> bool:
    """Whether a key is the mean of the only reward, whose curve would repeat the total's."""
    stem, found, _ = key.partition("rewards/")
    others = (k for k in keys if k.startswith(stem + found) and k.endswith("/mean") and k != key)
    return bool(found) and key.endswith("/mean") and f"{stem}reward" in keys and not any(others)


def _trace(curve: Curve, lines: Lines, points: int) -> dict[str, Any]:
    key, stem = curve.key, curve.key.removesuffix("mean")
    given = [line for line in lines if key in line]
    span = max(1, math.ceil(len(given) / points))
    spans = [given[start : start + span] for start in range(0, len(given), span)]

    digits = 9 if curve.band == "range" else 5  # A ratio in fp32 is within 1e-5 of 1.

    def downsample(combine: Callable[..., float], value: Callable[..., float]) -> list[float]:
        return [float(f"{combine([value(line) for line in part]):.{digits}g}") for part in spans]

    trace = {"chart": curve.chart, "label": curve.label, "band": curve.band, "span": span}
    trace["x"] = [part[-1]["training_iteration"] for part in spans]
    trace["y"] = downsample(fmean, lambda m: m[key])
    if curve.band == "range":
        trace["low"] = downsample(min, lambda m: m.get(f"{stem}min", m[key]))
        trace["high"] = downsample(max, lambda m: m.get(f"{stem}max", m[key]))
    elif curve.band == "stderr":
        trace["low"] = downsample(fmean, lambda m: m[key] - m.get(f"{key}_stderr", 0))
        trace["high"] = downsample(fmean, lambda m: m[key] + m.get(f"{key}_stderr", 0))
    return trace


def time_spent(lines: Lines) -> dict[str, float]:
    """Seconds by phase, over the whole run."""
    seconds: dict[str, float] = {}
    for line in lines:
        timed = {k.removeprefix("timing/"): v for k, v in line.items() if k.startswith("timing/")}
        rest = max(0.0, line.get("step_time", 0) - sum(timed.values()))
        for phase, value in [*timed.items(), ("other", rest)]:
            seconds[phase] = seconds.get(phase, 0.0) + value
    return seconds
