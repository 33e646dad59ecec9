"""Agents, through whole runs."""

import base64
import io
import os
import signal
from pathlib import Path

import numpy as np
import psutil
import pytest
from PIL import Image

from env_runners.episodes.agents.fork_client import SERVER
from learner.cli.check import findings
from learner.worker.learner_assignment import rank_batch_of
from rewards.base.errors import InputError
from tests.episodes.test_envs import GAP
from tests.episodes.test_tools import save_caller
from tests.runs import KEYS, ROWS, rollouts

CLIENTS = Path(__file__).with_name("clients.py")
WAYS = ["plain", "awaited", "streaming", "framework", "streamed_framework"]

# Agents travel by value with their module, and this one would bring pytest and torch along.
AGENTS = """
import asyncio, os, random, subprocess, sys, time, urllib.request, json
from pathlib import Path

def create(base_url, api_key, messages):
    body, headers = json.dumps({"messages": messages}), {"Authorization": f"Bearer {api_key}"}
    request = urllib.request.Request(f"{base_url}/chat/completions", body.encode(), headers)
    return json.load(urllib.request.urlopen(request))["choices"][0]["message"]

def ask(base_url, api_key, *texts):
    roles = ["user", "assistant"] * len(texts)
    messages = [{"role": role, "content": text} for role, text in zip(roles, texts)]
    return create(base_url, api_key, messages)["content"]

def first_to(row, name):
    try:
        Path(row["folder"], name).touch(exist_ok=False)
    except FileExistsError:
        return False
    return True

async def moody(row, base_url, api_key):
    reply = ask(base_url, api_key, "Hi")
    if first_to(row, "raise"):
        raise KeyError("A bug.")
    if first_to(row, "exit"):
        sys.exit(3)
    if first_to(row, "crash"):
        os._exit(3)
    if first_to(row, "text"):
        return "42"
    if first_to(row, "spin"):
        sum(range(10**15))  # which never lets go of the interpreter
    if first_to(row, "hang"):
        Path(row["folder"], "child").write_text(str(subprocess.Popen(["sleep", "99"]).pid))
        try:
            time.sleep(99)
        finally:
            Path(row["folder"], "cleaned").touch()
    return 1 + len(reply)

def crowd(row, base_url, api_key):
    here = Path(row["folder"])
    (here / api_key).touch()
    while len(os.listdir(here)) < 256:
        time.sleep(1)
    return len(ask(base_url, api_key, "Hi"))

def endless(row, base_url, api_key):
    texts = ["x" * row["size"]]
    while len(texts) == 1 or random.Random(texts[-2]).random() > row["stops"]:
        texts += [ask(base_url, api_key, *texts), texts[0]]
    return 1

def forking(row, base_url, api_key):
    first = ask(base_url, api_key, row["question"])
    ask(base_url, api_key, row["question"], first, "Sure?")
    ask(base_url, api_key, row["question"], first, "Why?")
    return len(ask(base_url, api_key, "Sum up", "Not my words", "Well?"))

def silent(base_url, api_key):
    return 1

def named(base_url, api_key):
    ask(base_url, api_key, "Hi")
    return [*os.environ.values()].count("the-users-own") + ("OPENAI_BASE_URL" not in os.environ)

def by_keywords(**given):
    return named(given["base_url"], given["api_key"])

def unnamed():
    assert os.environ["ANTHROPIC_API_KEY"] == os.environ["OPENAI_API_KEY"]
    return named(os.environ["ANTHROPIC_BASE_URL"] + "/v1", os.environ["OPENAI_API_KEY"])

def broken(row, base_url, api_key):
    return row["nothing"]

def picky(base_url, api_key):
    return json.loads(ask(base_url, api_key, "Hi"))

def seeing(row, base_url, api_key):
    def shown(url):
        return {"role": "user", "content": [{"type": "image_url", "image_url": {"url": url}}]}
    messages = [shown(row["first"])]
    messages.append(create(base_url, api_key, messages))
    create(base_url, api_key, [*messages, shown(row["second"])])
    return len(create(base_url, api_key, [shown(row["second"])])["content"])
"""


