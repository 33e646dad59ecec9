"""Syncs between actors: what moves, who calls whom, and a runner that dies in the middle."""

from collections import Counter
from functools import partial

import pytest
import torch

from benchmarks.delta_sync import Watched
from env_runners.models.introspection import stored_tensors
from env_runners.weight_sync.chunks import chunked
from learner.driver.runner_group import GRPORunnerGroup
from learner.worker import runner_fanout, weight_streaming
from learner.worker.learner import GRPOLearner
from tests.runs import ROWS, assert_equal, tiny_config

pytestmark = pytest.mark.cluster


class SmallChunks(GRPOLearner):
    def build(self):
        weight_streaming.chunked, runner_fanout.CHUNK_BYTES = partial(chunked, limit=9000), 500
        super().build()


class Transparent(Watched):
    def weights(self):
        return {name: one.detach() for name, one in stored_tensors(self.engine.model).items()}


@pytest.mark.parametrize("learners", [0, pytest.param(2, marks=pytest.mark.thorough)])
def test_changes_give_a_full_syncs_weights_also_after_a_runner_dies_in_the_middle_of_one(
    local_ray, model_folder, request, monkeypatch, learners
):
    for module, name in ((weight_streaming, "chunked"), (runner_fanout, "CHUNK_BYTES")):
        monkeypatch.setattr(module, name, getattr(module, name))  # to be put back
    keys = {"num_env_runners": 2, "num_learners": learners, "learner_class": SmallChunks}
    keys |= {"precision": "bf16", "lr": 2e-6, "parallelism": "fsdp" if learners else "auto"}
    config = tiny_config(model_id=model_folder, **keys).env_runners(env_runner_cls=Transparent)
    request.addfinalizer((algorithm := config.build_algo()).stop)
    runners, group = algorithm.env_runner_group, algorithm.learner_group

    def ask(method):
        return [*runners.call(method, dict.fromkeys(runners.working, ())).values()]

    def shares():
        select = weight_streaming.weights_in(torch.bfloat16, disk_names=False)
        whole = {n: t.bfloat16() for c in group.fetch(group.stream(select)) for n, t in c.items()}
        for held in ask(Transparent.weights):
            assert_equal(held, whole)
        return [moved / full for moved in ask(Watched.bytes_moved)]

    full, (start, _) = ask(Watched.bytes_moved)[0], ask(Transparent.weights)
    calls, call = Counter(), GRPORunnerGroup.call
    with monkeypatch.context() as patch:
        patch.setattr(
            GRPORunnerGroup, "call", lambda *args: calls.update([*args[2]]) or call(*args)
        )
        algorithm._driver.workers.send_weights(0)
    assert not calls  # The first learner makes them.
    for _ in range(2):
        algorithm.train()
        assert max(shares()) < 0.2
    assert any((one != start[name]).any() for name, one in ask(Transparent.weights)[0].items())

    runners.foreach_env_runner(lambda own: setattr(own, "dies", own.worker_index == 2))
    algorithm.train()
    assert runners.working == [0] and max(shares()) < 0.2
    algorithm._driver.workers.supervise()
    algorithm._driver.workers._await_runners()
    algorithm._driver.workers.send_weights(algorithm.iteration, [1])
    assert shares()[1] == pytest.approx(1, abs=0.01)
    assert algorithm.train()["recoveries"] == 1
    assert len(last := shares()) == 2 and max(last) < 0.2


def test_runner_actors_tokenise_the_prompts_and_the_same_rows_are_too_long(build, monkeypatch):
    from learner.data.task_stream import TaskSource

    rows = [row | {"question": "Why? " * (1 + 30 * (n % 2)) + str(n)} for n, row in enumerate(ROWS)]
    keys = {"dataset": rows, "max_prompt_length": 40, "prompts_per_iteration": 7}
    expected, algorithm = build(**keys).train(), build(**keys, num_env_runners=1)
    monkeypatch.delattr(TaskSource, "prompt_length")
    result = algorithm.train()
    assert result["prompts/too_long"] == expected["prompts/too_long"] > 0
    assert result["reward"] == expected["reward"]
