"""The IPC transport on real actors and real vLLM, with only the CUDA handle replaced."""

from dataclasses import replace
from unittest import mock

import pytest
import ray
import torch

from learner.core.objective.logprob_gaps import GapError
from learner.driver.weight_sync import WeightSync
from rewards.base.errors import InputError
from tests.cluster.shared_memory_ipc import CHUNK_BYTES, plant, running, take_counts
from tests.folders import save_tiny_model
from tests.runs import tiny_config

pytestmark = pytest.mark.vllm

SHARED = {
    "engine": "vllm",
    "num_gpus_per_learner": 1,
    "num_gpus_per_env_runner": 1,
    "share_gpus": True,
    "lr": 2e-3,  # Each step moves the log-probs, and they take many to saturate.
}
GAP = "sampling/sampling_logp_difference/max"
TRIAL_BYTES = 8192


def start_ray(gpus):
    ray.shutdown()
    ray.init(address="local", num_cpus=2, num_gpus=gpus, include_dashboard=False)


def on(actors, function, *args):
    return ray.get([actor.__ray_call__.remote(function, *args) for actor in actors])


def runners(algorithm):
    return list(algorithm.env_runner_group._runners.values())


def learners(algorithm):
    return algorithm.learner_group._workers


def counts(algorithm):
    """Since they were last taken: each learner's, and each runner's."""
    return on(learners(algorithm), take_counts), on(runners(algorithm), take_counts)


def sizes(algorithm):
    return [4 * torch.Size(shape).numel() for shape in algorithm.learner_group.info.shapes.values()]


def restart_sync(algorithm, transport="auto", shared=True):
    """Makes the next sync a run's first, which spares starting vLLM again."""
    workers = algorithm._workers
    plan = workers._plan
    plan = replace(plan, settings=plan.settings.model_copy(update={"weight_transport": transport}))
    placement = replace(workers.placement, shared=shared)
    workers._weight_sync = WeightSync(plan, placement, workers.runners, workers.failures)
    workers._weight_sync.learners = workers.learners


@pytest.fixture(scope="class")
def started(model_folder):
    start_ray(gpus=1)
    with running(tiny_config(model_id=model_folder, **SHARED)) as algorithm:
        yield algorithm
    ray.shutdown()


class TestOneGpu:
    @pytest.fixture
    def algorithm(self, started):
        started.train()
        counts(started)
        yield started
        on([*runners(started), *learners(started)], plant)
        restart_sync(started)

    def test_by_default_each_weight_is_handed_over_once_and_none_crosses_the_host(self, algorithm):
        assert max(algorithm.train()[GAP] for _ in range(2)) < 1e-3
        (learner,), (runner,) = counts(algorithm)
        assert learner["exported"] == runner["opened"] == 2 * sum(sizes(algorithm))
        assert learner["most at once"] == max(sizes(algorithm)) > CHUNK_BYTES
        assert learner["through the host"] == runner["through the host"] == 0
        assert runner["take_weights"] == learner["never opened"] == 0
        assert runner["take_handles"] < runner["opened"] / 20

    @pytest.mark.parametrize(
        ("side", "fault", "reason"),
        [(runners, "open", "pidfd_getfd"), (learners, "export", "not supported)")],
    )
    def test_where_ipc_is_forbidden_a_run_says_so_once_and_uses_the_object_store(
        self, algorithm, said, side, fault, reason
    ):
        on(side(algorithm), plant, fault)
        restart_sync(algorithm)
        assert max(algorithm.train()[GAP] for _ in range(2)) < 1e-3
        (warning,) = [line for line in said() if "CUDA IPC" in line]
        assert reason in warning
        (learner,), (runner,) = counts(algorithm)
        assert min(learner["through the host"], runner["take_weights"]) >= 2 * sum(sizes(algorithm))
        assert learner["exported"] <= TRIAL_BYTES

        restart_sync(algorithm, "ipc")
        with pytest.raises(InputError, match="CUDA IPC doesn't work here"):
            algorithm.train()

    def test_one_flipped_bit_stops_a_first_sync_and_each_further_try(self, algorithm):
        on(runners(algorithm), plant, "flip")
        restart_sync(algorithm)
        for _ in range(2):
            with pytest.raises(InputError, match=r"corrupted model\.layers\.0\."):
                algorithm.train()
        assert on(runners(algorithm), lambda runner: runner.engine.version) == [None]

    def test_a_probe_stops_a_first_sync_that_arrives_whole_and_is_loaded_wrongly(self, algorithm):
        def negate_after_loading(runner):
            def finish():
                del runner.engine._finish_weights
                missing = runner.engine._finish_weights()
                runner.engine.llm.apply_model(lambda model: model.model.norm.weight.data.neg_())
                return missing

            runner.engine._finish_weights = finish

        on(runners(algorithm), negate_after_loading)
        restart_sync(algorithm)
        iteration = algorithm.train()["training_iteration"]
        with pytest.raises(GapError, match="on runner 1"):
            algorithm.train()
        assert algorithm.iteration == iteration


