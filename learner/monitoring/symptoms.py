"""What the metrics say is going wrong, and which key to change."""

from collections.abc import Iterator, Mapping, Sequence
from statistics import fmean, median
from typing import Any

FIRST, LATEST = 10, 20  # the lines that `symptoms` needs, from each end of a run
WINDOW, ENOUGH = 10, 5  # a level is a median of recent lines, so one odd batch says nothing

MAX_EQUAL_GROUPS = 0.9
MAX_TRUNCATED = 0.5
COLLAPSED_SHARE, COLLAPSED_NATS = 0.2, 0.15
MAX_GAP = 0.1  # bf16 rounding leaves about 0.03 at temperature 1
MAX_FAILED = 0.02
MAX_IDLE = 0.7  # sides that take even turns each idle half the time

Lines = Sequence[Mapping[str, Any]]
Found = Iterator[tuple[str, str]]


def symptoms(history: Lines, settings: Mapping[str, Any]) -> dict[str, str]:
    """A sentence or two for each symptom that the end of `history` shows, under a stable id."""
    # The two ends of a short run overlap.
    lines = list({m.get("training_iteration", i): m for i, m in enumerate(history)}.values())
    checks = (_variance, _truncation, _entropy, _drift, _failures, _idleness)
    return {name: text for check in checks for name, text in check(lines, settings)}


def _level(lines: Lines, key: str) -> float | None:
    values = [line[key] for line in lines[-WINDOW:] if line.get(key) is not None]
    return median(values) if len(values) >= ENOUGH else None


def _variance(lines: Lines, settings: Mapping[str, Any]) -> Found:
    share = _level(lines, "frac_reward_zero_std") or 0
    if share >= MAX_EQUAL_GROUPS and not settings.get("teacher_model_id"):
        text = (
            f"In {share:.0%} of groups every completion gets the same reward, so they teach "
            "nothing. Raise num_generations, temperature or dynamic_sampling_rounds, or choose a "
            "dataset that the model solves some of the time."
        )
        yield "no_reward_variance", text


def _truncation(lines: Lines, settings: Mapping[str, Any]) -> Found:
    if (share := _level(lines, "completions/clipped_ratio") or 0) > MAX_TRUNCATED:
        text = (
            f"{share:.0%} of completions are cut off before they end. Raise "
            "max_completion_length, or ask for shorter answers in system_prompt."
        )
        yield "truncated", text


def _entropy(lines: Lines, settings: Mapping[str, Any]) -> Found:
    start, now = _level(lines[:FIRST], "entropy"), _level(lines[FIRST:], "entropy")
    if start and now is not None and now < min(COLLAPSED_SHARE * start, COLLAPSED_NATS):
        text = (
            f"Entropy has fallen from {start:.2g} to {now:.2g}, so the model has nearly stopped "
            "exploring. If reward has stalled too, lower lr, or raise epsilon_high or beta."
        )
        yield "entropy_collapse", text


def _drift(lines: Lines, settings: Mapping[str, Any]) -> Found:
    key = "sampling/sampling_logp_difference/mean"
    limit = MAX_GAP / min(1.0, settings.get("temperature", 1.0))
    if settings.get("top_k") or settings.get("min_p") or settings.get("top_p", 1.0) < 1:
        limit += _level(lines[:FIRST], key) or 0  # a filter opens a gap by design
    if (gap := _level(lines, key) or 0) > limit:
        # docs/learning.md compares the corrections.
        if not settings.get("max_staleness"):
            remedy = "Set precision: fp32, or remove engine_args that change the model."
        elif settings.get("sampler_correction", True):
            remedy = "Lower max_staleness or lr, which close the gap; no mask or mode does."
        else:
            remedy = "Set sampler_correction: true, without which stale samples can undo a run."
        text = (
            "The sampler and the learner are drifting apart: their log-probs differ by "
            f"{gap:.2g} a token, where up to {limit:.2g} is usual. {remedy}"
        )
        yield "sampler_drift", text


def _failures(lines: Lines, settings: Mapping[str, Any]) -> Found:
    recent = lines[-WINDOW:]
    batch = settings.get("prompts_per_iteration", 8) * settings.get("num_generations", 8)
    for key in recent[-1] if recent else ():
        if key.startswith("rewards/") and key.endswith("/failures"):
            counts = [line.get(key) or 0 for line in recent]
            if sum(counts) > 2 and fmean(counts) >= MAX_FAILED * batch:
                name = key.removeprefix("rewards/").removesuffix("/failures")
                text = (
                    f"Reward {name} timed out or failed on {fmean(counts):.3g} completions an "
                    "iteration, which took their group's lowest score. Raise reward_timeout_s if "
                    "it is slow, or mend the error shown in logs/."
                )
                yield f"reward_failures/{name}", text


def _idleness(lines: Lines, settings: Mapping[str, Any]) -> Found:
    sides = {
        "learners": "Raise num_env_runners or lower num_learners",
        "runners": "Raise num_learners or lower num_env_runners",
    }
    for side, remedy in sides.items():
        if (share := _level(lines, f"idle/{side}") or 0) > MAX_IDLE:
            if not settings.get("max_staleness"):
                remedy += ", or set max_staleness: 1 so that both sides work at once"
            yield f"idle_{side}", f"The {side} are idle {share:.0%} of the time. {remedy}."
