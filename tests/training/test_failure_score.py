"""A failure never looks like a success, whether a reward function, an env or an agent fails."""

import random
import runpy
from contextlib import closing
from statistics import fmean

import pytest

from learner.driver.actor_lifecycle import Workers
from learner.driver.evaluation import evaluate, pass_at
from learner.monitoring.diagnoses import Diagnoses
from learner.plan.plan import Plan
from learner.report.before_and_after import before_and_after
from learner.storage.run_files import read_stamp
from rewards.base.errors import InputError
from tests.runs import ROWS, lines, rollouts, tiny_config

WAYS = ("function", "env", "agent")
AGENT = pytest.param("agent", marks=pytest.mark.cluster)  # Each episode is a process.

# Each way follows `fate`. A file of its own keeps pytest and torch out of the agents' processes.
CODE = """
import json, os, random, urllib.error, urllib.request
import gymnasium

def fate(row, reply):
    '''Whether this reply fails, and what it scores if it doesn't.'''
    chance = random.Random(f"{row['question']} {reply}")
    return chance.random() < row["rate"], chance.choice(row["scores"])

def outcome(row, reply):
    fails, score = fate(row, reply)
    if fails:
        raise KeyError("A bug.")
    return score

def grader(completions, question, rate, scores):
    row = {"question": question[0], "rate": rate[0], "scores": scores[0]}
    return [outcome(row, str(completion)) for completion in completions]

def bonus(completions):
    return [0.5] * len(completions)

class Game(gymnasium.Env):
    def reset(self, *, seed=None, options=None):
        self.row = options
        if options.get("early"):
            raise KeyError("A bug.")
        return options["question"], {}

    def step(self, action):
        return "", outcome(self.row, action), True, False, {}

def ask(base_url, api_key, text, **more):
    body = json.dumps({"messages": [{"role": "user", "content": text}], **more}).encode()
    headers = {"Authorization": f"Bearer {api_key}"}
    request = urllib.request.Request(f"{base_url}/chat/completions", body, headers)
    return json.load(urllib.request.urlopen(request))["choices"][0]["message"]["content"] or ""

def agent(row, base_url, api_key):
    if row.get("early"):
        return 1
    return outcome(row, ask(base_url, api_key, row["question"]))

def refused(base_url, api_key):
    try:
        ask(base_url, api_key, "Hi", logit_bias={"7": 1})
    except urllib.error.HTTPError:
        return 0

def endless(base_url, api_key):
    while True:
        ask(base_url, api_key, "More")

class Scarce(gymnasium.Env):
    '''The third reset of all raises.'''
    def __init__(self, folder):
        self.path = os.path.join(folder, "resets")

    def reset(self, *, seed=None, options=None):
        with open(self.path, "ab", buffering=0) as file:
            file.write(b".")
            if file.tell() == 3:
                raise KeyError("A bug.")
        return "Go", {}

    def step(self, action):
        return "", 0, True, False, {}

class Long(gymnasium.Env):
    '''Pays `each` for a step, and never ends. With `fragile`, a second step may raise.'''
    def __init__(self, each, fragile=False):
        self.each, self.fragile, self.turn = each, fragile, 0

    def reset(self, *, seed=None, options=None):
        return "Go", {}

    def step(self, action):
        self.turn += 1
        if self.fragile and self.turn == 2 and len(action) % 2:
            raise KeyError("A bug.")
        return "Go on", self.each, False, False, {}
"""


@pytest.fixture(scope="module")
def code(tmp_path_factory):
    (path := tmp_path_factory.mktemp("failing") / "failing_ways.py").write_text(CODE)
    return path


def failing(code, way, *others):
    own = {"function": {}, "env": {"env": f"{code}:Game"}, "agent": {"agent": f"{code}:agent"}}
    names = ["grader"] * (way == "function") + [*others]
    return own[way] | {"rewards": [{"fn": f"{code}:{name}", "format": "text"} for name in names]}


def rows(*rates, **columns):
    return [
        {"question": f"Row {n}", "rate": float(rate), "scores": [1.0], "early": False} | columns
        for n, rate in enumerate(rates)
    ]


def evaluated(run, iteration=0):
    return lines(run / "rollouts" / f"{iteration:06}-evaluation.jsonl")


