"""The transformers engine's own parts, against the ones that they replace."""

import copy
import random

import pytest
import torch
from transformers.cache_utils import DynamicLayer

from env_runners.engines import cpu_linear, kv_cache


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
