"""The NCCL transport's protocol on real vLLM runners, with TCP in place of NCCL itself."""

from unittest import mock

import pytest

from env_runners.engines.base import Engine
from env_runners.engines.vllm_engine import VllmEngine
from env_runners.runner import GRPOEnvRunner
from env_runners.weight_sync import nccl
from learner.worker.learner import GRPOLearner
from tests.runs import tiny_config


class OverTcp:
    def __init__(self, group, rank, device):
        from vllm.distributed.utils import StatelessProcessGroup

        self.group = StatelessProcessGroup.create(group.host, group.port, rank, group.size)

    def broadcast(self, tensor, src):
        tensor.copy_(self.group.broadcast_obj(tensor, src))


class Receiver(GRPOEnvRunner):
    def on_engine(self, method, *args):
        if method is VllmEngine.join:
            self.rank, nccl.connect = args[1], OverTcp
        if method is Engine.take_weights:
            self.got = getattr(self, "got", set()) | {type(args[0])}
        super().on_engine(method, *args)


class Host(GRPOLearner):
    def host(self, size):
        nccl.connect = OverTcp
        return super().host(size)


@pytest.mark.vllm
@pytest.mark.parametrize(
    ("runners", "lora_rank"), [pytest.param(2, None, marks=pytest.mark.thorough), (1, 4)]
)
def test_each_runner_gets_its_own_rank_and_the_new_weights(
    local_ray, model_folder, request, runners, lora_rank
):
    from learner.plan import placement

    def without_the_need_for_gpus(settings, *rest):
        return check(settings.model_copy(update={"weight_transport": "object_store"}), *rest)

    check = placement._refuse_conflicts
    keys = {
        "engine": "vllm",
        "weight_transport": "nccl",
        "num_env_runners": runners,
        "lora_rank": lora_rank,
        "num_learners": 1,
        "lr": 0.03,
    }
    with mock.patch.object(placement, "_refuse_conflicts", without_the_need_for_gpus):
        config = tiny_config(model_id=model_folder, learner_class=Host, **keys)
        algorithm = config.env_runners(env_runner_cls=Receiver).build_algo()
    request.addfinalizer(algorithm.stop)
    assert max(algorithm.train()["sampling/sampling_logp_difference/max"] for _ in range(3)) < 1e-3
    assert (
        algorithm.env_runner_group.foreach_env_runner(lambda runner: runner.rank)
        == [1, 2][:runners]
    )
    assert algorithm.env_runner_group.foreach_env_runner(lambda runner: runner.got)[0] == {
        nccl.Announcement
    }