@pytest.mark.cluster
@pytest.mark.parametrize(
    ("seed", "keys"),
    [
        (0, {}),
        (1, {"pass_threshold": -1, "multi_objective_aggregation": "normalize_then_sum"}),
        (2, {"pass_threshold": 0, "pass_reward": "bonus"}),
    ],
)
def test_no_reward_or_pass_at_k_is_above_what_it_would_be_had_the_failures_scored_nothing(
    build, code, tmp_path, seed, keys
):
    chance, fate = random.Random(seed), runpy.run_path(code)["fate"]
    data = [
        row | {"scores": chance.sample([-3.0, -0.5, 0.0, 1.0, 2.0], 2), "early": row["rate"] > 1}
        for row in rows(0, 0.5, 1, 2, *(chance.random() for _ in range(4)))
    ]
    algorithm = build(
        mixture={way: failing(code, way, "bonus") for way in WAYS},
        dataset=data,
        eval_dataset=data,
        prompts_per_iteration=12,
        num_generations_eval=4,
        output_dir=tmp_path,
        seed=seed,
        **keys,
    )

    def fates(group):
        """Each completion's reward with no failure, or None if it fails."""
        prompt = group["prompt"]
        asked = prompt if isinstance(prompt, str) else prompt[-1]["content"]
        row = next(row for row in data if row["question"] == asked)
        replies = ("".join(m["content"] for m in c["messages"]) for c in group["completions"])
        return [None if fails else score + 0.5 for fails, score in (fate(row, r) for r in replies)]

    def passes(reward):
        score = 0.5 if "pass_reward" in keys else reward
        return reward is not None and score >= keys.get("pass_threshold", 1)

    held_out, trained = algorithm.evaluate(), algorithm.train()
    for metrics, groups in ((held_out, evaluated(tmp_path)), (trained, rollouts(tmp_path)[0])):
        for way in WAYS:
            own = [group for group in groups if group["part"] == way]
            each, prefix = [*map(fates, own)], f"mixture/{way}"
            every = [reward for group in each for reward in group]
            assert len(own) == (8 if metrics is held_out else 4)
            assert metrics[f"{prefix}/reward"] <= fmean(r or 0 for r in every) + 1e-9
            share = fmean(reward is None for reward in every)
            assert metrics[f"{prefix}/completions/failed_ratio"] == pytest.approx(share)
            assert metrics[f"{prefix}/rewards/bonus/mean"] == pytest.approx(0.5 * (1 - share))
            name = "grader" if way == "function" else "env"
            unaided = fmean(0 if reward is None else reward - 0.5 for reward in every)
            assert metrics[f"{prefix}/rewards/{name}/mean"] <= unaided + 1e-9
            for group, rewards in zip(own, each, strict=True):
                floor, stored = min(0, *(r or 0 for r in rewards)), group["completions"]
                assert [c["reward"] for c in stored] == [floor if r is None else r for r in rewards]
                assert [c["failed"] for c in stored] == [reward is None for reward in rewards]
                if metrics is trained:
                    worst = min(c["advantage"] for c in stored)
                    assert all(c["advantage"] == worst for c in stored if c["failed"])
            for k in (1, 2, 4) if metrics is held_out else ():
                expected = fmean(pass_at(k, sum(map(passes, group)), 4) for group in each)
                assert metrics[f"{prefix}/pass@{k}"] == pytest.approx(expected)


@pytest.mark.parametrize("way", ["function", "env", AGENT])
def test_one_success_beside_three_failures_is_a_quarter_and_has_a_gradient(build, tmp_path, way):
    (tmp_path / "quarter.py").write_text(f"""{CODE}
def fate(row, reply):
    '''The first reply to a row wins, also when it is scored again.'''
    path = os.path.join(row["question"], "winner")
    try:
        os.symlink(repr(reply), path)
    except FileExistsError:
        pass
    return os.readlink(path) != repr(reply), 1
""")
    keys = failing(tmp_path / "quarter.py", way) | {"dataset": rows(0, question=str(tmp_path))}
    result = build(prompts_per_iteration=1, **keys).train()
    assert result["reward"] == 0.25
    assert result["grad_norm"] > 0


@pytest.mark.parametrize("way", ["function", "env", AGENT])
def test_a_prompt_whose_every_episode_fails_stays_in_the_denominators(build, code, tmp_path, way):
    data = [rows(0)[0], rows(1, 1, early=True)[1]]
    keys = {"dataset": data, "eval_dataset": data, "num_generations_eval": 2}
    algorithm = build(**failing(code, way), **keys, eval_on_start=True, output_dir=tmp_path)
    result, held_out = algorithm.train(), algorithm.evaluate()
    assert (result["reward"], result["prompts/failed"]) == (0.5, 1)
    names = ("reward", "pass@1", "pass@2", "completions/failed_ratio", "prompts", "prompts/failed")
    assert [held_out[name] for name in names] == [0.5, 0.5, 0.5, 0.5, 2, 1]
    (compared,) = before_and_after(tmp_path, 10)
    assert (compared["prompts"], compared["after"]["mean"]) == (2, 0.5)


