"""Whole updates by the real Learner, on tensors that have a device and a size but no values."""

import gc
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


def tiny_config(architecture="qwen3"):
    """Each layer costs seconds of fake dispatch, so there is one of each kind."""
    layers = {} if "layer_types" in tiny.ARCHITECTURES[architecture] else {"num_hidden_layers": 1}
    return tiny.tiny_model(architecture, **layers).config


def tiny_learner(keys=None, lora=None, four_bit=False, architecture="qwen3", **planned):
    model = ModelSpec("", "bf16", lora=lora, four_bit=four_bit)
    # Inductor's decompositions would only multiply the operations, and change no wait.
    config, settings = tiny_config(architecture), Settings(**keys or {})
    return learner_on_gpu(config, settings, model, backend="aot_eager", **planned)


def work(longest):
    """Two steps, so that old log-probs are computed too."""
    samples = [
        replace(s, routes=Routes([np.zeros((len(s.inputs), 2, 2), np.uint8)]))
        for s in tiny.random_samples(longest, groups=2, size=2, longest=longest)
    ]
    return RankBatch([samples[:2], samples[2:]], [1e-3, 1e-3])


def _reading_the_loss(learner, batch, train=GRPOLearner._train):
    likelihoods, loss = train(learner, batch)
    return likelihoods, loss * loss.item()


def _leaving_a_column(learner, batch, place=GRPOLearner._place):
    return {**place(learner, batch), "advantages": batch["advantages"]}


def waits_of_later_updates(gpu, learner):
    waits = []
    with torch.compiler.set_stance("fail_on_recompile"):
        for longest in (12, 250):
            before = gpu.waits
            learner.update(work(longest))
            waits.append(gpu.waits - before)
    return waits


def waits_once_compiled(**options):
    with tiny_learner(max_tokens=400, **options) as (gpu, learner):
        learner.update(work(100))
        return waits_of_later_updates(gpu, learner)


@pytest.mark.parametrize(
    "options",
    [
        {"keys": {"beta": 0.1}, "lora": ADAPTER, "four_bit": True, "recomputes": True},
        {
            "architecture": "qwen3_5_moe_text",
            "lora": ADAPTER | {"target_parameters": ["gate_up_proj", "down_proj"]},
        },
    ],
    ids=["4-bit base with a reference", "recurrence and experts"],
)
def test_a_step_with_lora_waits_for_the_gpu_once_and_no_tree_recompiles(on_fake_gpu, options):
    assert on_fake_gpu(waits_once_compiled, **options) == [2, 2]


@pytest.mark.parametrize("architecture", ["qwen3", "qwen3_5_text"])
def test_sharing_tokens_adds_no_wait_and_no_recompilation(on_fake_gpu, architecture):
    options = {"ranks": 2, "context_sizes": [2], "architecture": architecture}
    assert on_fake_gpu(waits_once_compiled, **options) == [2, 2]


def waits_and_faults():
    """Returns the waits without a fault, then plants each fault in the same compiled learner."""
    with tiny_learner(max_tokens=400) as both:
        both[1].update(work(100))
        waits = waits_of_later_updates(*both)
        with mock.patch.object(GRPOLearner, "_train", _reading_the_loss):
            assert min(waits_of_later_updates(*both)) > 2
        with (
            mock.patch.object(GRPOLearner, "_place", _leaving_a_column),
            pytest.raises(RuntimeError, match="two devices, cuda:0 and cpu"),
        ):
            waits_of_later_updates(*both)
        with (
            mock.patch.object(flex_attention, "MIN_BLOCKS", 1),
            pytest.raises(RuntimeError, match="recompile"),
        ):
            waits_of_later_updates(*both)
    return waits


def test_a_step_waits_once_and_a_wait_a_host_tensor_or_a_recompilation_would_be_seen(on_fake_gpu):
    assert on_fake_gpu(waits_and_faults) == [2, 2]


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


def test_offloaded_state_stays_off_the_gpu_even_while_it_is_saved(on_fake_gpu):
    weights = 4 * sum(p.numel() for p in tiny.tiny_model("qwen3", num_hidden_layers=1).parameters())
    kept, offloaded = (on_fake_gpu(bytes_between_updates, offloads=o) for o in (False, True))
    assert kept == (pytest.approx(3 * weights, rel=0.03), 0)
    assert offloaded == (pytest.approx(weights, rel=0.03), 0)
    assert on_fake_gpu(bytes_between_updates, fetching=True, offloads=True)[1] >= 2 * weights


def costs_of_offloading(**options):
    """Returns a later update's waits and pinned allocations, and the GPU's bytes but weights."""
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
