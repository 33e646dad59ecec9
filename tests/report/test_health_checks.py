import re

import pytest

from learner.monitoring.health_checks import health_warnings
from learner.settings.validation import KEYS, Settings
from tests.report.stored import healthy

DEFAULTS = dict(Settings())
RUN = [healthy(iteration) for iteration in range(1, 201)]
GAP = "sampling/sampling_logp_difference/mean"
UNCORRECTED = {"max_staleness": 4, "sampler_correction": False}
WITH_ROWS = {"dataset": "rows.jsonl"}
BROKEN = {"episodes/failed": 16, "episodes/terminated": 48}


def ending_in(changes):
    return RUN[:10] + [line | changes for line in RUN[-20:]]


def test_a_healthy_run_shows_none_at_any_point():
    for end in range(len(RUN) + 1):
        assert health_warnings(RUN[:end][:10] + RUN[:end][-20:], DEFAULTS | WITH_ROWS) == {}


@pytest.mark.parametrize(
    "keys", [{"prompt_selection": "adaptive"}, {"teacher_model_id": "a"}, {"dataset": None}]
)
def test_adaptive_selection_is_advised_only_where_it_would_help(keys):
    wasteful = ending_in({"frac_reward_zero_std": 0.75})
    assert health_warnings(wasteful, DEFAULTS | WITH_ROWS | keys) == {}


@pytest.mark.parametrize(
    ("changes", "settings", "name", "value", "key"),
    [
        ({"frac_reward_zero_std": 1.0}, {}, "no_reward_variance", "100%", "num_generations"),
        ({"frac_reward_zero_std": 0.75}, WITH_ROWS, "wasted_groups", "75%", "prompt_selection"),
        ({"completions/clipped_ratio": 0.8}, {}, "truncated", "80%", "max_completion_length"),
        ({"entropy": 0.04}, {}, "entropy_collapse", "0.04", "epsilon_high"),
        ({GAP: 0.3}, {}, "sampler_drift", "0.3", "precision"),
        ({GAP: 0.3}, {"max_staleness": 4}, "sampler_drift", "0.3", "max_staleness"),
        ({GAP: 0.3}, UNCORRECTED, "sampler_drift", "0.3", "sampler_correction"),
        ({"rewards/judge/failures": 12}, {}, "reward_failures/judge", "12", "reward_timeout_s"),
        (BROKEN, {}, "episode_failures", "25%", "env_timeout_s"),
        ({"idle/learners": 0.9}, {}, "idle_learners", "90%", "max_staleness"),
        ({"idle/runners": 0.85}, {"max_staleness": 1}, "idle_runners", "85%", "num_learners"),
    ],
)
def test_each_problem_gives_its_value_and_real_keys(changes, settings, name, value, key):
    found = health_warnings(ending_in(changes), DEFAULTS | settings)
    assert list(found) == [name]
    assert value in found[name] and key in found[name]
    assert set(re.findall(r"\w+_\w+", found[name])) <= set(KEYS)


def test_rewards_that_are_equal_because_the_model_has_learned_are_no_fault():
    solved = {"frac_reward_zero_std": 1.0, "reward": 1.0}
    assert list(health_warnings(ending_in(solved), DEFAULTS)) == ["solved"]
    assert list(health_warnings([line | solved for line in RUN[:30]], DEFAULTS)) == [
        "no_reward_variance"
    ]


def test_lines_given_twice_count_once():
    start = [line | {"completions/clipped_ratio": 1.0} for line in RUN[:3]]
    assert health_warnings(start + start, DEFAULTS) == {}


def test_metrics_and_settings_may_be_absent():
    assert health_warnings([{"training_iteration": i} for i in range(30)], {}) == {}


@pytest.mark.parametrize(
    ("counts", "named"),
    [
        ({"episodes/turn_limit": 60, "episodes/terminated": 4}, "max_turns"),
        ({"episodes/truncated": 64}, "env truncates"),
        ({"episodes/context": 40, "episodes/turn_limit": 24}, "max_prompt_length"),
        ({"episodes/terminated": 64, "completions/failed_ratio": 0.95}, "completions fail"),
        ({"episodes/turn_limit": 4, "episodes/terminated": 60}, "temperature"),
    ],
)
@pytest.mark.parametrize("part", ["", "game"])
def test_equal_rewards_are_put_down_to_what_cut_the_episodes_short(counts, named, part):
    prefix, settings = (f"mixture/{part}/", {"mixture": {part: {}}}) if part else ("", {})
    changes = {prefix + key: n for key, n in (counts | {"frac_reward_zero_std": 1}).items()}
    text = "".join(health_warnings(ending_in(changes), DEFAULTS | settings).values())
    if part and named == "temperature":
        assert text == ""
    else:
        assert named in text and part in text
        assert ("temperature" in text) == (named == "temperature")


@pytest.mark.parametrize("keys", [{}, {"top_k": 5}, {"top_p": 0.9}, {"min_p": 0.1}])
def test_a_filter_excuses_no_gap(keys):
    steady = [line | {GAP: 0.2} for line in RUN[:30]]
    assert list(health_warnings(steady, DEFAULTS | keys)) == ["sampler_drift"]


def test_what_is_so_by_design_is_no_problem():
    assert health_warnings([line | {"entropy": 0.05} for line in RUN[:30]], DEFAULTS) == {}
    taking_turns = [{"timing/sampling": 99.0, "timing/update": 1.0}] * 30
    assert health_warnings(taking_turns, DEFAULTS) == {}


def test_a_real_run_says_a_problem_once(build, said):
    algorithm = build(max_completion_length=1)
    for _ in range(7):
        algorithm.train()
    assert sum("Raise max_completion_length" in line for line in said()) == 1


def test_a_run_whose_rewards_are_all_0_is_told_of_demonstrations_and_hints():
    flat = {"frac_reward_zero_std": 1.0, "reward_std": 0.0}
    found = [health_warnings(ending_in(flat | {"reward": r}), DEFAULTS) for r in (0.0, 0.25)]
    never, constant = (own["no_reward_variance"] for own in found)
    assert "demonstrations" in never and "teacher_hint" in never
    assert "demonstrations" not in constant
