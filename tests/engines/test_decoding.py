"""The transformers engine's own parts, against the ones that they replace."""

import asyncio
import copy
import random

import pytest
import torch
from transformers.cache_utils import DynamicLayer

from env_runners.engines import cpu_linear, kv_cache
from env_runners.records import Sampling
from tests.engines.driving import Rig, random_prompts
from tests.folders import save_tiny_model


@pytest.mark.parametrize("seed", range(3))
def test_a_cache_that_grows_in_place_holds_what_a_copying_one_does(seed, monkeypatch):
    monkeypatch.setattr(kv_cache, "SPARE_PLACES", 5)
    rng, plain, rows = random.Random(seed), DynamicLayer(), 6
    plain.update(torch.randn(rows, 2, 7, 4), torch.randn(rows, 2, 7, 3))
    growing = kv_cache.GrowingLayer(plain)
    for _ in range(20):
        width = rng.randint(1, 4)
        new = torch.randn(rows, 2, width, 4), torch.randn(rows, 2, width, 3)
        torch.testing.assert_close(growing.update(*new), plain.update(*new), rtol=0, atol=0)
        if rng.random() < 0.2:
            rows = len(kept := torch.tensor(rng.sample(range(rows), rng.randint(1, rows))))
            growing.reorder_cache(kept)
            plain.reorder_cache(kept)


@pytest.mark.parametrize("rows", [1, 4, 12, 20])
def test_a_decoding_steps_product_is_the_layers_own(rows, cpu_library):
    plain = torch.nn.Sequential(torch.nn.Linear(8, 5), torch.nn.Linear(5, 3, bias=False))
    cpu_linear.install(turned := copy.deepcopy(plain))
    inputs = torch.randn(rows, 4, 8)
    torch.testing.assert_close(turned(inputs), plain(inputs))


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("architecture", ["llama", "gemma3_text", "qwen3_moe"])
def test_a_call_joins_between_steps_and_samples_what_it_would_alone(architecture, seed, tmp_path):
    rig, rng = Rig("transformers", save_tiny_model(tmp_path, architecture)), random.Random(seed)
    rig.send()
    prompts = random_prompts(*(rng.randint(2, 40) for _ in range(6)))
    calls = [(rng.choice(prompts), Sampling(rng.randint(1, 30), 0.8), n) for n in range(90)]
    engine, waits, lengths = rig.engine, [], []

    async def trickle():
        running, left = [], list(calls)
        while left:
            arriving = [left.pop(0) for _ in range(min(len(left), rng.choice([0, 0, 1, 3, 20])))]
            running += (asyncio.create_task(engine.generate(*call)) for call in arriving)
            for _ in range(3):
                await asyncio.sleep(0)
            waits.append(len(engine._queue))
            lengths.extend(batch._viewers.shape[1] for batch in engine._batches if batch.width == 1)
        return await asyncio.gather(*running)

    async def alone():
        return [await engine.generate(*call) for call in calls[::5]]

    for joined, own in zip(asyncio.run(trickle())[::5], asyncio.run(alone()), strict=True):
        assert joined.ids == own.ids
        assert joined.logprobs == pytest.approx(own.logprobs, abs=1e-4)
        assert joined.routes.length == own.routes.length
    assert waits[:3] == [0] * 3
    if architecture != "gemma3_text":  # Its sliding windows keep batches apart.
        assert not any(waits)
        assert max(lengths) <= 2 * (40 + 30)
