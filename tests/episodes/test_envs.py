"""Gymnasium envs, through whole runs."""

import math
import threading
import time
from itertools import pairwise

import gymnasium as gym
import numpy as np
import pytest
import torch

from env_runners import TextActions
from env_runners.engines.requests import Request
from env_runners.episodes.observations import to_turn
from learner.cli.check import findings
from learner.worker.learner_assignment import rank_batch_of
from rewards.base.errors import InputError
from tests.folders import END, EOS, save_tiny_model, tiny_tokenizer
from tests.runs import KEYS, rollouts

GAP = "sampling/sampling_logp_difference/max"
NO_DATA = {"dataset": None, "rewards": []}
ACTORS = {"num_env_runners": 1, "num_learners": 1}

# As reasoning models' templates do, it rewrites earlier replies.
FORGETFUL = (
    "{{ bos_token }}{% for m in messages %}{{ m.role }}:{{ m.content.split('e')[-1] "
    "if m.role == 'assistant' else m.content }}<|end|>{% endfor %}"
    "{% if add_generation_prompt %}assistant:{% endif %}"
)


class Counting(gym.Env):
    """Pays for long replies, and ends after `turns` in the way that `ending` names."""

    def __init__(self, turns=3, ending="terminated", padding=0):
        self.turns, self.ending, self.padding = turns, ending, padding

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.turn = 0
        return f"{options} {self.np_random.integers(10**9)}", {}

    def step(self, action):
        self.turn += 1
        ends = [self.turn == self.turns and self.ending == e for e in ("terminated", "truncated")]
        return f"Turn {self.turn}" + "." * self.padding, len(action), *ends, {}


def test_three_turns_train_on_exactly_what_the_engine_saw(build, engine_name, tmp_path):
    folder = save_tiny_model(tmp_path, template=FORGETFUL)
    keys = {"max_completion_length": 40, "num_generations": 8, "lr": 0.02}
    algorithm = build(model_id=folder, engine=engine_name, env=Counting, **NO_DATA, **keys)
    engine, learners, calls, samples = algorithm.env_runner.engine, algorithm.learner_group, [], []
    generate, receive = engine.generate, learners.receive

    async def watched(ids, *rest):
        calls.append((ids, reply := await generate(ids, *rest)))
        return reply

    engine.generate = watched
    learners.receive = lambda own: (
        samples.extend(rank_batch_of(*own).minibatches[0]) or receive(own)
    )
    result = algorithm.train()
    assert (len(calls), len(samples), result["episodes/mean_turns"]) == (48, 16, 3)
    assert {reply.ids[-1] == END for _, reply in calls} == {True, False}
    for sample in samples:
        ids = sample.ids.tolist()
        turns = [(len(p), r) for p, r in calls if ids[: len(p) + len(r.ids)] == p + r.ids]
        own = [start + index for start, reply in turns for index in range(len(reply.ids))]
        assert (len(turns), sample.trained.tolist(), own[-1]) == (3, own, len(ids) - 1)
        for number, ((start, reply), (end, _)) in enumerate(pairwise(turns), 1):
            between = tiny_tokenizer().decode(ids[start + len(reply.ids) : end])
            closing = "" if reply.ids[-1] in (END, EOS) else "<|end|>"
            assert between == f"{closing}user:Turn {number}<|end|>assistant:"
    assert max(result[GAP], algorithm.train()[GAP]) < 1e-3


@pytest.mark.parametrize(
    ("keys", "ending", "turns"),
    [
        ({}, "terminated", 3),
        ({"env_config": {"ending": "truncated"}}, "truncated", 3),
        ({"max_turns": 2}, "turn_limit", 2),
        ({"env_config": {"padding": 100}, "max_prompt_length": 220}, "context", 2),
    ],
)
def test_each_ending_is_counted(build, keys, ending, turns):
    result = build(env=Counting, **NO_DATA, **keys).train()
    assert (result[f"episodes/{ending}"], result["episodes/mean_turns"]) == (8, turns)


def test_a_group_shares_a_seed_rows_are_options_and_rewards_add_up(build, tmp_path):
    def messages(completion_messages):
        return [len(conversation) for conversation in completion_messages]

    (tmp_path / "rows.csv").write_text("level,name\n007,x\n")
    keys = {"dataset": tmp_path / "rows.csv", "rewards": [{"fn": messages, "weight": 100}]}
    result = build(env=Counting, output_dir=tmp_path / "run", **keys).train()
    assert result["reward"] == pytest.approx(result["rewards/env/mean"] + 500)
    prompts = [group["prompt"][0]["content"] for group in rollouts(tmp_path / "run")[0]]
    assert len(set(prompts)) == 2
    assert all(prompt.startswith("{'level': '007', 'name': 'x'} ") for prompt in prompts)
    # Were the seeds different, so would the prompts' last digits be, and nothing be shared.
    assert result["learner/computed_tokens"] < result["num_tokens"] - 6 * len(prompts[0])


