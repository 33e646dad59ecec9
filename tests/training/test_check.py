"""`cohort check` on runs that can't learn, or may not."""

import re

import gymnasium as gym
import pytest

from learner.cli.check import findings
from learner.driver import cluster
from learner.plan.host_memory import Host
from learner.plan.memory_budget import GpuInfo
from learner.plan.memory_estimate import GIB
from rewards.base.errors import InputError
from tests.runs import KEYS, ROWS

FINE = "No mistakes found."
UNGRADABLE = [row | {"answer": {"city": "Oslo", "land": "Norway"}} for row in ROWS]
OTHER_ROWS = [{"question": f"What is {n} + 2?", "answer": str(n + 2)} for n in range(3)]


@pytest.fixture
def check(model_folder):
    own = {"model_id": model_folder, "dataset": ROWS, "rewards": ["exact_match"]}
    return lambda **keys: "\n".join(findings(KEYS | own | keys))


def test_check_fails_where_no_reward_can_score_any_row(check):
    with pytest.raises(InputError, match=r"^dataset: exact_match gave no score for any of its 10"):
        check(dataset=UNGRADABLE)
    with pytest.raises(InputError, match=r"^eval_dataset: exact_match gave no score.*'Norway'"):
        check(dataset=OTHER_ROWS, eval_dataset=UNGRADABLE)


def test_one_row_that_can_be_scored_is_found(check):
    assert "gave no score" not in check(dataset=UNGRADABLE * 3 + OTHER_ROWS[:1])


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"lr": 0}, "lr is 0"),
        ({"top_p": 1e-6}, "top_p is 1e-06"),
        ({"rewards": [{"fn": "exact_match", "weight": 0}]}, r"every reward \(exact_match\) is 0"),
    ],
)
def test_check_fails_on_keys_that_rule_learning_out(check, keys, message):
    with pytest.raises(InputError, match=message):
        check(**keys)


def test_check_fails_on_a_teacher_that_has_nothing_to_teach(check, model_folder):
    with pytest.raises(InputError, match="rewards is empty and the teacher is the model itself"):
        check(rewards=[], teacher_model_id=model_folder)


def constant(completions):
    return [1.0] * len(completions)


def length(completions):
    return [*map(len, completions)]


class Broken(gym.Env):
    def reset(self, *, seed=None, options=None):
        return "Go.", {}

    def step(self, action):
        raise KeyError("board")


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"rewards": [constant]}, "Their rewards were [1.0]"),
        ({"rewards": [length, {"fn": length, "weight": -1}]}, "Their rewards were [0.0]"),
        ({"advantage_fn": lambda rewards: 0 * rewards}, "got an advantage"),
        ({"dataset": [ROWS[0] | {"answer": "Oslo" * 9}]}, "fits max_completion_length (6)"),
        ({"dataset": UNGRADABLE, "rewards": ["exact_match", length]}, "exact_match gave no score"),
        ({"eval_dataset": ROWS}, "10 are trained on, and the scores aren't held out"),
        ({"env": Broken, "rewards": []}, "KeyError: 'board'"),
    ],
)
def test_check_does_not_vouch_for_a_run_that_may_not_learn(check, keys, message):
    printed = check(**keys)
    assert message in printed and FINE not in printed


def test_a_reward_that_only_the_gold_earns_passes(check):
    assert check(dataset=[ROWS[0] | {"answer": {"target": ["Oslo"]}}]).endswith(FINE)


def test_check_counts_the_held_out_prompts_that_are_training_prompts(check):
    printed = check(eval_dataset=ROWS[:3])
    assert "3 of the prompts to evaluate are in dataset too. Training skips them." in printed
    assert printed.endswith(FINE)


def test_check_gives_host_memory_beside_the_gpus_and_refuses_too_little(check, monkeypatch):
    def on_a_host(memory):
        monkeypatch.setattr(
            cluster, "own_gpu", lambda: GpuInfo(22 * GIB, host=Host(memory * GIB, 1))
        )
        return check(num_gpus_per_learner="auto", num_gpus_per_env_runner="auto")

    monkeypatch.setattr(cluster, "running_address", lambda: None)
    monkeypatch.setattr(cluster, "this_machine", lambda: {"CPU": 8, "GPU": 1})
    assert re.search(r"Memory: learner .*; engine .*host memory \S+ GiB of 32.0 GiB", on_a_host(32))
    with pytest.raises(InputError, match=r"won't fit in host memory \(RAM\)"):
        on_a_host(4)
