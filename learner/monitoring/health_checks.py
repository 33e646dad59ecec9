"""Finds problems in a run's metrics, and says which key to change."""

from collections.abc import Iterator, Mapping, Sequence
from statistics import fmean, median
from typing import Any

FIRST, LATEST = 10, 20  # the lines that the checks need, from each end of a run
WINDOW, MIN_LINES = 10, 5  # for a median of recent lines, so that one odd batch says nothing

MAX_EQUAL_GROUPS = 0.9
MAX_WASTED_GROUPS = 0.5
MAX_TRUNCATED = 0.5
COLLAPSED_SHARE, COLLAPSED_NATS = 0.2, 0.15
MAX_GAP = 0.1  # bf16 rounding leaves about 0.03 at temperature 1
MAX_FAILED = 0.02
MAX_IDLE = 0.7  # sides that take even turns each idle half the time

SOLVED = "solved"  # the one finding that is good news
FAILED = "completions/failed_ratio"
CHOSEN = "prompts/chosen_ratio"  # which a line has if its other metrics are over chosen rows
ENDINGS = ("terminated", "truncated", "turn_limit", "context", "placeholder", "failed")
# Causes of equal rewards. Where these befall half of the episodes, the commonest is named.
CAUSES = {
    FAILED: "Most completions fail, and failures all score alike. Mend the error shown in logs/.",
    "episodes/turn_limit": (
        "Most episodes stop at max_turns, perhaps before they are paid. Raise max_turns, or pay "
        "for progress along the way."
    ),
    "episodes/truncated": (
        "The env truncates most episodes, perhaps before they are paid. Raise its own limit on "
        "steps, or pay for progress along the way."
    ),
    "episodes/context": (
        "Most episodes stop at max_prompt_length, perhaps before they are paid. Raise "
        "max_prompt_length, or lower max_completion_length if the model's context is full."
    ),
}
NO_REWARD = (
    "Every reward is 0. If rollouts/ shows that the replies are really all wrong, start the model "
    "on worked examples with demonstrations, or let a teacher read each row's solution with "
    "teacher_hint."
)

Lines = Sequence[Mapping[str, Any]]
Found = Iterator[tuple[str, str]]


def health_warnings(history: Lines, settings: Mapping[str, Any]) -> dict[str, str]:
    """Returns a message for each problem that the end of `history` shows, by a stable id."""
    # The two ends of a short run overlap.
    lines = list({m.get("training_iteration", i): m for i, m in enumerate(history)}.values())
    checks = (_variance, _waste, _truncation, _entropy, _drift, _failures, _idleness)
    return {name: text for check in checks for name, text in check(lines, settings)}


def _recent_median(lines: Lines, key: str) -> float | None:
    values = [line[key] for line in lines[-WINDOW:] if line.get(key) is not None]
    return median(values) if len(values) >= MIN_LINES else None


def _share(lines: Lines, key: str, prefix: str = "") -> float:
    """Returns the share of the episodes in `lines` that `key` counts."""
    sizes = [sum(line.get(f"{prefix}episodes/{end}", 0) for end in ENDINGS) for line in lines]
    pairs = zip(lines, sizes, strict=True)
    count = sum(line.get(prefix + key, 0) * (size if key == FAILED else 1) for line, size in pairs)
    return float(count / max(1, sum(sizes)))


def early_end_cause(lines: Lines, prefix: str = "") -> str | None:
    """Returns cause and remedy, if most episodes failed or met a limit. `prefix` picks a part."""
    shares = {key: _share(lines, key, prefix) for key in CAUSES}
    if sum(shares.values()) < 0.5:
        return None
    return CAUSES[max(shares, key=shares.__getitem__)]


def has_risen_to_pass(lines: Lines, reward: float | None, settings: Mapping[str, Any]) -> bool:
    """Whether a run that began below `pass_threshold` now has about that reward."""
    first = next((line["reward"] for line in lines if "reward" in line), None)
    level = MAX_EQUAL_GROUPS * settings.get("pass_threshold", 1.0)
    return first is not None and reward is not None and first < level <= reward


def is_warm_up(line: Mapping[str, Any]) -> bool:
    return "demonstrations/tokens" in line and "completions/tokens" not in line


def _has_teacher(settings: Mapping[str, Any]) -> bool:
    return bool(settings.get("teacher_model_id") or settings.get("teacher_hint"))


def _never_rewarded(lines: Lines, prefix: str) -> str | None:
    """Returns cause and remedy, if every reward of the latest lines was 0."""
    keys = f"{prefix}reward", f"{prefix}reward_std"
    values = {line[key] for line in lines[-WINDOW:] for key in keys if key in line}
    return NO_REWARD if values == {0} else None


