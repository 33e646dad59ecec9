"""Adam's state and frozen weights in host memory, on simulated streams and on a real GPU."""

import gc
import pickle
from contextlib import nullcontext
from itertools import chain
from unittest import mock

import pytest
import torch
from torch import nn

from env_runners.models.nf4 import Nf4Linear
from learner.core.oom_errors import out_of_gpu_memory, out_of_host_memory
from learner.core.optim import cpu_offload
from learner.core.optim.adam import Adam, entries
from learner.core.optim.cpu_offload import FrozenOffload
from tests.core import simulated_streams


@pytest.fixture
def gpu(device):
    """The real one, or the CPU in its place."""
    with simulated_streams.simulated() if device.type == "cpu" else nullcontext():
        yield device


@pytest.fixture
def simulated():
    with simulated_streams.simulated() as own:
        yield own


def trainer(device, offloads, small=False, width=64):
    """A frozen layer in bf16 or 4 bits, under two trained ones."""
    torch.manual_seed(0)
    base = nn.Linear(width, width).to(device, torch.bfloat16).requires_grad_(False)
    if small:
        pytest.importorskip("bitsandbytes")
        base = Nf4Linear(base, device)
    model = nn.Sequential(base, nn.Linear(width, width + 7), nn.Linear(width + 7, 3)).to(device)
    frozen = FrozenOffload(model.parameters() if offloads else ())
    frozen.offload()
    return model, Adam(model, weight_decay=0.1, eight_bit=small, offloads=offloads), frozen


def update(model, adam, frozen, steps):
    """Returns what a checkpoint would hold straight afterwards."""
    adam.onload()
    frozen.onload()
    for step in range(steps):
        weight = model[1].weight
        inputs = torch.arange(weight.shape[1], device=weight.device).add(step).sin()[None]
        model[1:](model[0](inputs.bfloat16()).float()).square().sum().backward()
        for group in adam.param_groups:
            group["lr"] = 1e-2
        adam.step()
        adam.zero_grad()
    adam.offload()
    frozen.offload()
    state = [dict(entries(adam.copy(parameter))) for parameter in model[1:].parameters()]
    return state, [parameter.to("cpu", copy=True) for parameter in model.parameters()]


def history(model, adam, frozen):
    """Updates of several steps and of none, then a restore and a start afresh."""
    saved = [update(model, adam, frozen, steps) for steps in (2, 0, 1)]
    adam.reset()
    for parameter, state in zip(model[1:].parameters(), saved[0][0], strict=True):
        for kind, values in state.items():
            adam.load(parameter, kind, values)
    saved.append(update(model, adam, frozen, 1))
    adam.reset()
    return [*saved, update(model, adam, frozen, 1)]


def assert_equal(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


@pytest.mark.parametrize("small", [False, True], ids=["bf16 and fp32", "4 and 8 bits"])
def test_offloading_changes_no_bit_of_weights_or_state(gpu, small):
    assert_equal(*(history(*trainer(gpu, offloads, small)) for offloads in (True, False)))


@pytest.mark.parametrize("wait", ["wait_stream", "synchronize"])
def test_a_missing_wait_is_seen(simulated, wait):
    expected, own = (trainer(torch.device("cpu"), offloads) for offloads in (False, True))
    with mock.patch.object(simulated.first, wait), pytest.raises(AssertionError, match="not equal"):
        assert_equal(history(*own), history(*expected))


def test_the_state_is_still_on_its_way_until_the_first_step(simulated):
    model, adam, frozen = trainer(torch.device("cpu"), offloads=True)
    under_way = []
    adam.register_step_pre_hook(lambda *_: under_way.append(len(simulated.second.copies)))
    update(model, adam, frozen, steps=2)
    assert under_way == [4 * 3, 0]


def test_host_memory_is_pinned_once_at_the_tensors_size_and_given_back(simulated):
    model, adam, frozen = trainer(torch.device("cpu"), offloads=True, width=130)
    history(model, adam, frozen)
    runtime = simulated.runtime
    held = [*model[0].parameters(), *chain(*(state.values() for state in adam.state.values()))]
    assert all(map(runtime.holds, held))
    assert runtime.allocations == 2
    assert sum(runtime.pinned.values()) == pytest.approx(sum(t.nbytes for t in held), rel=0.01)
    adam.state.clear()  # as a learner that shuts down does
    del model, frozen, held
    adam.param_groups.clear()
    gc.collect()
    assert not runtime.pinned


def test_running_out_of_memory_on_the_way_to_the_gpu_changes_nothing(gpu):
    own, twin = trainer(gpu, offloads=True), trainer(gpu, offloads=False)
    assert_equal(update(*own, steps=1), update(*twin, steps=1))
    allocations = [torch.empty(3, device=gpu), torch.OutOfMemoryError()]
    failing = mock.patch("torch.empty_like", side_effect=allocations)
    with failing, pytest.raises(torch.OutOfMemoryError):
        own[1].onload()
    own[1].offload()
    assert_equal(update(*own, steps=1), update(*twin, steps=1))


def test_pinned_tensors_keep_their_layout_and_share_nothing(gpu):
    """An empty one is the shard of a rank that has no rows."""
    templates = [torch.ones(0, 5), torch.ones(3, 5).bfloat16().T, torch.ones(()), torch.ones(9999)]
    cpu_offload.download(
        [t.to(gpu) for t in templates], pinned := cpu_offload.pinned_zeros(templates)
    )
    torch.testing.assert_close(pinned, templates, check_stride=True)
    assert len(pickle.dumps(pinned[1])) < 1000


def test_a_host_that_cannot_pin_is_not_taken_for_a_full_gpu(simulated):
    simulated.runtime.cudaHostRegister = lambda *_: 2
    with pytest.raises(OSError, match="more host memory") as caught:
        trainer(torch.device("cpu"), offloads=True)
    assert out_of_host_memory(caught.value) and not out_of_gpu_memory(caught.value)


def test_a_learner_on_a_cpu_keeps_one_copy():
    model, adam, frozen = trainer(torch.device("cpu"), offloads=True)
    before = model[0].weight.data_ptr(), adam.state[model[1].weight]["exp_avg"]
    adam.onload()
    frozen.onload()
    adam.step()
    assert model[0].weight.data_ptr() == before[0]
    assert adam.state[model[1].weight]["exp_avg"] is before[1]


@pytest.mark.gpu
def test_large_copies_are_waited_for_and_leave_the_gpu_empty():
    """At this size the copies outlast the passes."""
    device = torch.device("cuda:0")
    expected = history(*trainer(device, offloads=False, width=4096))
    model, adam, frozen = trainer(device, offloads=True, width=4096)
    gc.collect()
    idle = torch.cuda.memory_allocated()
    assert_equal(history(model, adam, frozen), expected)
    assert torch.cuda.memory_allocated() == idle
    assert model[0].weight.is_pinned()
    assert all(t.is_pinned() for state in adam.state.values() for t in state.values())