@pytest.mark.cluster
def test_stock_clients_and_a_framework_train_and_every_call_agrees(
    build, engine_name, tmp_path, said
):
    def results(completion_messages):
        return [sum(m["content"] == "1.5" for m in messages) for messages in completion_messages]

    keys = {"model_id": save_caller(tmp_path / "model", 0.02), "output_dir": tmp_path / "run"}
    keys |= {"dataset": [{"question": "6 / 4?", "way": way} for way in WAYS], "max_turns": 4}
    keys |= {"prompts_per_iteration": 5, "num_generations": 6, "beta": 0.01, "engine": engine_name}
    algorithm = build(agent=f"{CLIENTS}:solve", rewards=[results], lr=1e-4, **keys)
    engine, learners, sampled, samples = (
        algorithm.env_runner.engine,
        algorithm.learner_group,
        [],
        [],
    )
    generate, receive = engine.generate, learners.receive

    async def watched(ids, *rest):
        reply = await generate(ids, *rest)
        sampled.extend((*ids, *reply.ids[: n + 1]) for n in range(len(reply.ids)))
        return reply

    engine.generate = watched
    learners.receive = lambda own: (
        samples.extend(rank_batch_of(*own).minibatches[0]) or receive(own)
    )
    for result in (algorithm.train(), algorithm.train()):
        assert result[GAP] < 1e-4 < result["grad_norm"]
        assert result["episodes/failed"] == result["prompts/failed"] == 0
    trained = [tuple(one.ids[: at + 1].tolist()) for one in samples for at in one.trained]
    assert sorted(trained) == sorted(sampled)
    assert len(samples) == 60  # Each client's way to send a reply back was recognised.
    groups = [group for iteration in rollouts(tmp_path / "run") for group in iteration]
    used_the_tool = {g["row"] for g in groups for c in g["completions"] if c["reward"] > 0}
    assert len(used_the_tool) == len(WAYS)
    assert sum("The agent sets temperature" in line for line in said()) == 1


@pytest.mark.cluster
def test_an_agent_that_fails_in_any_way_fails_alone_and_leaves_nothing(
    build, agent, tmp_path, said
):
    before = set(psutil.Process().children(recursive=True))
    keys = {"dataset": [{"folder": str(tmp_path)}], "output_dir": tmp_path / "run"}
    keys |= {"prompts_per_iteration": 1, "num_generations": 9, "stall_timeout_s": 20}
    algorithm = build(**agent("moody"), env_timeout_s=3, **keys)
    result = algorithm.train()
    assert (result["episodes/failed"], result["episodes/terminated"]) == (6, 3)
    assert any("The agent, on" in line and "lowest reward" in line for line in said())
    ((group,),) = rollouts(tmp_path / "run")
    assert {c["reward"] for c in group["completions"] if c["ending"] == "failed"} == {0}

    def servers():
        new = set(psutil.Process().children(recursive=True)) - before
        return [p for p in new if p.status() != "zombie" and SERVER in " ".join(p.cmdline())]

    (server,) = (process for process in servers() if process.ppid() == os.getpid())
    left = psutil.wait_procs(server.children(recursive=True), timeout=30)[1]
    assert [process for process in left if process.status() != "zombie"] == []
    assert (tmp_path / "cleaned").exists()
    server.send_signal(signal.SIGKILL)  # It is started again.
    psutil.wait_procs([server], timeout=30)
    assert algorithm.train()["episodes/terminated"] == 9
    started = servers()
    algorithm.stop()
    assert started and not psutil.wait_procs(started, timeout=30)[1]


@pytest.mark.cluster
def test_256_episodes_run_at_once_on_a_runner(build, agent, tmp_path):
    (folder := tmp_path / "present").mkdir()
    keys = {"dataset": [{"folder": str(folder)}], "prompts_per_iteration": 32, "num_generations": 8}
    result = build(**agent("crowd"), **keys, num_env_runners=1).train()
    assert (result["episodes/terminated"], result["prompts/failed"]) == (256, 0)
    assert result[GAP] < 1e-3


@pytest.mark.parametrize(("size", "ending", "turns"), [(1, "turn_limit", 3), (150, "context", 2)])
def test_an_agent_that_a_limit_stops_has_not_failed_and_earns_nothing(
    build, agent, tmp_path, size, ending, turns
):
    rows = [{"size": size, "stops": 0.3}, {"size": 999, "stops": 0}]
    keys = {"dataset": rows, "max_turns": 3, "max_prompt_length": 400, "num_generations": 6}
    result = build(**agent("endless"), output_dir=tmp_path / "run", **keys).train()
    completions = [c for group in rollouts(tmp_path / "run")[0] for c in group["completions"]]
    assert {(c["ending"], c["reward"]) for c in completions} == {("terminated", 1), (ending, 0)}
    assert {len(c["calls"]) for c in completions if c["ending"] == ending} == {turns}
    assert result["prompts/too_long"] > 0