def _variance(lines: Lines, settings: Mapping[str, Any]) -> Found:
    if _has_teacher(settings):
        return
    usual = (
        "Raise num_generations or temperature, set prompt_selection: adaptive, or choose a dataset "
        "that the model solves some of the time."
    )
    for part in ("", *(settings.get("mixture") or ())):
        prefix = part and f"mixture/{part}/"
        if (
            share := _recent_median(lines, f"{prefix}frac_reward_zero_std") or 0
        ) < MAX_EQUAL_GROUPS:
            continue
        if not part and has_risen_to_pass(
            lines, reward := _recent_median(lines, "reward"), settings
        ):
            text = (
                f"The reward has risen to {reward:.3g}, and {share:.0%} of groups have equal "
                "rewards, so these rows have little left to teach. Stop here, or add harder ones."
            )
            yield SOLVED, text
            return
        # A part has few groups, so their rewards may be equal by chance.
        cause = early_end_cause(lines[-WINDOW:], prefix) or _never_rewarded(lines, prefix)
        if cause or not part:
            text = (
                f"In {share:.0%} of groups{part and f' of {part}'} every completion gets the same "
                f"reward, so they teach nothing. {cause or usual}"
            )
            yield f"no_reward_variance/{part}".rstrip("/"), text


def _waste(lines: Lines, settings: Mapping[str, Any]) -> Found:
    """Finds a run that learns from some groups, but samples more that teach nothing."""
    sources = [settings, *(settings.get("mixture") or {}).values()]
    if (
        settings.get("prompt_selection") == "adaptive"
        or _has_teacher(settings)
        or all(keys.get("dataset") is None for keys in sources)
        or len(lines) < LATEST  # Early on, most runs have few rewards.
    ):
        return
    share = fmean(line.get("frac_reward_zero_std") or 0 for line in lines[-LATEST:])
    if MAX_WASTED_GROUPS < share < MAX_EQUAL_GROUPS:
        text = (
            f"In {share:.0%} of groups every completion gets the same reward, so most samples "
            "teach nothing. Set prompt_selection: adaptive to spend them on other rows."
        )
        yield "wasted_groups", text


def _truncation(lines: Lines, settings: Mapping[str, Any]) -> Found:
    if (share := _recent_median(lines, "completions/clipped_ratio") or 0) > MAX_TRUNCATED:
        text = (
            f"{share:.0%} of completions are cut off before they end. Raise "
            "max_completion_length, or ask for shorter answers in system_prompt."
        )
        yield "truncated", text


def _entropy(lines: Lines, settings: Mapping[str, Any]) -> Found:
    start, now = _recent_median(lines[:FIRST], "entropy"), _recent_median(lines[FIRST:], "entropy")
    if start and now is not None and now < min(COLLAPSED_SHARE * start, COLLAPSED_NATS):
        text = (
            f"Entropy has fallen from {start:.2g} to {now:.2g}, so the model has nearly stopped "
            "exploring. If reward has stalled too, lower lr, or raise epsilon_high or beta."
        )
        yield "entropy_collapse", text


def _drift(lines: Lines, settings: Mapping[str, Any]) -> Found:
    key = "sampling/sampling_logp_difference/mean"
    limit = MAX_GAP / min(1.0, settings.get("temperature", 1.0))
    if (gap := _recent_median(lines, key) or 0) > limit:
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
                    "iteration, which scored 0 at best. Raise reward_timeout_s if it is slow, or "
                    "mend the error shown in logs/."
                )
                yield f"reward_failures/{name}", text
    share = _share(recent, "episodes/failed")
    if sum(line.get("episodes/failed", 0) for line in recent) > 2 and share >= MAX_FAILED:
        text = (
            f"The env or the agent fails in {share:.0%} of episodes, which score 0 at best. Raise "
            "env_timeout_s if it is slow, or mend the error shown in logs/."
        )
        yield "episode_failures", text


def _idleness(lines: Lines, settings: Mapping[str, Any]) -> Found:
    sides = {
        "learners": "Raise num_env_runners or lower num_learners",
        "runners": "Raise num_learners or lower num_env_runners",
    }
    for side, remedy in sides.items():
        if (share := _recent_median(lines, f"idle/{side}") or 0) > MAX_IDLE:
            if not settings.get("max_staleness"):
                remedy += ", or set max_staleness: 1 so that both sides work at once"
            yield f"idle_{side}", f"The {side} are idle {share:.0%} of the time. {remedy}."
