"""An agent's process: its seeds, its clock, what it leaves behind, and what it was refused."""

import asyncio
import threading

import psutil
import pytest

from env_runners.episodes.agents.fork_client import AgentProcesses
from rewards.base.user_code.pickling import serialize
from tests.runs import rollouts

# On a bare client, whose own time is next to nothing.
AGENTS = """
import asyncio, json, os, random, signal, subprocess, sys, threading, time
from pathlib import Path
from random import randrange
from urllib.error import HTTPError
from urllib.request import Request, urlopen

import numpy as np

OURS, NUMPYS = random.Random(0), np.random.default_rng()

def ask(base_url, api_key, text="Hi", path="chat/completions", **more):
    body = json.dumps({"messages": [{"role": "user", "content": text}], **more}).encode()
    return urlopen(Request(f"{base_url}/{path}", body, {"Authorization": f"Bearer {api_key}"}))

def drawing(base_url, api_key, seed=0):
    draws = seed, random.random(), randrange(10**9), np.random.rand(), OURS.random()
    ask(base_url, api_key, " ".join(map(str, [*draws, NUMPYS.random()])))
    return 1

def crowded(row, base_url, api_key):
    os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
    if row["way"] == "itself":
        while time.process_time() < 0.2:
            pass
    else:
        work = "import time\\nwhile time.process_time() < 0.2: pass"
        subprocess.run([sys.executable, "-S", "-c", work])
    ask(base_url, api_key)
    return 1

async def lingering(row, base_url, api_key):
    ask(base_url, api_key)
    if row["way"] == "thread":
        try:
            await asyncio.wait_for(asyncio.to_thread(time.sleep, 999), 0.01)
        except TimeoutError:
            return 1
    async def stubborn():
        while True:
            try:
                await asyncio.sleep(999)
            except asyncio.CancelledError:
                pass
    asyncio.create_task(stubborn())
    await asyncio.sleep(0)
    return 1

def littering(row, base_url, api_key):
    ask(base_url, api_key)
    child = subprocess.Popen(["sleep", "99"], start_new_session=True)
    daemon = subprocess.check_output("setsid sleep 99 >/dev/null & echo $!", shell=True)
    for pid in child.pid, int(daemon):
        Path(row["folder"], str(pid)).touch()
    if row["way"] == "is killed":
        os.kill(os.getpid(), signal.SIGKILL)
    while row["way"] == "starts processes for ever":
        subprocess.run([sys.executable, "-S", "-c", "pass"])
    time.sleep(99 * (row["way"] == "hangs"))
    return 1

def swallowing(base_url, api_key):
    refused = [
        {"logit_bias": {"1": 1}},
        {"path": "embeddings"},
        {"api_key": "another"},
        {"text": "x" * 9999},
        {"audio": {}},
    ]
    for options in refused:
        try:
            ask(**{"base_url": base_url, "api_key": api_key} | options)
        except HTTPError:
            pass
    ask(base_url, api_key)
    return 0
"""


def ways(*names, **columns):
    rows = [{"way": name, **columns} for name in names]
    return {"dataset": rows, "prompts_per_iteration": len(rows)}


def test_a_groups_agents_draw_one_problem_and_the_next_groups_another(build, agent, tmp_path):
    build(**agent("drawing"), dataset=None, output_dir=tmp_path / "run").train()
    problems = []
    for group in rollouts(tmp_path / "run")[0]:
        # A completion has a prompt of its own only if that isn't the group's.
        (asked,) = {c.get("prompt", group["prompt"])[0]["content"] for c in group["completions"]}
        problems.append(asked.split())
    assert len({*problems[0], *problems[1]}) == 12


@pytest.mark.cluster
def test_waiting_for_a_core_is_not_held_against_an_agent(build, agent):
    keys = ways("itself", "in a subprocess") | {"num_generations": 8, "env_timeout_s": 1}
    result = build(**agent("crowded"), **keys).train()
    assert (result["episodes/failed"], result["reward"]) == (0, 1)


@pytest.mark.cluster
def test_an_agent_that_returns_while_a_thread_or_task_hangs_has_its_reward(build, agent):
    keys = ways("thread", "task") | {"num_generations": 2, "env_timeout_s": 1}
    result = build(**agent("lingering"), **keys).train()
    assert (result["episodes/failed"], result["reward"]) == (0, 1)


@pytest.mark.cluster
def test_processes_in_sessions_of_their_own_end_with_the_episode(build, agent, tmp_path):
    (folder := tmp_path / "pids").mkdir()
    keys = ways("returns", "is killed", "hangs", "starts processes for ever", folder=str(folder))
    result = build(**agent("littering"), **keys, num_generations=2, env_timeout_s=1).train()
    pids = [int(file.name) for file in folder.iterdir()]
    assert len(pids) == 16 and not any(map(psutil.pid_exists, pids))
    assert result["episodes/terminated"] == 2


def test_the_run_shows_each_refusal_that_an_agent_caught(build, agent, said):
    build(**agent("swallowing"), max_prompt_length=99).train()
    reasons = "logit_bias isn't", "no POST /v1/embeddings", "Use the api_key", "99 tokens"
    for reason in (*reasons, "audio isn't"):
        assert sum(reason in line for line in said()) == 1


def test_a_server_counts_as_ended_while_its_exit_status_is_still_being_read():
    reading, release = threading.Event(), threading.Event()

    async def ended():
        processes = AgentProcesses(serialize(len, "agent"))
        server, read_status = processes._process, processes._process._try_wait
        server._try_wait = lambda flags: (reading.set(), release.wait(), read_status(flags))[-1]
        server.kill()
        await asyncio.to_thread(reading.wait)
        try:
            return processes.ended
        finally:
            release.set()

    assert asyncio.run(ended())