def test_an_env_that_hangs_or_raises_is_counted_and_closed_and_stalls_nothing(
    build, tmp_path, said
):
    class Moody(Counting):
        def step(self, action):
            for mood in ("hang", "raise"):
                try:
                    (tmp_path / mood).touch(exist_ok=False)
                except FileExistsError:
                    continue
                self.mood = mood
                time.sleep(60 if mood == "hang" else 0)
                raise KeyError("A bug.")
            (tmp_path / f"step-{time.time_ns()}").touch()
            return super().step(action)

        def close(self):
            steps = len(list(tmp_path.glob("step-*")))
            (tmp_path / f"closed-{getattr(self, 'mood', 'well')}").write_text(str(steps))

    result = build(env=Moody, env_timeout_s=3, output_dir=tmp_path / "run", **NO_DATA).train()
    assert (result["episodes/failed"], result["episodes/terminated"]) == (2, 6)
    assert (tmp_path / "closed-raise").exists()
    assert (tmp_path / "closed-hang").read_text() == "18"  # The others had all finished.
    assert any("env_timeout_s" in line or "A bug." in line for line in said())
    completions = [c for group in rollouts(tmp_path / "run")[0] for c in group["completions"]]
    assert [c["reward"] for c in completions if c["ending"] == "failed"] == [0, 0]


def test_an_env_that_always_fails_stops_the_run_with_its_traceback(build):
    class Broken(Counting):
        def step(self, action):
            return 1 / 0

    with pytest.raises(InputError, match=r"(?s)keeps failing.*return 1 / 0"):
        build(env=Broken, **NO_DATA).train()


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"env": "Blackjak-v1"}, "Did you mean: `Blackjack`"),
        ({"env": "Pendulum-v1"}, "Wrap it, so that `step` takes text"),
        ({"env": "Blackjack-v1", "env_actions": ["stick"]}, "has 2 actions"),
        ({"env": Counting, "env_config": {"truns": 1}}, "truns"),
    ],
)
def test_mistakes_show_before_a_model_loads(model_folder, keys, message):
    with pytest.raises(InputError, match=message):
        list(findings(KEYS | {"model_id": model_folder} | keys))


def test_check_shows_an_envs_first_turn(model_folder):
    keys = {"model_id": model_folder, "env": "Blackjack-v1", "env_actions": ["stick", "hit"]}
    assert ")\nReply with one of: stick, hit.<|end|>" in "\n".join(findings(KEYS | keys))


def test_text_actions_takes_the_last_action_named_and_says_when_there_is_none():
    env = TextActions(gym.make("FrozenLake-v1", is_slippery=False), ["left", "down", "right", "up"])
    env.reset(seed=0)
    assert env.step("Not left, so DOWN.")[0][0] == 4
    told, reward, *_, info = env.step("downright upset")
    assert (told[:20], reward, info) == ("That names no action", -0.1, {"invalid_action": True})
    assert env.step("up")[0][0] == 0


def test_nested_observations_become_text_and_images():
    image, board = np.zeros((20, 20, 3), np.uint8), np.eye(2, dtype=np.uint8)
    turn = to_turn({"view": image, "state": {"hand": (14, np.int64(10), 0.5), "board": board}})
    text = "".join(part.get("text", "[image]") for part in turn.content[0]["content"])
    assert text == "view: [image]\nstate: hand: (14, 10, 0.5)\nboard: [[1, 0], [0, 1]]"
    assert len(turn.images) == 1


@pytest.mark.cluster
def test_stock_blackjack_trains_through_actors(build):
    keys = {"max_completion_length": 120, "max_turns": 2, "num_generations": 16}
    result = build(env="Blackjack-v1", **NO_DATA, **ACTORS, **keys).train()
    assert min(result["episodes/terminated"], result["episodes/invalid_actions"]) > 0
    assert result["grad_norm"] > 0
    assert result[GAP] < 1e-3


class Gallery(gym.Env):
    """Shows a new picture each turn."""

    observation_space = gym.spaces.Dict(
        view=gym.spaces.Box(0, 255, (32, 48, 3), np.uint8), room=gym.spaces.Discrete(9)
    )

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.step("")[0], {}

    def step(self, action):
        view = np.random.default_rng(len(action)).integers(0, 256, (32, 48, 3), np.uint8)
        return {"view": view, "room": self.np_random.integers(9)}, len(action), False, False, {}


@pytest.mark.cluster
def test_dict_observations_with_an_image_train_through_actors(build, vlm_folder, engine_name):
    keys = {"model_id": vlm_folder("qwen2_5_vl"), "engine": engine_name, "max_turns": 3, "lr": 0.02}
    algorithm = build(env=Gallery, **NO_DATA, **ACTORS, **keys)
    for result in (algorithm.train(), algorithm.train()):
        assert result["episodes/mean_turns"] > 2.5
        assert result["grad_norm"] > 0
        assert result[GAP] < 2e-3


