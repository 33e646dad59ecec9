"""Runners, learners and nodes are killed, and the run must end as if none had been."""

import os
import signal

import psutil
import pytest
import ray
import torch
from ray.cluster_utils import Cluster

from env_runners.engines.base import Engine
from learner.worker.learner import GRPOLearner
from tests.runs import lines, reward_function, rollouts, tiny_config, weights

pytestmark = pytest.mark.cluster

ITERATIONS = 9


def pids(handles):
    return ray.get([handle.__ray_call__.remote(lambda _: os.getpid()) for handle in handles])


def runner_pids(algorithm):
    return pids(algorithm.env_runner_group._runners.values())


def history(run):
    """Which prompts were trained on, what was sampled for them, and by which weights."""
    return [
        [(g["task"], [(c["messages"], c["versions"]) for c in g["completions"]]) for g in groups]
        for groups in rollouts(run)
    ]


def trapped(trap):
    """A reward that, when it finds `trap`, sends the signal named there to its own runner."""
    score = reward_function()

    def low_ids(completion_ids):
        try:
            sprung = trap.rename(trap.with_suffix(".sprung"))
        except FileNotFoundError:
            pass
        else:
            os.kill(os.getppid(), int(sprung.read_text()))
        return score(completion_ids)

    return low_ids


@pytest.fixture
def two_nodes(no_ray):
    cluster = Cluster()
    cluster.add_node(num_cpus=1, include_dashboard=False)
    worker = cluster.add_node(num_cpus=1)
    ray.init(address=cluster.address)
    yield cluster, worker
    ray.shutdown()
    cluster.shutdown()


@pytest.mark.parametrize(
    "scale",
    [
        pytest.param({"num_learners": 1}, marks=pytest.mark.thorough),
        {"num_learners": 2, "parallelism": "fsdp"},
    ],
    ids=["one_learner", "fsdp"],
)
def test_a_run_survives_every_kind_of_death(two_nodes, model_folder, tmp_path, scale):
    cluster, worker = two_nodes
    trap = tmp_path / "trap"
    keys = {
        "model_id": model_folder,
        "rewards": [trapped(trap)],
        "iterations": ITERATIONS,
        "lr": 3e-3,
    }
    unbroken = tiny_config(output_dir=tmp_path / "unbroken", **keys).build_algo()
    while not unbroken.train()["done"]:
        pass
    expected = weights(unbroken)
    unbroken.stop()

    run = tmp_path / "run"
    config = tiny_config(output_dir=run, checkpoint_interval=2, num_env_runners=2, **keys, **scale)
    config.placement_strategy = "SPREAD"
    algorithm = config.build_algo()

    def kill_an_idle_runner():
        runner = psutil.Process(runner_pids(algorithm)[0])
        children = runner.children(recursive=True)
        runner.kill()
        assert children
        _, alive = psutil.wait_procs(children, timeout=10)
        assert all(child.status() == psutil.STATUS_ZOMBIE for child in alive)

    mishaps = {
        1: lambda: trap.write_text(str(int(signal.SIGKILL))),
        2: kill_an_idle_runner,
        3: lambda: os.kill(pids(algorithm.learner_group._workers)[-1], signal.SIGKILL),
        7: lambda: cluster.remove_node(worker, allow_graceful=False),
    }
    try:
        while not (result := algorithm.train())["done"]:
            mishaps.pop(result["training_iteration"], lambda: None)()
        assert not mishaps
        assert result["recoveries"] >= 4
        # Other batches round differently, and Adam magnifies that where a gradient is near zero.
        torch.testing.assert_close(weights(algorithm), expected, rtol=0, atol=1e-3)
    finally:
        algorithm.stop()
    assert history(run) == history(tmp_path / "unbroken")
    metrics = lines(run / "metrics.jsonl")
    assert [line["training_iteration"] for line in metrics] == list(range(1, ITERATIONS + 1))
    assert max(line["sampling/sampling_logp_difference/max"] for line in metrics) < 1e-3


def test_a_hung_runner_is_replaced_but_a_slow_one_is_not_and_tries_are_bounded(build, tmp_path):
    import time

    trap, slow = tmp_path / "trap", tmp_path / "slow"
    score = trapped(trap)

    def low_ids(completion_ids):
        time.sleep(1.0 * slow.exists())
        return score(completion_ids)

    keys = {"stall_timeout_s": 4, "max_failures": 1, "prompts_per_iteration": 6}
    algorithm = build(rewards=[low_ids], num_env_runners=1, **keys)
    slow.touch()
    result = algorithm.train()
    assert result["timing/sampling"] > 4
    assert result["recoveries"] == 0

    slow.unlink()
    (hung,) = map(psutil.Process, runner_pids(algorithm))
    trap.write_text(str(int(signal.SIGSTOP)))
    assert algorithm.train()["recoveries"] == 1
    assert not psutil.wait_procs([hung], timeout=30)[1]

    # A runner that answers, but whose engine has stopped, and then another.
    algorithm.env_runner_group.on_engines([0], Engine.sleep)
    algorithm._workers.failures.record(RuntimeError("an earlier failure"))
    with pytest.raises(RuntimeError, match=r"max_failures is 1.*made no progress for 4 s"):
        algorithm.train()


def test_a_learner_actor_that_nothing_fits_names_the_keys_to_lower(build):
    class Greedy(GRPOLearner):
        def compute_loss_for_module(self, **kwargs):
            return torch.empty(1 << 50)

    with pytest.raises(MemoryError, match="Lower max_prompt_length or max_completion_length"):
        build(learner_class=Greedy, num_learners=1).train()


def test_a_librarys_value_error_on_a_runner_is_survived_and_its_traceback_logged(build, caplog):
    algorithm = build(num_env_runners=1)
    algorithm.env_runner_group.foreach_env_runner(
        lambda runner: setattr(runner.engine, "_step", lambda: int("bug"))
    )
    assert algorithm.train()["recoveries"] == 1
    assert "in _advance" in caplog.text
