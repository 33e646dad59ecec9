"""What saves a GPU's memory: offloading, 8-bit Adam and a 4-bit base."""

from collections.abc import Iterator
from copy import deepcopy

import torch
from torch import Tensor, nn
from torch.nn.utils import parameters_to_vector

from benchmarks.checks.differences import KERNEL_TOLERANCES, relative_error
from benchmarks.checks.records import Difference
from env_runners.models import nf4
from learner.core.optim.adam import Adam
from learner.core.optim.cpu_offload import FrozenOffload

STEPS, LR = 4, 1e-3
# On a GPU the copies must take long enough for a missing wait to show.
WIDTHS = {"cpu": 256, "cuda:0": 4096}
# Of the bytes that should leave the GPU. All do, so this only allows for the allocator's rounding.
LEFT_BEHIND = 0.01
# 256 codes cover seven decades, so each of Adam's moments is rounded by a few percent.
EIGHT_BIT_TOLERANCE = 0.05
# NF4's 16 levels are 9% off on normal weights. A wrong scale or order is about 100% off.
NF4_TOLERANCE = 0.12


def _layers(device: str) -> nn.Module:
    torch.manual_seed(0)
    return nn.Sequential(*(nn.Linear(WIDTHS[device], WIDTHS[device]) for _ in range(4))).to(device)


def _step(model: nn.Module, optimizer: torch.optim.Optimizer, seed: int) -> None:
    torch.manual_seed(seed)
    for parameter in model.parameters():
        parameter.grad = torch.randn_like(parameter)
    for group in optimizer.param_groups:
        group["lr"] = LR
    optimizer.step()
    optimizer.zero_grad()


def _weights(model: nn.Module) -> Tensor:
    return parameters_to_vector(model.parameters()).detach()


def _allocated(device: str) -> int:
    torch.get_device_module(device).synchronize()
    return torch.cuda.memory_allocated() if device != "cpu" else 0


def offload_optimizer(device: str) -> Iterator[Difference]:
    """Compares offloaded Adam with one whose state stays in place, bit for bit."""
    ours, theirs = _layers(device), _layers(device)
    plain = Adam(theirs)
    for seed in range(STEPS):
        _step(theirs, plain, seed)
    before = _allocated(device)
    offloading = Adam(ours, offloads=True)
    for seed in range(STEPS):
        offloading.onload()
        _step(ours, offloading, seed)
        offloading.offload()
    left = _allocated(device) - before
    yield Difference("weights", relative_error(_weights(ours), _weights(theirs)), 0)
    if device != "cpu":
        yield Difference("state left on the GPU", left / (2 * _weights(ours).nbytes), LEFT_BEHIND)


def offload_frozen_weights(device: str) -> Iterator[Difference]:
    """Checks that offloaded weights come back unchanged, and leave the GPU free."""
    model = _layers(device).requires_grad_(False)
    expected = _weights(model)
    without = _allocated(device) - expected.nbytes
    frozen = FrozenOffload(model.parameters())
    for _ in range(STEPS):
        frozen.offload()
        # As an engine would, this overwrites the memory that they gave up.
        scribbles = [torch.full(p.shape, torch.nan, device=device) for p in model.parameters()]
        del scribbles
        frozen.onload()
    yield Difference("weights", relative_error(_weights(model), expected), 0)
    frozen.offload()
    if device != "cpu":
        left = _allocated(device) - without
        yield Difference("weights left on the GPU", left / expected.nbytes, LEFT_BEHIND)


def adam_in_8_bits(device: str) -> Iterator[Difference]:
    """Compares what a few steps add to the weights with torch's AdamW."""
    ours, theirs = _layers(device), _layers(device)
    start = _weights(ours)
    quantised = Adam(ours, eight_bit=True)
    plain = torch.optim.AdamW(theirs.parameters(), weight_decay=0)
    for seed in range(STEPS):
        _step(ours, quantised, seed)
        _step(theirs, plain, seed)
    error = relative_error(_weights(ours) - start, _weights(theirs) - start)
    yield Difference("steps", error, EIGHT_BIT_TOLERANCE)


def nf4_layer(device: str) -> Iterator[Difference]:
    """Compares a 4-bit layer with a dense product of its dequantised weights."""
    torch.manual_seed(0)
    dense = nn.Linear(WIDTHS[device], WIDTHS[device] // 2, bias=False, dtype=torch.bfloat16)
    nn.init.normal_(dense.weight, std=0.02)
    model = nn.Sequential(nf4.Nf4Linear(deepcopy(dense), torch.device(device)))
    numbers = dict(nf4.restored(model))["0.weight"]
    yield Difference("weights", relative_error(numbers, dense.weight), NF4_TOLERANCE)
    tolerance = KERNEL_TOLERANCES[torch.bfloat16]
    for name, rows in (("one row", 1), ("a batch", 300)):  # They take different kernels.
        inputs = torch.randn(rows, dense.in_features).to(device, torch.bfloat16).requires_grad_()
        outputs = model(inputs)
        expected = inputs.cpu().float() @ numbers.T
        yield Difference(name, relative_error(outputs, expected), tolerance)
    outputs.backward(upstream := torch.randn_like(outputs))
    expected = upstream.cpu().float() @ numbers
    yield Difference("gradient", relative_error(inputs.grad, expected), tolerance)
