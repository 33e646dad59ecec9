import weakref

import pytest

from tests.episodes.test_envs import GAP


def memory_of(worker):
    model = worker.get_model()
    held = {name: weight.untyped_storage() for name, weight in model.named_parameters()}
    held |= {"model": model, "cache": worker.model_runner.kv_caches[0].untyped_storage()}
    return weakref.WeakValueDictionary(held)


@pytest.mark.vllm
def test_stop_frees_the_model_and_the_cache_even_while_another_run_goes_on(build):
    for algorithm in (runs := [build(engine="vllm"), build(engine="vllm")]):
        algorithm.train()
    for algorithm in runs:
        assert algorithm.train()[GAP] < 1e-3
        (alive,) = algorithm.env_runner.engine.llm.collective_rpc(memory_of)
        assert {"model", "cache", "model.norm.weight"} <= set(alive)
        algorithm.stop()
        assert list(alive) == []
