"""One iteration's gradients and optimizer steps, on one rank of one or many."""

import math
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain, cycle
from typing import NamedTuple

import torch
from torch import Tensor

from learner.core import scoring
from learner.core.forward.compiling import explain_kernel_errors
from learner.core.micro_batch_runner import Column, MicroBatchRunner
from learner.core.objective.logprob_gaps import Gaps
from learner.core.parallel.data_parallel import local
from learner.core.samples import MicroBatch, Sample


class RankBatch(NamedTuple):
    """One rank's part of an iteration."""

    minibatches: Sequence[Sequence[Sample]]  # none in a warm-up
    # One for each optimizer step. With more steps than minibatches, those come round again.
    learning_rates: Sequence[float]
    version: int = 0  # of the weights that it starts from
    check: Callable[[Gaps], None] | None = None  # gets all ranks' gaps, before the first step
    # By runner, what it sampled from this version. None on all ranks, or on none.
    probes: Mapping[int, Sequence[Sample]] | None = None
    demonstrations: Sequence[Sequence[Sample]] = ()  # for each step on all ranks, or on none


class _Step(NamedTuple):
    """What an optimizer step trains on. All ranks lack the same kind, if either."""

    sampled: Sequence[Sample] | None
    columns: dict[str, Column]
    demonstrations: Sequence[Sample] | None


@dataclass
class Update:
    runner: MicroBatchRunner
    optimizer: torch.optim.Optimizer
    grad_clip: float | None = 1.0

    @explain_kernel_errors()
    def run(self, batch: RankBatch) -> None:
        """Takes an optimizer step for each learning rate.

        A log-prob gap, or a sample that can't fit, is found before any weight changes.
        """
        runner, start = self.runner, time.perf_counter()
        # The first minibatch's old log-probs come with its training pass.
        fixed = [
            scoring.fixed_logprobs(runner, samples, with_old=index > 0)
            for index, samples in enumerate(batch.minibatches)
        ]
        probed = {} if batch.probes is None else scoring.score_probes(runner, batch.probes)
        if later := [*batch.minibatches[1:], *batch.demonstrations[1:]]:
            runner.try_longest(chain(*later))

        minibatches = cycle(zip(batch.minibatches, fixed, strict=True))
        demonstrations = iter(batch.demonstrations)
        for step, rate in enumerate(batch.learning_rates):
            sampled, columns = next(minibatches, (None, {}))
            own = _Step(sampled, columns, next(demonstrations, None))
            samples = [*(own.sampled or ()), *(own.demonstrations or ())]
            logprobs, norm = runner.retry_on_oom(self._gradient, samples, own)
            columns.setdefault("old_logprobs", logprobs)
            if step == 0 and batch.check is not None:
                scored = [probed, *(one["old_logprobs"] for one in fixed)]
                batch.check(scoring.gaps(runner, batch.minibatches, batch.probes or {}, scored))
            runner.passes.before_step()
            self._step(rate, norm)
        runner.accumulator.note("seconds", time.perf_counter() - start - runner.packing_s)

    def _gradient(self, _: Sequence[Sample], step: _Step) -> tuple[Column, float]:
        """Accumulates the gradient in the parameters. Returns the log-probs, and its norm."""
        runner, ranks, accumulator = self.runner, self.runner.ranks, self.runner.accumulator

        def train(batch: MicroBatch) -> Tensor:
            likelihoods, loss = runner.passes.train(batch)
            (loss * ranks.loss_scale).backward()
            accumulator.add("loss", loss)
            accumulator.note("tokens", batch["obs"]["input_ids"].numel())
            return likelihoods.logprobs

        def imitate(batch: MicroBatch) -> Tensor:
            batch["demonstrated"] = True
            return train(batch)

        def squared_norm() -> float:
            squares = torch.stack(torch._foreach_norm(self._gradients())).double() ** 2
            stats = accumulator.read(squares)  # the one wait for the device in a step
            return math.inf if stats.non_finite else stats.total

        logprobs = {} if step.sampled is None else runner.run(step.sampled, train, step.columns)
        if step.demonstrations is not None:
            with runner.policy.scoring_with(temperature=1.0, token_filter=None):
                runner.run(step.demonstrations, imitate, {})
        ranks.agree_on_oom(ranks.fill_missing_gradients, list(runner.policy.parameters()))
        ranks.reduce_gradients(self._gradients())
        return logprobs, ranks.norm(ranks.agree_on_oom(squared_norm))

    def _step(self, learning_rate: float, norm: float) -> None:
        """Clips the gradient and steps, unless its norm isn't finite.

        A step can't be taken back, so it allocates nothing.
        """
        if math.isfinite(norm):
            if self.grad_clip is not None and norm > self.grad_clip:
                torch._foreach_mul_(self._gradients(), self.grad_clip / norm)
            for group in self.optimizer.param_groups:
                group["lr"] = learning_rate
            self.optimizer.step()
        self.optimizer.zero_grad()
        if self.runner.ranks.first:
            self.runner.accumulator.note("grad_norm", norm)

    def _gradients(self) -> list[Tensor]:
        return [local(p.grad) for p in self.runner.policy.parameters() if p.grad is not None]
