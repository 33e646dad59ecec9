"""Drivers, runners and learners are killed at random. COHORT_KILLS sets how many times."""

import os
import random
import signal
import subprocess
import time
from collections import Counter

import pytest
import ray
from safetensors.torch import load_file

from tests.cluster.test_soak import KILLS, unfinished, wait_until
from tests.runs import assert_equal, command, lines, rollouts, write_project

pytestmark = [pytest.mark.cluster, pytest.mark.thorough]

# A group alone in its engine's batch is sampled alike to the last bit, wherever and whenever.
KEYS = {"max_groups_per_env_runner": 1, "num_env_runners": 2, "num_learners": 2, "lr": 1e-4}
KEYS |= {"parallelism": "fsdp", "checkpoint_interval": 2, "max_failures": 1000}
CLASSES = {"runner": "GRPOEnvRunner", "learner": "_WrappedExecutable"}


def pids(kind):
    actors = ray._private.state.actors(actor_state_name="ALIVE").values()
    return sorted(actor["Pid"] for actor in actors if CLASSES[kind] in actor["ActorClassName"])


@pytest.mark.timeout(120 * (KILLS + 2))
def test_no_kill_loses_or_repeats_a_task(model_folder, tmp_path, local_ray, monkeypatch):
    monkeypatch.setenv("RAY_ADDRESS", ray.get_runtime_context().gcs_address)
    config, run = write_project(tmp_path, model_folder, iterations=10**6, **KEYS), tmp_path / "out"
    rng, log, done = random.Random(0), tmp_path / "log", Counter()

    def start(*keys):
        with log.open("a") as file:
            return subprocess.Popen(command("train", config, *keys), stdout=file, stderr=file)

    def iterations():
        return log.read_text().count("  reward ")

    kinds = ["driver", "learner", "runner", *rng.choices(["driver", *CLASSES], [3, 10, 7], k=KILLS)]
    driver = start()
    try:
        for kind in kinds[:KILLS]:
            goal = iterations() + rng.randrange(1, 4)
            wait_until(lambda goal=goal: iterations() >= goal, driver, every_s=0.05)
            victim = driver.pid if kind == "driver" else rng.choice(pids(kind))
            if in_a_save := rng.random() < 0.5:
                wait_until(lambda old=unfinished(run): unfinished(run) - old, driver)  # noqa: B008
            else:
                time.sleep(rng.random() * 0.3)
            os.kill(victim, signal.SIGKILL)
            done[kind, "in a save" if in_a_save else "at any time"] += 1
            if kind == "driver":
                driver.wait()
                driver = start()
            else:
                wait_until(lambda k=kind, v=victim: v not in pids(k), driver, every_s=0.05)
        goal = iterations() + 3
        wait_until(lambda: iterations() >= goal, driver, every_s=0.05)
        driver.terminate()
        assert driver.wait() == 128 + signal.SIGTERM
    finally:
        driver.kill()

    length = len(metrics := lines(run / "metrics.jsonl"))
    print(f"{length} iterations, and kills: {dict(done)}")
    assert [line["training_iteration"] for line in metrics] == [*range(1, length + 1)]
    assert [g["task"] for groups in rollouts(run) for g in groups] == [*range(2 * length)]
    assert not unfinished(run)
    for folder in (run, whole := tmp_path / "unbroken"):
        assert start(f"iterations={length + 1}", f"output_dir={folder}").wait() == 0
    assert rollouts(run) == rollouts(whole)
    assert_equal(*(load_file(folder / "model" / "model.safetensors") for folder in (run, whole)))
