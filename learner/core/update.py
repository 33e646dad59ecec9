"""The whole update: micro-batches, gradients and optimizer steps, on one rank of one or many."""

import time
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import NamedTuple

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from learner.core.device import to_device
from learner.core.losses import Objective
from learner.core.policy import Policy
from learner.core.samples import Likelihoods, MicroBatch, Sample
from learner.core.tally import Summary, Tally

Forward = Callable[[MicroBatch], Likelihoods]

# A rank with less to do must still take part in the others' collectives. This trains nothing.
FILLER = Sample(np.zeros(2, np.int64), np.zeros(0, np.int64), np.zeros(0), np.zeros(0, bool))


class Work(NamedTuple):
    """One rank's part of an iteration."""

    minibatches: Sequence[Sequence[Sample]]
    # One for each optimizer step. With more steps than minibatches, those come round again.
    learning_rates: Sequence[float]


class _Part:
    """The samples of one micro-batch, and the log-probs that stay fixed between passes."""

    def __init__(self, samples: list[Sample]) -> None:
        self.samples = samples
        self.old: Tensor | None = None
        self.reference: Tensor | None = None


def update(
    policy: Policy,
    optimizer: torch.optim.Optimizer,
    work: Work,
    objective: Callable[[Likelihoods, MicroBatch, Tally], Tensor] = Objective(),  # noqa: B008
    *,
    max_tokens: int,
    grad_clip: float | None = 1.0,
    reference: Forward | None = None,
    forward: Forward | None = None,
    ranks: dist.ProcessGroup | None = None,
) -> dict[str, Summary]:
    """Trains `policy` on `work`.

    `forward` is a wrapper to call the policy through, such as DDP. `ranks` is a group that can
    reduce CPU tensors, where gradients are averaged over several ranks.
    """
    forward = forward or policy
    tally, packing_s = Tally(), 0.0
    optimizer.zero_grad()  # An update that was interrupted leaves some behind.

    def load(part: _Part) -> MicroBatch:
        nonlocal packing_s
        began = time.perf_counter()
        batch = to_device(policy.packer.pack(part.samples, policy.device), policy.device)
        packing_s += time.perf_counter() - began
        return batch

    minibatches = [_split(policy, samples, max_tokens, ranks) for samples in work.minibatches]
    start = time.perf_counter()
    with torch.no_grad():
        for index, parts in enumerate(minibatches):
            for part in parts:
                if reference is not None:
                    part.reference = reference(load(part)).logprobs
                if index > 0:  # The first one's come with its training pass.
                    part.old = policy(load(part)).logprobs

    for step, learning_rate in enumerate(work.learning_rates):
        parts = minibatches[step % len(minibatches)]
        for part in parts:
            batch = load(part)
            if part.old is not None:
                batch["old_logprobs"] = part.old
            if part.reference is not None:
                batch["reference_logprobs"] = part.reference
            ddp = forward if isinstance(forward, DistributedDataParallel) else None
            with ddp.no_sync() if ddp and part is not parts[-1] else nullcontext():
                scores = forward(batch)
                loss = objective(scores, batch, tally)
                # Weights already divide by the count over all ranks, so undo their averaging.
                (loss * (ranks.size() if ranks else 1)).backward()
            if part.old is None:
                part.old = scores.logprobs.detach()
            tally.add("loss", loss)
            tally.add("tokens", torch.tensor(batch["obs"]["input_ids"].numel()))
        norm = _step(policy, optimizer, learning_rate, grad_clip)
        if ranks is None or ranks.rank() == 0:
            tally.add("grad_norm", norm)
    tally.add("seconds", torch.tensor(time.perf_counter() - start - packing_s))
    return tally.summaries()


def _split(
    policy: Policy, samples: Sequence[Sample], max_tokens: int, ranks: dist.ProcessGroup | None
) -> list[_Part]:
    parts = policy.packer.split(samples, max_tokens, policy.device)
    passes = torch.tensor(max(1, len(parts)))
    if ranks is not None:
        dist.all_reduce(passes, dist.ReduceOp.MAX, group=ranks)
    return [_Part(part) for part in parts + [[FILLER]] * (int(passes) - len(parts))]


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