@pytest.mark.parametrize("slow", ["env", "reward"])
def test_waiting_within_a_time_limit_is_no_stall(build, slow):
    class Slow(Counting):
        def step(self, action):
            time.sleep(1.5)
            return super().step(action)

    def patient(completions):
        time.sleep(1.5)
        return list(range(len(completions)))

    keys = {"env": Slow, "max_turns": 1, **NO_DATA} if slow == "env" else {"rewards": [patient]}
    result = build(stall_timeout_s=0.5, prompts_per_iteration=1, **keys).train()
    assert result["timing/sampling"] > 1.5
    assert (result["recoveries"], result["episodes/failed"]) == (0, 0)


def test_a_replys_length_limit_is_not_held_against_a_whole_episode(build, monkeypatch):
    def stop_at(length):
        monkeypatch.setattr(
            Request, "_has_stopped", lambda own, _: len(own.completion.ids) == length
        )

    whole = {"fn": "soft_length_penalty", "name": "whole", "args": {"max_length": 60}}
    keys = {"env": Counting, "dataset": None, "max_completion_length": 60}
    algorithm = build(rewards=["soft_length_penalty", whole], **keys)
    stop_at(30)
    result = algorithm.train()
    assert result["completions/mean_length"] == 90
    assert (result["rewards/soft_length_penalty/mean"], result["rewards/whole/mean"]) == (0, -1)
    stop_at(54)
    assert algorithm.train()["rewards/soft_length_penalty/mean"] == -0.5


def test_dr_grpo_divides_by_what_a_whole_episode_may_sample(build):
    keys = {"env": Counting, "max_turns": 3, "max_completion_length": 6, **NO_DATA}
    dapo, dr_grpo = (build(loss_type=loss, **keys).train() for loss in ("dapo", "dr_grpo"))
    share = dapo["completions/tokens"] / (8 * 3 * 6)
    assert dr_grpo["grad_norm"] == pytest.approx(dapo["grad_norm"] * share, rel=1e-4)


def test_the_numbers_in_an_envs_info_are_metrics_and_nothing_else_in_it_matters(build, tmp_path):
    class Chatty(Counting):
        def reset(self, **keys):
            return super().reset(**keys)[0], {"level": np.int64(4), "won": 7}

        def step(self, action):
            *outcome, _ = super().step(action)
            loop = {"lock": threading.Lock(), "board": np.eye(2), 3: 10**999, "nan": math.nan}
            loop["again"] = loop
            odd = {"message": self, "invalid_action": np.zeros(2), "odd": loop}
            known = {"won": self.turn == 3, "episode": {"r": torch.tensor(0.5)}}
            return *outcome, None if self.turn == 2 else odd | known

    algorithm = build(env=Chatty, output_dir=tmp_path, max_eval_prompts=2, **NO_DATA)
    for metrics in (algorithm.train(), algorithm.evaluate()):
        own = {key: value for key, value in metrics.items() if key.startswith("env/")}
        assert own == {"env/level": 4, "env/won": 1, "env/episode/r": 0.5}
        assert metrics["episodes/failed"] == metrics["episodes/invalid_actions"] == 0
    assert rollouts(tmp_path)[0][0]["completions"][0]["messages"][0]["role"] == "assistant"


def test_a_turn_costs_only_its_new_tokens(build, tmp_path):
    folder = save_tiny_model(tmp_path, max_position_embeddings=4096)
    keys = {
        "num_generations": 2,
        "prompts_per_iteration": 1,
        "max_completion_length": 2,
        "lr": 0.02,
    }
    algorithm = build(
        model_id=folder, env=Counting, env_config={"turns": 25}, max_turns=25, **NO_DATA, **keys
    )
    read = []
    embedding = algorithm.env_runner.engine.model.get_input_embeddings()
    embedding.register_forward_hook(lambda module, ids, output: read.append(ids[0].numel()))
    first = algorithm.train()
    assert first["episodes/mean_turns"] == 25
    assert sum(read) < 1.1 * first["num_tokens"]
    assert max(first[GAP], algorithm.train()[GAP]) < 1e-3


def test_a_huge_observation_ends_its_episode_without_being_tokenised(build, monkeypatch):
    algorithm, lengths = build(env=Counting, env_config={"padding": 10**7}, **NO_DATA), []
    kind = type(algorithm.env_runner.engine.spec.chat.tokenizer)
    encode = kind._encode_plus

    def watched(self, text, *args, **kwargs):
        lengths.append(len(text))
        return encode(self, text, *args, **kwargs)

    monkeypatch.setattr(kind, "_encode_plus", watched)
    assert algorithm.train()["episodes/context"] == 8
    assert 1000 < max(lengths) < 10_000