def test_held_out_failures_are_shown_never_end_the_run_and_never_win_best(build, tmp_path, said):
    def grader(completions, answer, trainer_state):
        """Half are right at the start. Then a quarter are and the rest fail, and then all fail."""
        number, step = int(answer[0]), trainer_state.global_step
        if number < 0:
            return [*range(len(completions))]
        return [float(number < 12) if step == 0 else 1 / (step == 1 and number < 6)]

    keys = {"dataset": [{"question": "?", "answer": "-1"}], "metric_for_best_model": "pass@1"}
    keys |= {"eval_dataset": [{"question": f"{n}?", "answer": str(n)} for n in range(24)]}
    keys |= {"evaluation_interval": 1, "eval_on_start": True, "output_dir": tmp_path}
    algorithm = build(rewards=[grader], **keys)
    first, second = (algorithm.train()["evaluation"] for _ in range(2))
    assert (first["pass@1"], first["completions/failed_ratio"]) == (0.25, 0.75)
    assert (second["pass@1"], second["prompts/failed"]) == (0, 24)
    assert read_stamp(tmp_path / "best")["iteration"] == 0
    assert any("18 of 24 completions failed at iteration 1" in line for line in said())


@pytest.mark.cluster
def test_a_grader_that_fails_one_time_in_five_stops_neither_training_nor_evaluation(build):
    def grader(completions, answer):
        return [1 / (int(answer[0]) % 5 > 0)] * len(completions)

    data = [{"question": f"{n}?", "answer": str(n)} for n in range(350)]  # 70 fail.
    keys = {"num_generations": 2, "prompts_per_iteration": 350, "max_completion_length": 1}
    algorithm = build(rewards=[grader], dataset=data, eval_dataset=data, **keys)
    for metrics in (algorithm.evaluate(), algorithm.train()):
        assert (metrics["reward"], metrics["completions/failed_ratio"]) == (0.8, 0.2)


@pytest.mark.parametrize("working_steps", [0, 2])
def test_a_run_in_which_nothing_works_stops_with_the_error(build, working_steps):
    def grader(completions, trainer_state):
        return [1 / (trainer_state.global_step < working_steps)] * len(completions)

    algorithm = build(rewards=[grader], num_generations=8, max_completion_length=1)
    with pytest.raises(InputError, match=r"(?s)Reward grader keeps failing.*ZeroDivisionError"):
        for _ in range(5):
            algorithm.train()
    assert algorithm.iteration == (3 if working_steps else 0)


@pytest.mark.parametrize("prompts", [3, 100])
def test_an_evaluation_alone_in_which_nothing_works_stops_with_the_error(
    local_ray, model_folder, prompts
):
    def grader(completions):
        raise KeyError("A bug.")

    keys = {"rewards": [grader], "eval_dataset": rows(*[1] * prompts), "max_completion_length": 1}
    config = tiny_config(model_id=model_folder, **keys)
    plan = Plan.of(config.settings(), training=False)
    message = "none of the last 64" if prompts > 64 else "no prompt could be evaluated"
    with closing(Workers(config, plan)) as workers:
        workers.start_runners()
        workers.send_weights(0)
        with pytest.raises(InputError, match=rf"(?s){message}.*Reward grader.*A bug"):
            evaluate(plan, workers.dispatcher, Diagnoses())


def test_an_episode_without_a_reply_fails_alone_and_reaches_no_function(build, code, tmp_path):
    def last_word(completion_messages, log_extra):
        log_extra("role", [messages[-1]["role"] for messages in completion_messages])
        return [1] * len(completion_messages)

    keys = {"env": f"{code}:Scarce", "env_config": {"folder": str(tmp_path)}, "dataset": None}
    run = tmp_path / "run"
    result = build(rewards=[last_word], prompts_per_iteration=1, output_dir=run, **keys).train()
    assert (result["reward"], result["rewards/last_word/failures"]) == (0.75, 0)
    assert result["grad_norm"] > 0
    ((group,),) = rollouts(run)
    stored = {(c["failed"], c["reward"], c["extras"]["role"]) for c in group["completions"]}
    assert stored == {(False, 1, "assistant"), (True, 0, None)}


def test_an_iteration_without_a_token_is_counted_and_the_run_goes_on(build, code, tmp_path):
    def by_token(rewards, lengths):
        return rewards[..., None].expand(-1, -1, lengths.max()) / lengths.max()

    data = [rows(0)[0], rows(1, 1, early=True)[1]]
    keys = {"dataset": data, "prompts_per_iteration": 1, "advantage_fn": by_token}
    algorithm = build(**failing(code, "env"), **keys, output_dir=tmp_path)
    results = sorted((algorithm.train() for _ in range(2)), key=lambda result: result["reward"])
    assert [(r["reward"], r["completions/tokens"] > 0) for r in results] == [(0, False), (1, True)]
    assert results[0]["grad_norm"] == 0 and "staleness/mean" not in results[0]
    assert len(rollouts(tmp_path)) == 2


