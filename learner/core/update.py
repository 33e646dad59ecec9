"""The whole update: micro-batches, gradients and optimizer steps, on one rank of one or many."""

import time
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from itertools import cycle
from typing import NamedTuple, cast

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from learner.core.policy import Policy
from learner.core.samples import Likelihoods, MicroBatch, Sample
from learner.core.tally import Tally

# A rank with less to do must still take part in the others' collectives. This trains nothing.
FILLER = Sample.untrained(np.zeros(2, np.int64), first=2)


class Work(NamedTuple):
    """One rank's part of an iteration."""

    minibatches: Sequence[Sequence[Sample]]
    # One for each optimizer step. With more steps than minibatches, those come round again.
    learning_rates: Sequence[float]
    version: int = 0  # of the weights that it starts from


class Passes(NamedTuple):
    """How a micro-batch gets to the model. The Learner sends each of these through RLlib."""

    place: Callable[[MicroBatch], MicroBatch]  # the device check
    train: Callable[[MicroBatch], tuple[Likelihoods, Tensor]]  # the forward pass and its loss
    reference: Callable[[MicroBatch], Likelihoods] | None = None
    no_sync: Callable[[], AbstractContextManager] = nullcontext  # keeps a gradient on this rank


class _Part(NamedTuple):
    samples: list[Sample]  # of one micro-batch
    fixed: dict[str, Tensor]  # the columns of log-probs that stay the same between passes


def update(
    policy: Policy,
    optimizer: torch.optim.Optimizer,
    work: Work,
    passes: Passes,
    tally: Tally,
    max_tokens: int,
    grad_clip: float | None = 1.0,
    ranks: dist.ProcessGroup | None = None,
) -> None:
    """Where gradients are averaged over several `ranks`, that is a group for CPU tensors."""
    packing_s = 0.0

    def load(part: _Part) -> MicroBatch:
        nonlocal packing_s
        began = time.perf_counter()
        batch = passes.place(policy.packer.pack(part.samples, policy.device))
        cast(dict, batch).update(part.fixed)
        packing_s += time.perf_counter() - began
        return batch

    optimizer.zero_grad()  # An update that broke off leaves some behind.
    minibatches = [_split(policy, samples, max_tokens, ranks) for samples in work.minibatches]
    start = time.perf_counter()
    with torch.no_grad():
        for index, parts in enumerate(minibatches):
            for part in parts:
                if passes.reference is not None:
                    part.fixed["reference_logprobs"] = passes.reference(load(part)).logprobs
                if index > 0:  # The first one's come with its training pass.
                    part.fixed["old_logprobs"] = policy(load(part)).logprobs

    for learning_rate, parts in zip(work.learning_rates, cycle(minibatches)):
        for part in parts:
            batch = load(part)
            with nullcontext() if part is parts[-1] else passes.no_sync():
                likelihoods, loss = passes.train(batch)
                # Weights already divide by the count over all ranks, so undo their averaging.
                (loss * (ranks.size() if ranks else 1)).backward()
            part.fixed.setdefault("old_logprobs", likelihoods.logprobs.detach())
            tally.add("loss", loss)
            tally.add("tokens", torch.tensor(batch["obs"]["input_ids"].numel()))
        norm = _step(policy, optimizer, learning_rate, grad_clip)
        if ranks is None or ranks.rank() == 0:
            tally.add("grad_norm", norm)
    tally.add("seconds", torch.tensor(time.perf_counter() - start - packing_s))


def _split(
    policy: Policy, samples: Sequence[Sample], max_tokens: int, ranks: dist.ProcessGroup | None
) -> list[_Part]:
    parts = policy.packer.split(samples, max_tokens, policy.device)
    passes = torch.tensor(max(1, len(parts)))
    if ranks is not None:
        dist.all_reduce(passes, dist.ReduceOp.MAX, group=ranks)
    return [_Part(part, {}) for part in parts + [[FILLER]] * (int(passes) - len(parts))]


def _step(
    policy: Policy, optimizer: torch.optim.Optimizer, learning_rate: float, grad_clip: float | None
) -> Tensor:
    """Returns the gradient's norm, on which all ranks agree: so they skip a step together."""
    parameters = [p for p in policy.parameters() if p.grad is not None]
    norm = torch.nn.utils.get_total_norm([p.grad for p in parameters if p.grad is not None])
    whole = norm.full_tensor() if hasattr(norm, "full_tensor") else norm
    if whole.isfinite():
        if grad_clip is not None and whole > grad_clip:
            torch.nn.utils.clip_grads_with_norm_(parameters, grad_clip, whole)
        for group in optimizer.param_groups:
            group["lr"] = learning_rate
        optimizer.step()
    optimizer.zero_grad()
    return whole


def make_optimizer(
    policy: Policy, betas: tuple[float, float] = (0.9, 0.999), weight_decay: float = 0.0
) -> torch.optim.AdamW:
    """AdamW, with no decay on biases and norms. Each step brings its own learning rate."""
    trained = [p for p in policy.parameters() if p.requires_grad]
    groups = [
        {"params": [p for p in trained if p.ndim > 1], "weight_decay": weight_decay},
        {"params": [p for p in trained if p.ndim <= 1], "weight_decay": 0.0},
    ]
    return torch.optim.AdamW([g for g in groups if g["params"]], lr=0.0, betas=betas, fused=True)
