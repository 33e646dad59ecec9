"""Long runs, and runs whose driver is killed. COHORT_KILLS sets how many times."""

import gc
import os
import random
import subprocess
import time

import psutil
import pytest
import ray
from safetensors.torch import load_file

from tests.cluster.test_recovery import pids, runner_pids
from tests.runs import assert_equal, cohort, command, lines, rollouts, write_project

pytestmark = pytest.mark.cluster

KILLS = int(os.environ.get("COHORT_KILLS", "3"))


def wait_until(condition, process, every_s=0.0005):
    while not condition():
        assert process.poll() is None
        time.sleep(every_s)


def unfinished(run):
    folders = (run / "checkpoints").glob("*")
    return {folder for folder in folders if not (folder / "checkpoint.json").exists()}


@pytest.mark.timeout(120 * (KILLS + 1))
def test_killed_drivers_resume_to_the_unbroken_runs_weights(
    model_folder, tmp_path, local_ray, monkeypatch
):
    config = write_project(tmp_path, model_folder, iterations=10**6, checkpoint_interval=2)
    monkeypatch.setenv("RAY_ADDRESS", ray.get_runtime_context().gcs_address)
    rng, killed, inside_a_save = random.Random(0), tmp_path / "out", 0
    for kill in range(KILLS):
        with subprocess.Popen(
            command("train", config), stdout=subprocess.PIPE, text=True
        ) as process:
            for _ in range(rng.randrange(1, 6)):
                assert process.stdout.readline().startswith("iteration")
            if kill % 2:
                time.sleep(rng.random() * 0.1)
            else:
                wait_until(lambda old=unfinished(killed): unfinished(killed) - old, process)  # noqa: B008
            process.kill()
        inside_a_save += bool(unfinished(killed))
    assert inside_a_save
    iterations = len(list(killed.glob("rollouts/??????.jsonl"))) + 3
    # Both as commands, since another number of threads would round differently.
    for run in (killed, whole := tmp_path / "unbroken"):
        ended = cohort("train", config, f"iterations={iterations}", f"output_dir={run}")
        assert ended.returncode == 0, ended.stderr

    assert_equal(*(load_file(run / "model" / "model.safetensors") for run in (killed, whole)))
    stored = rollouts(killed)
    for group in (group for groups in stored for group in groups):
        group["trainer_state"]["max_steps"] = iterations  # The killed runs had no end in sight.
    assert stored == rollouts(whole)
    assert [m["training_iteration"] for m in lines(killed / "metrics.jsonl")] == [
        *range(1, iterations + 1)
    ]
    assert not unfinished(killed)


@pytest.mark.thorough
def test_memory_stays_flat_over_500_iterations(build, record_property):
    algorithm = build(
        num_env_runners=1, num_learners=1, max_staleness=1, iterations=500, max_completion_length=2
    )
    processes = [os.getpid(), *runner_pids(algorithm), *pids(algorithm.learner_group._workers)]

    def after(iterations):
        for _ in range(iterations):
            algorithm.train()
        gc.collect()
        # The object store's pages are counted apart from a process's own.
        own = [(info := psutil.Process(pid).memory_info()).rss - info.shared for pid in processes]
        state = ray._private.internal_api.get_state_from_address(
            ray.get_runtime_context().gcs_address
        )
        stored = ray._private.internal_api.get_memory_info_reply(
            state
        ).store_stats.object_store_bytes_used
        return [size / 2**20 for size in (*own, stored)]

    early, late = after(100), after(400)
    record_property("MiB", (early, late))
    print("MiB of driver, runner, learner and object store:", early, late)
    # A version of the weights is 0.5 MiB, so keeping them would add 200.
    assert all(now - then < 15 for then, now in zip(early, late, strict=True))
    assert late[-1] < 5