def test_an_engine_in_the_learners_process_reads_its_tensors_without_a_handle(build):
    algorithm = build(engine="vllm")
    with pytest.raises(InputError, match="share_gpus: true"):
        restart_sync(algorithm, "ipc", shared=False)
    restart_sync(algorithm, "ipc")
    engine, model = algorithm.env_runner.engine, algorithm.learner_group.module().model
    with mock.patch.object(engine, "load_weights", wraps=engine.load_weights) as load:
        algorithm.train()
    given = {t.data_ptr() for call in load.call_args_list for t in call.args[0].values()}
    assert given == {parameter.data_ptr() for parameter in model.parameters()}


@pytest.mark.parametrize(
    "keys", [{"lora_rank": 4}, {"share_gpus": False}, {"engine": "transformers"}], ids=str
)
def test_ipc_is_refused_before_anything_starts_where_it_cannot_apply(model_folder, keys):
    with pytest.raises(InputError, match="weight_transport is ipc, which needs"):
        tiny_config(model_id=model_folder, weight_transport="ipc", **SHARED | keys).settings()


@pytest.mark.thorough
@pytest.mark.parametrize("parallelism", ["ddp", "fsdp"])
def test_each_runner_and_its_replacement_get_experts_from_their_own_learner(
    no_ray, tmp_path, parallelism
):
    start_ray(gpus=2)
    folder = save_tiny_model(tmp_path, "qwen3_moe")
    keys = {"num_learners": 2, "num_env_runners": 2, "parallelism": parallelism}
    with running(tiny_config(model_id=folder, **SHARED | keys)) as algorithm:
        assert algorithm.train()[GAP] < 1e-3
        whole = sum(sizes(algorithm))
        assert [own["opened"] for own in counts(algorithm)[1]] == [TRIAL_BYTES + 2 * whole] * 2

        on(runners(algorithm)[:1], plant, "die")
        algorithm.train()
        assert max(algorithm.train()[GAP] for _ in range(2)) < 1e-3
        theirs, (replacement, _) = counts(algorithm)
        assert algorithm._workers.failures.total == 1
        assert (replacement["opened"] - TRIAL_BYTES) / whole in (2, 3)
        assert [own["never opened"] + own["through the host"] for own in theirs] == [0, 0]


@pytest.mark.thorough
def test_each_tensor_parallel_worker_opens_the_handle_on_its_own_gpu(no_ray, model_folder):
    start_ray(gpus=2)
    keys = {"num_gpus_per_env_runner": 2, "parallelism": "fsdp", "precision": "bf16"}
    with running(tiny_config(model_id=model_folder, **SHARED | keys)) as algorithm:
        assert max(algorithm.train()[GAP] for _ in range(3)) < 0.25
        (one, other), (runner,) = counts(algorithm)
        assert one["exported"] == other["exported"] > 4 * sum(sizes(algorithm)) / 2
        assert one["never opened"] == other["never opened"] == runner["take_weights"] == 0
