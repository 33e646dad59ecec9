import os
from functools import partial

import pytest
import ray
import torch
from ray import tune
from ray._common.utils import get_system_memory

from learner.driver import cluster, usable_gpus
from learner.plan.memory_budget import CONTEXT, GpuInfo, budget
from learner.plan.memory_estimate import GIB
from learner.plan.placement import place
from learner.plan.plan import Plan
from learner.settings.validation import Settings
from scripts.fit_page import workload
from tests.cluster.logical_gpus import CpuGRPO
from tests.folders import save_tiny_model
from tests.runs import tiny_config

AUTO = {"num_gpus_per_learner": "auto", "num_gpus_per_env_runner": "auto", "iterations": 1}
BIG = {"prompts_per_iteration": 256, "precision": "bf16"}
EIGHT = {"num_learners": 4, "num_env_runners": 2, "num_gpus_per_env_runner": 2}


def start_ray(gpus):
    ray.init(address="local", num_cpus=4, num_gpus=gpus, include_dashboard=False)


def assert_disjoint(result):
    visible = result["runner_gpus"] + result["learner_gpus"]
    assert [len(gpus) for gpus in visible] == [2, 2, 1, 1, 1, 1]
    assert len({gpu for gpus in visible for gpu in gpus}) == 8


@pytest.mark.cluster
@pytest.mark.thorough
def test_four_learners_and_two_wide_runners_get_disjoint_gpus(no_ray, model_folder):
    start_ray(gpus=8)
    config = tiny_config(model_id=model_folder, total_gpus=8, **AUTO | EIGHT)
    algorithm = CpuGRPO(config)
    try:
        assert ray.available_resources().get("GPU", 0) == 0
        assert_disjoint(algorithm.train())
    finally:
        algorithm.stop()


@pytest.mark.cluster
@pytest.mark.thorough
def test_a_trials_learners_and_wide_runners_get_disjoint_gpus(no_ray, model_folder, tmp_path):
    start_ray(gpus=8)
    config = tiny_config(model_id=model_folder, total_gpus=8, **AUTO | EIGHT)
    run = tune.RunConfig(storage_path=str(tmp_path), verbose=0)
    (trial,) = tune.Tuner(CpuGRPO, param_space=config, run_config=run).fit()
    assert_disjoint(trial.metrics)


@pytest.mark.cluster
@pytest.mark.parametrize(
    ("gpus", "keys"), [(1, {}), pytest.param(2, {"num_learners": 2}, marks=pytest.mark.thorough)]
)
def test_each_gpu_holds_an_engine_and_a_learner_in_turn(
    no_ray, model_folder, monkeypatch, gpus, keys
):
    start_ray(gpus)
    config, gpu = tiny_config(model_id=model_folder, **AUTO | keys), GpuInfo(22 * GIB)
    work = Plan.of(config.settings()).workload
    planned = budget(work, place(work.settings, cluster.nodes()), gpu, gpu)
    free = planned.learner.peak(planned.max_tokens) + CONTEXT  # which leaves nothing to spare
    monkeypatch.setattr(cluster.Reservation, "gpu_infos", lambda _: (gpu, gpu))
    monkeypatch.setattr(cluster.Reservation, "free_memory", lambda _: free)
    algorithm = CpuGRPO(config)
    try:
        result = algorithm.train()
        calls = algorithm.env_runner_group.foreach_env_runner(lambda runner: runner.calls)
        tokens = algorithm.learner_group.foreach_learner(lambda own: own.spec.max_tokens)
    finally:
        algorithm.stop()
    expected = [[str(gpu)] for gpu in range(gpus)]
    assert sorted(result["runner_gpus"]) == sorted(result["learner_gpus"]) == expected
    assert calls == [["start", "sleep", "weights 0", "sleep", "weights 1"]] * gpus
    assert max(answer.get() for answer in tokens) < planned.max_tokens


@pytest.mark.cluster
def test_the_fullest_shared_gpu_and_its_host_are_found(no_ray):
    def pretend():
        def visible():
            return os.environ["CUDA_VISIBLE_DEVICES"].split(",")

        torch.cuda.device_count = lambda: len(visible())
        torch.cuda.mem_get_info = lambda gpu: (100 - int(visible()[gpu]), 100)

    hook = {"worker_process_setup_hook": pretend}
    ray.init(address="local", num_cpus=2, num_gpus=2, include_dashboard=False, runtime_env=hook)
    assert cluster.own_host() == (get_system_memory(), 2)
    wide = place(Settings(num_gpus_per_env_runner=2), cluster.nodes())
    assert cluster.Reservation(wide, None, "PACK", 60).free_memory() == 99


