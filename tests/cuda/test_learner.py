"""Whole updates by the real Learner, on tensors that have a device and a size but no values."""

import gc
from contextlib import nullcontext
from dataclasses import replace
from unittest import mock

import numpy as np
import pytest
import torch

from env_runners.models.expert_routing import Routes
from env_runners.models.loading import ModelSpec
from env_runners.weight_sync.chunks import chunked
from learner.core.forward import flex_attention
from learner.core.parallel.data_parallel import local
from learner.core.update import RankBatch
from learner.models import tensor_streams
from learner.settings.validation import Settings
from learner.worker.learner import GRPOLearner
from tests import tiny
from tests.cuda.learners import learner_on_gpu

pytestmark = pytest.mark.fake_gpu

ADAPTER = {"r": 8, "target_modules": ["q_proj", "up_proj"]}


def tiny_learner(keys=None, lora=None, four_bit=False, architecture="qwen3", **planned):
    model = ModelSpec("", "bf16", lora=lora, four_bit=four_bit)
    return learner_on_gpu(
        tiny.tiny_model(architecture).config, Settings(**keys or {}), model, **planned
    )


def work(longest):
    """Two steps, so that old log-probs are computed too."""
    samples = [
        replace(s, routes=Routes([np.zeros((len(s.inputs), 2, 2), np.uint8)]))
        for s in tiny.random_samples(longest, groups=2, longest=longest)
    ]
    return RankBatch([samples[:4], samples[4:]], [1e-3, 1e-3])


def _reading_the_loss(learner, batch, train=GRPOLearner._train):
    likelihoods, loss = train(learner, batch)
    return likelihoods, loss * loss.item()


def _leaving_a_column(learner, batch, place=GRPOLearner._place):
    return {**place(learner, batch), "advantages": batch["advantages"]}


FAULTS = {
    None: nullcontext,
    "wait": lambda: mock.patch.object(GRPOLearner, "_train", _reading_the_loss),
    "device": lambda: mock.patch.object(GRPOLearner, "_place", _leaving_a_column),
    "one block": lambda: mock.patch.object(flex_attention, "MIN_BLOCKS", 1),
}


def waits_of_later_updates(fault=None, **options):
    """The first one compiles, and the others may not."""
    with FAULTS[fault](), tiny_learner(max_tokens=400, **options) as (gpu, learner):
        learner.update(work(100))
        waits = []
        with torch.compiler.set_stance("fail_on_recompile"):
            for longest in (12, 200):
                before = gpu.waits
                learner.update(work(longest))
                waits.append(gpu.waits - before)
    return waits


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"keys": {"beta": 0.1}, "lora": ADAPTER, "four_bit": True, "recomputes": True},
        {
            "architecture": "qwen3_5_moe_text",
            "lora": ADAPTER | {"target_parameters": ["gate_up_proj", "down_proj"]},
        },
    ],
)
def test_a_step_waits_for_the_gpu_once_and_no_tree_recompiles(on_fake_gpu, options):
    assert on_fake_gpu(waits_of_later_updates, **options) == [2, 2]


def test_a_wait_inside_a_step_is_seen(on_fake_gpu):
    assert min(on_fake_gpu(waits_of_later_updates, "wait")) > 2


@pytest.mark.parametrize(
    ("fault", "message"), [("device", "two devices, cuda:0 and cpu"), ("one block", "recompile")]
)
def test_a_tensor_left_on_the_host_and_a_recompilation_are_seen(on_fake_gpu, fault, message):
    with pytest.raises(RuntimeError, match=message):
        on_fake_gpu(waits_of_later_updates, fault)


def bytes_between_updates(fetching=False, **options):
    """What is held, and the most that a checkpoint and a model folder add to that."""
    with tiny_learner(**options) as (gpu, learner):
        learner.load_state(next(chunked(learner.state())), first=True)
        held = gpu.peak = gpu.used
        if fetching:  # as saving would, if it read Adam's state where a step does
            learner.optimizer.onload()
        stored = dict(learner.state())
        stored |= tensor_streams.merged(learner.own_module.model, learner.ranks)
        assert all(tensor.is_cpu for tensor in stored.values())
        return held, gpu.peak - held


def test_offloaded_state_stays_off_the_card_even_while_it_is_saved(on_fake_gpu):
    weights = 4 * sum(p.numel() for p in tiny.tiny_model("qwen3").parameters())
    kept, offloaded = (on_fake_gpu(bytes_between_updates, offloads=o) for o in (False, True))
    assert kept == (pytest.approx(3 * weights, rel=0.03), 0)
    assert offloaded == (pytest.approx(weights, rel=0.03), 0)
    assert on_fake_gpu(bytes_between_updates, fetching=True, offloads=True)[1] >= 2 * weights


def costs_of_offloading(**options):
    """Of a later update: waits and pinned allocations. Then other bytes than weights on the GPU."""
    one_step = RankBatch(work(12).minibatches[:1], [1e-3])
    with tiny_learner(max_tokens=400, offloads=True, **options) as (gpu, learner):
        learner.update(one_step)
        waits, allocations = gpu.waits, gpu.runtime.allocations
        with torch.compiler.set_stance("fail_on_recompile"):
            learner.update(one_step)
        model = learner.own_module.model
        staying = [*map(local, tensor_streams.trained(model).values()), *model.buffers()]
        gc.collect()
        extra = gpu.used - sum(-(-tensor.nbytes // 512) * 512 for tensor in staying)
        return gpu.waits - waits, gpu.runtime.allocations - allocations, extra


@pytest.mark.parametrize(
    "options",
    [
        {"lora": ADAPTER, "four_bit": True, "offloads_frozen": True},
        {"keys": {"optim": "adamw_8bit"}, "ranks": 2},
    ],
    ids=["4-bit base", "8-bit shards"],
)
def test_offloading_waits_once_an_update_pins_nothing_new_and_frees_the_gpu(on_fake_gpu, options):
    waits, allocations, left = on_fake_gpu(costs_of_offloading, **options)
    assert (waits, allocations) == (1 + 1, 0)  # The step has a wait of its own.
    assert left <= 2048  # bitsandbytes' tables of 256 values stay.