def test_dynamic_sampling_sees_failures_as_zeros_and_counts_what_it_replaces(build, code):
    keys = {"dataset": rows(1, 0.5, 0), "dynamic_sampling_rounds": 20, "num_generations": 12}
    algorithm = build(**failing(code, "env", "bonus"), **keys, dynamic_sampling_reward="bonus")
    result = algorithm.train()
    assert result["grad_norm"] > 0
    assert 0 < result["prompts/failed"] < result["prompts/replaced"]
    assert result["reward"] == pytest.approx(1.5 * (1 - result["completions/failed_ratio"]))


@pytest.mark.parametrize(("each", "expected"), [(1, 0), (-1, -3)])
def test_what_an_env_paid_before_it_raised_counts_for_no_turn(
    build, code, tmp_path, each, expected
):
    def first_turn(turn_rewards):
        return turn_rewards[..., 0]

    keys = {"env": f"{code}:Long", "env_config": {"each": each, "fragile": True}, "max_turns": 3}
    keys |= {"dataset": None, "rewards": [], "prompts_per_iteration": 1, "num_generations": 12}
    result = build(advantage_fn=first_turn, output_dir=tmp_path, **keys).train()
    ((group,),) = rollouts(tmp_path)
    outcomes = {(c["ending"], c["reward"], c["advantage"]) for c in group["completions"]}
    assert outcomes == {("turn_limit", 3 * each, each), ("failed", expected, 0)}
    assert result["rewards/env/mean"] == result["reward"]


def test_failing_does_not_escape_another_functions_penalty(build):
    def grader(completions):
        return [1 / (len(completion) % 2) for completion in completions]

    def penalty(completions):
        return [0 if len(completion) % 2 else 5 for completion in completions]

    result = build(rewards=[grader, {"fn": penalty, "weight": -1}]).train()
    assert 0 < (share := result["rewards/grader/failures"] / 8) < 1
    assert result["reward"] == pytest.approx(1 - share - 5 * share)


@pytest.mark.cluster
def test_an_agents_refused_call_is_shown_even_if_it_swallows_the_error(build, code, said):
    keys = {"agent": f"{code}:refused", "rewards": [], "num_generations": 8}
    algorithm = build(**keys, eval_dataset=ROWS[:1])
    with pytest.raises(InputError, match=r"(?s)keeps failing.*refused for its logit_bias"):
        algorithm.train()
    assert algorithm.evaluate()["prompts/failed"] == 1
    assert any("refused for its logit_bias" in line for line in said())


@pytest.mark.parametrize("way", ["env", "silent env", AGENT])
def test_episodes_that_stop_unpaid_at_max_turns_are_put_down_to_it(build, code, said, way):
    game = {"env": f"{code}:Long", "env_config": {"each": 0 if way == "env" else None}}
    keys = {"agent": f"{code}:endless"} if way == "agent" else game
    keys |= {"dataset": None, "rewards": [], "max_turns": 2, "num_generations": 2}
    algorithm = build(**keys, max_eval_prompts=2, pass_threshold=0)
    for _ in range(5):
        assert algorithm.train()["reward"] == 0
    diagnoses = [line for line in said() if "nothing" in line]
    assert len(diagnoses) == 2
    assert all("max_turns" in line and "temperature" not in line for line in diagnoses)
    # Only a 0 that was really given reaches the threshold.
    assert algorithm.evaluate()["pass@1"] == (way == "env")


def test_prompts_that_are_too_long_or_unscored_are_counted_beside_the_score(build, tmp_path, said):
    def grader(completions, answer):
        return [None if gold == "?" else 1 for gold in answer]

    data = [*ROWS[:3], {"question": "x" * 600, "answer": "1"}, {"question": "Hm", "answer": "?"}]
    metrics = build(
        rewards=[grader], eval_dataset=data, pass_threshold=-1, output_dir=tmp_path
    ).evaluate()
    assert metrics["reward"] == metrics["pass@1"] == metrics["rewards/grader/mean"] == 0.75
    assert [metrics[f"prompts{end}"] for end in ("", "/too_long", "/unscored")] == [5, 1, 1]
    stored = {g["prompt"][0]["content"]: g["completions"][0] for g in evaluated(tmp_path)}
    assert (stored["x" * 600]["reward"], stored["x" * 600]["ending"]) == (0, "context")
    assert sum("1 of 5 prompts" in line for line in said()) == 2