@pytest.mark.cluster
@pytest.mark.thorough
def test_a_wide_runner_shares_its_learners_gpus_and_so_does_its_replacement(
    no_ray, model_folder, said
):
    start_ray(gpus=5)
    keys = {"num_gpus_per_env_runner": 2, "share_gpus": True}
    algorithm = CpuGRPO(tiny_config(model_id=model_folder, **AUTO | keys | {"iterations": 9}))
    try:
        results = [algorithm.train()]
        ray.kill(algorithm.env_runner_group._runners[0])
        results.append(algorithm.train())
    finally:
        algorithm.stop()
    for result in results:
        (runners,), learners = result["runner_gpus"], result["learner_gpus"]
        assert [[gpu] for gpu in sorted(runners)] == sorted(learners)
        assert len(set(runners)) == 2
    assert any(line.startswith("3 of the cluster's 5 GPUs sit idle") for line in said())


@pytest.mark.cluster
def test_only_a_ray_that_cohort_starts_is_filled_by_default(no_ray, model_folder, monkeypatch):
    big = workload("8B")
    monkeypatch.setattr(
        Plan, "workload", property(lambda plan: big._replace(settings=plan.settings))
    )

    def config(**keys):
        return tiny_config(model_id=model_folder, engine="auto", **AUTO | BIG | keys)

    def taken(**keys):
        return usable_gpus.of_run(config(**keys), Plan.of(config(**keys).settings()), None).gpus

    def reserved(**keys):
        return CpuGRPO.default_resource_request(config(**keys)).required_resources["GPU"]

    monkeypatch.setattr(ray, "init", partial(ray.init, num_cpus=8, num_gpus=8))
    cluster.connect()
    assert (taken(), taken(total_gpus=4), reserved(), reserved(total_gpus=4)) == (8, 4, 2, 4)
    ray.shutdown()
    start_ray(gpus=8)
    assert (taken(), taken(total_gpus="all")) == (2, 8)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("gpus", "keys"),
    [
        (1, {}),
        (1, {"engine": "transformers"}),
        (1, {"lora_rank": 8, "beta": 0.1}),
        (1, {"offload_optimizer": True}),
        (1, {"num_learners": 0}),
        (1, {"lora_rank": 8, "load_in_4bit": True}),
        (1, {"optim": "adamw_8bit"}),
        (2, {"num_gpus_per_env_runner": 2, "share_gpus": True}),
        (2, {"max_staleness": 1}),
        (2, {"weight_transport": "nccl"}),
        (2, {"num_learners": 2, "parallelism": "ddp"}),
        (2, {"num_learners": 2, "parallelism": "fsdp", "offload_optimizer": True}),
        (3, {"num_gpus_per_env_runner": 2}),
        (
            4,
            {
                "num_env_runners": 2,
                "num_learners": 2,
                "parallelism": "fsdp",
                "weight_transport": "nccl",
            },
        ),
    ],
    ids=str,
)
def test_on_real_gpus_reward_rises_and_sampler_and_learner_agree(no_ray, tmp_path, gpus, keys):
    assert torch.cuda.is_available()
    if torch.cuda.device_count() < gpus:
        pytest.skip(f"needs {gpus} GPUs")
    start_ray(gpus)
    folder = save_tiny_model(tmp_path / "model", head_dim=64, tie_word_embeddings=True)
    own = {
        "engine": "vllm",
        "precision": "bf16",
        "lr": 1e-2,
        "num_generations": 16,
        "iterations": 20,
    }
    algorithm = tiny_config(
        model_id=folder, output_dir=tmp_path / "run", **AUTO | own | keys
    ).build_algo()
    try:
        results = [algorithm.train() for _ in range(20)]
    finally:
        algorithm.stop()
    assert max(result.get("sampling/fresh_logp_difference/mean", 0) for result in results) < 0.1
    assert results[-1]["reward"] > results[0]["reward"] + 0.1
    assert (tmp_path / "run" / "model" / "config.json").exists()
