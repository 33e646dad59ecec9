"""reasoning-gym, TextArena and OpenEnv, from their real packages."""

import asyncio
import os
import re
import socket
import subprocess
from contextlib import closing
from pathlib import Path

import pytest

from env_runners.engines.requests import Completion
from env_runners.episodes.group_rollout import RolloutWorker
from learner import GRPOConfig
from learner.cli.check import findings
from learner.data.rows import load_rows
from learner.plan.plan import Plan
from rewards.base.errors import InputError
from tests.folders import END, save_tiny_model
from tests.rewards.groups import group, scoring
from tests.runs import KEYS, rollouts, tiny_config

ROOT = Path(__file__).parents[2]
NO_DATA = {"dataset": None, "rewards": []}


@pytest.fixture(scope="module")
def long_model(tmp_path_factory):
    return save_tiny_model(tmp_path_factory.mktemp("long"), max_position_embeddings=8192)


def generated(name, split="train", **args):
    return load_rows({"source": f"reasoning_gym:{name}", "args": args}, default_split=split)


@pytest.mark.cluster
def test_generated_tasks_train_and_their_own_answers_score(build, long_model, tmp_path):
    source = {"source": "reasoning_gym:chain_sum", "args": {"size": 6}}
    keys = {"dataset": source, "eval_dataset": source, "rewards": ["reasoning_gym"]}
    keys |= {"model_id": long_model, "iterations": 1}
    result = build(output_dir=tmp_path, **keys).train()
    assert result["rewards/reasoning_gym/failures"] == 0
    assert (result["evaluation"]["prompts"], result["evaluation"]["prompts/overlap"]) == (6, 0)
    assert rollouts(tmp_path)[0][0]["row"].startswith("reasoning_gym:chain_sum train row")
    assert [*findings(KEYS | keys | {"max_completion_length": 40})][-1] == "No mistakes found."


@pytest.mark.cluster
def test_a_wrong_answer_scores_0_and_is_evaluated_only_in_the_sandbox(tmp_path):
    row, mark = generated("countdown", size=1)[0], tmp_path / "ran"
    right = row.columns["answer"]
    replies = [f"<answer>{right}</answer>", f"<think>1</think>The answer is {right}.", "1 + 1"]
    replies += [
        f"open({str(mark)!r}, 'w').write('x')",
        "9**9**9**9",
        f"({right}) + 0 * 1 / 0",
        right,
    ]
    entries = [{"fn": "reasoning_gym", "args": {"timeout_s": 2, "partial": p}} for p in (0, 1)]
    with scoring(*entries) as scorer:
        whole, partial = scorer.score(group(*replies, **row.columns)).by_function.values()
    assert whole == [1, 1, 0, 0, 0, 0, 1]
    assert 0 < partial[2] < 0.1  # as the grader itself gives
    assert not mark.exists()


@pytest.mark.cluster
def test_generated_rows_do_not_depend_on_the_hash_seed(monkeypatch):
    fingerprints = set()
    for seed in "12":
        monkeypatch.setenv("PYTHONHASHSEED", seed)
        fingerprints.add(generated("ransom_note", size=20).fingerprint)
    assert len(fingerprints) == 1


@pytest.mark.cluster
@pytest.mark.parametrize(
    ("name", "args", "said"),
    [
        ("chain_sums", {}, "Did you mean 'chain_sum'"),
        ("chain_sum", {"max_term": 2}, "Did you mean 'max_terms'"),
        ("chain_sum", {"max_terms": 1}, "refuses the args"),
        ("chain_sum", {"size": 10**9}, "from 1 to 1,000,000"),
        ("game_of_life_halting", {"size": 3}, "gives full marks"),
    ],
)
def test_a_generator_that_cannot_work_is_refused(name, args, said):
    with pytest.raises(InputError, match=said):
        generated(name, **args)


class Scripted:
    """An engine whose reply is a function of the text that it has read, and of its seed."""

    def __init__(self, chat, reply):
        self.tokenizer, self.reply, self.seen = chat.tokenizer, reply, []

    async def generate(self, ids, sampling, seed, *rest):
        self.seen.append(text := self.tokenizer.decode(ids))
        await asyncio.sleep(0)
        reply = [*self.tokenizer.encode(self.reply(text, seed), add_special_tokens=False), END]
        return Completion(reply, [0.0] * len(reply), [0] * len(reply))


