"""Envs and tools that run side by side behave as they would alone."""

import functools
import random

import numpy as np
import psutil
import pytest
import torch

from tests.episodes.test_tools import divide, save_caller
from tests.runs import rollouts

ENVS = """
import random, subprocess, sys, threading, time
from pathlib import Path
from random import randrange

import gymnasium as gym
import networkx
import numpy as np
import scipy.stats
import torch

OURS, NUMPYS = random.Random(0), np.random.default_rng()

def draws():
    found = []
    for draw in (
        random.random,
        lambda: randrange(10**9),
        np.random.rand,
        lambda: scipy.stats.norm.rvs(),
        lambda: hash(tuple(networkx.gnp_random_graph(9, 0.5).edges)),
        lambda: torch.rand(1).item(),
        lambda: torch.randn_like(torch.ones(1)).item(),
        lambda: torch.distributions.Beta(1.0, 1.0).sample().item(),
        lambda: torch.nn.Linear(1, 1).weight.item(),
        OURS.random,
        NUMPYS.random,
    ):
        found.append(str(draw())[-7:])
        time.sleep(0.001)  # Another episode's turn.
    return " ".join(found)

def seed_all(seed):
    random.seed(seed), np.random.seed(seed), torch.manual_seed(seed), OURS.seed(seed + 1)
    NUMPYS.bit_generator.state = np.random.PCG64(seed).state

class Dice(gym.Env):
    def __init__(self, seeds):
        self.seeds = seeds

    def reset(self, *, seed=None, options=None):
        if self.seeds:
            seed_all(seed)
        return str(seed), {}

    def step(self, action):
        return draws(), 0, False, False, {}

class Greedy(gym.Env):
    def __init__(self, deck, rules):
        self.deck, self.rules = deck, rules

    def reset(self, *, seed=None, options=None):
        self.left = options["cards"], self.deck, self.rules["jokers"]
        self.chat = [{"role": "user", "content": "Draw."}]
        return self.chat, {}

    def step(self, action):
        self.chat[0]["content"] = "Changed."
        return "", sum(cards.pop() for cards in self.left), True, False, {}

class Busy(gym.Env):
    def reset(self, *, seed=None, options=None):
        self.row = options
        return "Go.", {}

    def step(self, action):
        way, until = self.row["way"], time.thread_time() + 0.25
        if way == "waits":
            child = subprocess.Popen(["sleep", "99"], start_new_session=True)
            Path(self.row["folder"], str(child.pid)).touch()
            child.wait()
        if way == "spins":
            Path(self.row["folder"], str(threading.get_native_id())).touch()
        while time.thread_time() < until or way == "spins":
            sum(range(1000))
        return "", 1, True, False, {}
"""


@pytest.fixture
def env(tmp_path):
    (tmp_path / "games.py").write_text(ENVS)
    run = {"rewards": [], "output_dir": tmp_path / "run"}
    return lambda name: {"env": f"{tmp_path}/games.py:{name}", **run}


def told(completion, role):
    return tuple(m["content"] for m in completion["messages"] if m["role"] == role)


@pytest.mark.parametrize("seeds", [True, False], ids=["seeded by the env", "never seeded"])
def test_one_seed_gives_one_game_from_global_generators(build, env, tmp_path, seeds):
    build(**env("Dice"), env_config={"seeds": seeds}, dataset=None, max_turns=3).train()
    games = {}
    for group in rollouts(tmp_path / "run")[0]:
        (game,) = {told(completion, "user") for completion in group["completions"]}
        games[int(group["prompt"][0]["content"])] = game
    assert len({draw for game in games.values() for turn in game for draw in turn.split()}) == 44
    for seed, game in games.items() if seeds else ():
        exec(ENVS, alone := {})
        alone["seed_all"](seed)
        assert game == (alone["draws"](), alone["draws"]())


@pytest.mark.parametrize("awaited", [False, True], ids=["sync", "async"])
def test_a_groups_tools_draw_the_same_numbers(build, tmp_path, awaited):
    @functools.wraps(divide)
    def roll(a, b=1):
        return [random.random(), np.random.rand(), torch.rand(1).item()]

    @functools.wraps(divide)
    async def roll_later(a, b=1):
        return roll(a)

    keys = {"model_id": save_caller(tmp_path / "model"), "output_dir": tmp_path / "run"}
    build(tools=[roll_later if awaited else roll], num_generations=8, **keys).train()
    firsts = [
        [rolls[0] for c in group["completions"] if (rolls := told(c, "tool"))]
        for group in rollouts(tmp_path / "run")[0]
    ]
    assert [len(set(own)) for own in firsts] == [1, 1] and min(map(len, firsts)) > 1
    assert firsts[0][0] != firsts[1][0]


def test_an_env_gets_its_own_row_and_config_and_cannot_change_what_it_showed(build, env, tmp_path):
    def cards_left(cards):
        return [1000 * len(own) for own in cards]

    config = {"deck": [0] * 99 + [10], "rules": {"jokers": [0] * 99 + [100]}}
    keys = {"dataset": [{"cards": [0] * 99 + [1]}], "env_config": config, "rewards": [cards_left]}
    assert build(**env("Greedy") | keys).train()["reward"] == 100_111
    assert rollouts(tmp_path / "run")[0][0]["prompt"][0]["content"] == "Draw."


@pytest.mark.cluster
def test_waiting_for_the_interpreter_is_not_held_against_an_env(build, env):
    keys = {"dataset": [{"way": "works"}], "num_generations": 12, "env_timeout_s": 1}
    result = build(**env("Busy"), **keys, prompts_per_iteration=1, max_completion_length=1).train()
    assert (result["episodes/failed"], result["reward"]) == (0, 1)


def test_a_call_that_timed_out_leaves_no_loop_or_process_running(build, env, tmp_path):
    (folder := tmp_path / "ids").mkdir()
    rows = [{"way": way, "folder": str(folder)} for way in ("works", "waits", "spins")]
    keys = {"dataset": rows, "prompts_per_iteration": 3, "num_generations": 2, "env_timeout_s": 0.5}
    assert build(**env("Busy"), **keys, max_completion_length=1).train()["episodes/terminated"] == 2
    ids = {int(file.name) for file in folder.iterdir()}
    alive = [*psutil.Process().threads(), *psutil.Process().children()]
    left = ids & {getattr(one, "id", None) or one.pid for one in alive}
    assert len(ids) == 4 and not left
