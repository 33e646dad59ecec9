"""Runners, learners and nodes are killed, and the run must end as if none had been."""

import os
import signal
import threading
import time

import psutil
import pytest
import ray
import torch
from ray.cluster_utils import Cluster

from env_runners.engines.base import Engine
from env_runners.runner import GRPOEnvRunner
from learner import GRPO
from learner.driver.faults import Failures
from learner.worker.learner import GRPOLearner
from rewards.base.errors import InputError
from tests.cluster.logical_gpus import CpuGRPO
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
        group = algorithm.env_runner_group  # The first one's replacement may still be loading.
        (runner,) = map(psutil.Process, pids([group._runners[group.working[-1]]]))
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


def slow_to_load(gate):
    class Slow(GRPOEnvRunner):
        def start(self, spec):
            while gate.exists():
                time.sleep(0.05)
            return super().start(spec)

    return Slow


@pytest.mark.parametrize("load_s", [0, pytest.param(60, marks=pytest.mark.thorough)])
def test_iterations_go_on_while_a_runners_replacement_loads(build, tmp_path, load_s):
    gate, keys = tmp_path / "gate", {"prompts_per_iteration": 3, "iterations": 10_000}
    algorithm = build(
        num_env_runners=3, env_runner_cls=slow_to_load(gate), output_dir=tmp_path / "run", **keys
    )
    algorithm.train()
    gate.touch()
    os.kill(runner_pids(algorithm)[1], signal.SIGKILL)
    loaded, runners = time.monotonic() + load_s, algorithm.env_runner_group
    while algorithm.iteration < 6 or time.monotonic() < loaded:
        assert algorithm.train()["recoveries"] == 1
        assert runners.working == [0, 2]
    print(f"{algorithm.iteration - 1} iterations while it loaded")
    gate.unlink()
    while runners.working != [0, 1, 2]:
        algorithm.train()
    assert algorithm.train()["sampling/sampling_logp_difference/max"] < 1e-3
    tasks = [group["task"] for groups in rollouts(tmp_path / "run") for group in groups]
    assert tasks == list(range(3 * algorithm.iteration))


def test_a_job_waits_for_the_gpu_node_that_it_asks_for(no_ray, model_folder, said):
    cluster = Cluster(shutdown_at_exit=False)  # or only the main thread could add a node
    cluster.add_node(num_cpus=0, include_dashboard=False)
    ray.init(address=cluster.address)
    keys = {"model_id": model_folder, "num_learners": 1, "num_gpus_per_learner": 1}

    def autoscale():
        def asked():
            groups = ray.util.placement_group_table().values()
            return [b for g in groups if g["state"] == "PENDING" for b in g["bundles"].values()]

        while not any(bundle.get("GPU") for bundle in asked()):
            time.sleep(0.1)
        cluster.add_node(num_cpus=2, num_gpus=1)
        over.wait()  # A node dies with the thread that started it.

    over = threading.Event()
    try:
        with pytest.raises(InputError, match="and the cluster has 0"):
            tiny_config(startup_timeout_s=1, **keys).build_algo()
        threading.Thread(target=autoscale, daemon=True).start()
        algorithm = CpuGRPO(tiny_config(startup_timeout_s=180, **keys))
        assert any("for nodes to be added" in message for message in said())
        assert GRPO.step(algorithm)["reward"] > 0
        algorithm.stop()
    finally:
        ray.shutdown()
        cluster.shutdown()
        over.set()


def test_failures_of_different_runners_do_not_add_up_but_those_of_one_task_do():
    failures = Failures(limit=2)
    for slot in range(10):
        failures.record(RuntimeError("lost"), [f"runner {slot}", f"task {slot}"])
    failures.record(RuntimeError("lost"), ["runner 10", "task 3"])
    with pytest.raises(RuntimeError, match="Giving up after 3 failures"):
        failures.record(RuntimeError("lost"), ["runner 11", "task 3"])