def play(model, reply, tasks=1, **keys):
    plan = Plan.of(tiny_config(model_id=model, **NO_DATA | keys).settings())
    part = plan.parts["main"]
    engine = Scripted(plan.model.chat, reply)

    async def groups():
        with closing(RolloutWorker(part.episode_config, engine)) as worker:
            own = (worker.rollout_group(part.training.task(n)) for n in range(tasks))
            return await asyncio.gather(*own)

    return asyncio.run(groups()), engine


def free_cell(text, seed=0):
    cells = re.findall(r"\[(\d)\]", text.rpartition("Available Moves")[2])
    return f"<think>secret [9]</think>[{cells[seed % len(cells)]}]"


def seat(group):
    return int(re.search(r"You are Player (\d)", group.prompt[-1]["content"])[1])


def test_in_self_play_a_group_has_one_seat_and_one_opening_and_trains_only_its_own_moves(
    long_model,
):
    groups, engine = play(long_model, free_cell, tasks=8, env="textarena:TicTacToe-v0")
    assert {*map(seat, groups)} == {0, 1}
    for own in groups:
        assert len({e.paths[0].ids[: e.paths[0].sampled[0]].tobytes() for e in own.episodes}) == 1
        assert own.scores.metrics[f"env/seat_{seat(own)}/reward"] == own.rewards
        for episode, reward in zip(own.episodes, own.rewards, strict=True):
            assert (episode.ending, len(episode.paths), episode.invalid_actions) == (
                "terminated",
                1,
                0,
            )
            moves = [re.search(r"\[(\d)\]$", turn["content"])[1] for turn in episode.turns]
            lines = ["012", "345", "678", "036", "147", "258", "048", "246"]
            assert (reward == 1) == any({*line} <= {*moves} for line in lines)
            shown = " ".join(m["content"] for m in episode.messages if m["role"] == "user")
            assert "secret" not in shown
            assert f"[Player {1 - seat(own)}] [" in shown
    assert {reward for own in groups for reward in own.rewards} == {-1, 0, 1}
    assert all(text.count("You are Player") == 1 for text in engine.seen)


def test_a_fixed_opponent_sees_the_whole_game_and_the_engine_plays_one_seat(long_model):
    def opponent(observation):
        assert "You are Player" in observation
        return re.findall(r"\[\d\]", observation.rpartition("Available Moves")[2])[0]

    keys = {"env": "textarena:TicTacToe-v0", "env_config": {"opponent": opponent}}
    groups, engine = play(long_model, free_cell, tasks=6, **keys)
    assert {*map(seat, groups)} == {0, 1}
    assert not any(own.failed for own in groups)
    assert len(engine.seen) == sum(len(e.turns) for own in groups for e in own.episodes)


def test_a_win_without_a_move_is_played_again_from_the_first_seat(long_model):
    groups, _ = play(long_model, lambda *_: "No.", tasks=6, env="textarena:TicTacToe-v0")
    assert {*map(seat, groups)} == {0}
    assert {(e.env_reward, e.invalid_actions) for own in groups for e in own.episodes} == {(-1, 2)}


@pytest.mark.parametrize("game", ["GuessTheNumber-v0", "Nim-v0"])
def test_a_game_trains(build, long_model, engine_name, game):
    keys = {"model_id": long_model, "engine": engine_name, "max_prompt_length": 2000}
    result = build(env=f"textarena:{game}", **NO_DATA, **keys).train()
    assert (result["episodes/terminated"], result["episodes/mean_turns"]) == (8, 2)
    assert result["sampling/sampling_logp_difference/max"] < 1e-3


def test_an_opponents_file_is_found_beside_the_config(tmp_path):
    (tmp_path / "run.yaml").write_text("env: textarena:Nim-v0\nenv_config: {opponent: bot.py:move}")
    config = GRPOConfig.from_yaml(tmp_path / "run.yaml")
    assert config.settings().env_config == {"opponent": f"{tmp_path}/bot.py:move"}