def test_branches_are_evaluated_stored_and_scored_by_the_models_own_words(build, agent, tmp_path):
    def quoted(completions):
        return [float("Not my words" in completion) for completion in completions]

    keys = agent("forking") | {"rewards": [quoted], "eval_dataset": ROWS[:2]}
    algorithm = build(output_dir=tmp_path / "run", **keys)
    for metrics in (algorithm.train(), algorithm.evaluate()):
        assert (metrics["episodes/mean_turns"], metrics["rewards/quoted/mean"]) == (4, 0)
    group = rollouts(tmp_path / "run")[0][0]
    own = group["completions"][0]
    links = [(call["start"], call["follows"], call["reply"]) for call in own["calls"]]
    assert links == [(0, None, 1), (2, 1, 3), (4, 1, 5), (6, None, 9)]
    asked = [m["content"] for m in group["prompt"] + own["messages"] if m["role"] == "user"]
    assert asked[1:] == ["Sure?", "Why?", "Sum up", "Well?"]
    assert sum(call["completion_tokens"] for call in own["calls"]) == own["length"]


def test_an_agent_shows_images(build, agent, vlm_folder, engine_name, tmp_path):
    def address(seed):
        pixels, file = np.random.default_rng(seed).integers(0, 256, (32, 48, 3)), io.BytesIO()
        Image.fromarray(pixels.astype(np.uint8)).save(file, "PNG")
        return f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"

    keys = {"model_id": vlm_folder("qwen2_5_vl"), "engine": engine_name, "beta": 0.01}
    keys |= {"dataset": [{"first": address(1), "second": address(2)}], "max_completion_length": 30}
    result = build(**agent("seeing"), output_dir=tmp_path / "run", **keys).train()
    assert (result["episodes/mean_turns"], result["episodes/failed"]) == (3, 0)
    assert result[GAP] < 2e-3
    group = rollouts(tmp_path / "run")[0][0]
    messages = group["prompt"] + group["completions"][0]["messages"]
    first, second, again = (m["content"][0]["file"] for m in messages if m["role"] == "user")
    assert first != second == again and (tmp_path / "run" / "rollouts" / again).exists()


def test_an_engines_failure_is_not_held_against_the_agent(build, agent):
    algorithm = build(**agent("forking"))
    algorithm.env_runner.engine._step = lambda: 1 / 0
    with pytest.raises(ZeroDivisionError):
        algorithm.train()


@pytest.mark.parametrize("keys", [{}, {"eval_dataset": ROWS * 50}], ids=["training", "evaluation"])
def test_an_agent_that_never_calls_the_endpoint_stops_the_run_at_once(build, agent, keys):
    with pytest.raises(
        InputError, match=r"^The agent, on .* no call has ever reached the endpoint"
    ):
        build(**agent("silent"), num_generations=2, **keys).train()


@pytest.mark.parametrize("name", ["named", "by_keywords", "unnamed"])
def test_only_an_agent_that_does_not_take_base_url_has_its_environment_changed(
    build, agent, monkeypatch, name
):
    monkeypatch.setenv("OPENAI_API_KEY", "the-users-own")
    monkeypatch.setenv("ANTHROPIC_AUTH_TOKEN", "the-users-own")
    monkeypatch.delenv("OPENAI_BASE_URL", raising=False)
    result = build(**agent(name)).train()
    assert (result["reward"], result["episodes/failed"]) == (0 if name == "unnamed" else 3, 0)
    assert os.environ["OPENAI_API_KEY"] == "the-users-own"


def test_an_agent_whose_prompts_never_fit_stops_the_run_soon(build, agent, monkeypatch):
    monkeypatch.setattr("learner.driver.failure_monitor.MAX_AGENTS_TOO_LONG", 4)
    rows = [{"size": 999, "stops": 0}] * 1000
    with pytest.raises(InputError, match="no prompt fits max_prompt_length"):
        build(**agent("endless"), dataset=rows, num_generations=2).train()


def test_check_runs_one_episode_against_a_canned_reply(model_folder, agent):
    def checked(name):
        return "\n".join(findings(KEYS | {"model_id": model_folder, "dataset": ROWS} | agent(name)))

    shown = checked("forking")
    assert " + 1?<|end|>assistant:" in shown
    assert "returned 17.0 and ended as terminated. Replies: 4; paths: 3." in shown
    assert "Warning: The agent, on" in checked("picky")
    with pytest.raises(InputError, match=r'(?s)raised.*return row\["nothing"\]'):
        checked("broken")


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"agent": lambda base_url: 0}, "with base_url needs api_key too"),
        ({"agent": lambda base_url, api_key, task: 0}, "missing a required argument: 'task'"),
        ({"agent": "mine.solve"}, "must have the form"),
        ({"agent": print, "env": "Blackjack-v1"}, "Set env to null"),
    ],
)
def test_an_agent_that_cannot_be_called_is_refused_before_a_model_loads(build, keys, message):
    with pytest.raises(InputError, match=message):
        build(**keys)