@pytest.mark.parametrize(
    ("keys", "said"),
    [
        ({"env": "textarena:TicTacToe"}, "Did you mean 'TicTacToe-v0'"),
        ({"env": "textarena:Nim-v0", "env_config": {"pile": 1}}, "'pile'"),
        ({"env": "textarena:Nim-v0", "env_config": {"opponent": "random"}}, "file.py:name"),
        ({"env": "textarena:GuessTheNumber-v0", "env_config": {"opponent": "self"}}, "one player"),
        ({"env": "textarena:ThreePlayerTicTacToe-v0"}, "neither one player nor two"),
        ({"env": "openenv:localhost"}, "isn't a server's address"),
    ],
)
def test_an_env_that_cannot_work_is_refused(model_folder, keys, said):
    with pytest.raises(InputError, match=said):
        Plan.of(tiny_config(model_id=model_folder, **NO_DATA | keys).settings())


@pytest.fixture(scope="module")
def server():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        script = Path(__file__).with_name("openenv_server.py")
        command = [ROOT / ".venv/openenv/bin/python", "-I", script, str(listener.fileno())]
        variables = os.environ | {"GRADIO_ANALYTICS_ENABLED": "False"}
        process = subprocess.Popen(command, pass_fds=[listener.fileno()], env=variables)
        port = listener.getsockname()[1]
    yield f"openenv:http://127.0.0.1:{port}"
    process.kill()
    process.wait()


@pytest.mark.cluster
def test_a_server_with_few_sessions_trains_and_waiting_is_no_timeout(build, server, tmp_path, said):
    keys = {"env": f"{server}/text/", "dataset": [{"topic": "cats"}], "rewards": []}
    result = build(output_dir=tmp_path, num_generations=8, env_timeout_s=5, **keys).train()
    assert (result["episodes/terminated"], result["env/turn"]) == (16, 2)
    assert result["grad_norm"] > 0
    for own in rollouts(tmp_path)[0]:
        assert re.fullmatch(r"Talk about cats \d+\.", own["prompt"][0]["content"])
        for one in own["completions"]:
            assert one["reward"] == sum(len(m["content"].strip()) for m in one["messages"][::2])
    assert any("room for 3 sessions" in line for line in said())


@pytest.mark.cluster
def test_an_action_with_fields_is_read_as_json_and_a_wrong_one_costs(server, long_model):
    replies = ['So {"steps": 1} or {"steps": 3, "note": "{}"}.', "Three.", '{"steps": "far"}', "{}"]

    def reply(text, seed):
        return replies[text.count("assistant:") - 1]

    (own,), _ = play(long_model, reply, env=f"{server}/json", max_turns=4)
    assert '"steps"' in own.prompt[0]["content"]
    for episode in own.episodes:
        assert episode.turn_rewards == [3, -0.1, -0.1, -0.1]
        shown = [message["content"] for message in episode.messages[1::2]]
        assert shown[0] == "text: Moved.\nextra: [3]"
        assert "steps: Input should be a valid integer" in shown[2]


@pytest.mark.cluster
def test_the_tools_of_an_mcp_server_are_listed_and_called(server, long_model):
    call = '{"tool_name": "double", "arguments": {"n": 21}}'
    (own,), _ = play(long_model, lambda *_: call, env=f"{server}/tools", max_turns=2)
    assert "Doubles." in own.prompt[0]["content"]
    assert all("42" in episode.messages[1]["content"] for episode in own.episodes)


@pytest.mark.cluster
def test_an_address_without_a_server_is_refused(server, model_folder):
    with pytest.raises(InputError, match="no OpenEnv server answers"):
        Plan.of(tiny_config(model_id=model_folder, env=f"{server}/none", **NO_DATA).settings())


@pytest.mark.thorough
@pytest.mark.skipif("VERIFIERS_PYTHON" not in os.environ, reason="needs verifiers' own Python")
def test_the_verifiers_example_trains(local_ray, model_folder):
    config = GRPOConfig.from_yaml(ROOT / "examples/verifiers/config.yaml")
    keys = KEYS | {"model_id": model_folder, "prompts_per_iteration": 1, "num_generations": 2}
    algorithm = config.training(**keys).build_algo()
    try:
        result = algorithm.train()
    finally:
        algorithm.stop()
    assert (result["episodes/terminated"], result["episodes/mean_turns"], result["reward"]) == (
        2,
        1,
        0,
    )
