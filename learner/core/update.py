"""The whole update: micro-batches, gradients and optimizer steps, on one rank of one or many."""

import gc
import math
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from heapq import nlargest
from itertools import chain, cycle
from typing import NamedTuple, TypeVar, cast

import torch
from torch import Tensor

from learner.core import metrics
from learner.core.forward import compiling
from learner.core.forward.policy import Policy
from learner.core.metric_accumulator import MetricAccumulator
from learner.core.objective.logprob_gaps import Gaps, differences
from learner.core.objective.losses import teacher_gap
from learner.core.objective.stop_tokens import StopTokens, pooled
from learner.core.oom_backoff import OomBackoff
from learner.core.oom_errors import (
    CollectiveHostOOM,
    CollectiveOOM,
    UnrecoverableOOM,
    out_of_host_memory,
    out_of_memory,
)
from learner.core.parallel.data_parallel import FILLER, DataParallel, Pass, local
from learner.core.samples import Likelihoods, MicroBatch, Sample

T = TypeVar("T")
Column = dict[int, Tensor]  # log-probs by the sample's id, so that they outlast any split


class RankBatch(NamedTuple):
    """One rank's part of an iteration."""

    minibatches: Sequence[Sequence[Sample]]
    # One for each optimizer step. With more steps than minibatches, those come round again.
    learning_rates: Sequence[float]
    version: int = 0  # of the weights that it starts from
    check: Callable[[Gaps], None] | None = None  # of all ranks' gaps, before the first step
    # By runner, what it sampled from this version. None on all ranks, or on none.
    probes: Mapping[int, Sequence[Sample]] | None = None


class ForwardPasses(NamedTuple):
    """How a micro-batch gets to the model. The Learner sends each of these through RLlib."""

    place: Callable[[MicroBatch], MicroBatch]  # the device check
    train: Callable[[MicroBatch], tuple[Likelihoods, Tensor]]  # the forward pass and its loss
    reference: Callable[[MicroBatch], Likelihoods] | None = None
    teacher: Policy | None = None
    stop_tokens: StopTokens | None = None
    before_step: Callable[[], None] = lambda: None  # on all ranks, so it may raise on all


@dataclass
class Update:
    policy: Policy
    optimizer: torch.optim.Optimizer
    passes: ForwardPasses
    accumulator: MetricAccumulator
    backoff: OomBackoff
    grad_clip: float | None = 1.0
    ranks: DataParallel = field(default_factory=DataParallel)
    _packing_s: float = field(default=0.0, init=False)

    @compiling.naming_the_remedy()
    def run(self, work: RankBatch) -> None:
        """A gap, or a sample that can't fit, is found before the first step changes any weight."""
        start, self._packing_s = time.perf_counter(), 0.0
        columns: list[dict[str, Column]] = [{} for _ in work.minibatches]
        for index, (samples, fixed) in enumerate(zip(work.minibatches, columns, strict=True)):
            if self.passes.reference is not None:
                fixed["reference_logprobs"] = self._fitting(
                    samples, self._score, self.passes.reference
                )
            if self.passes.teacher is not None:
                fixed["teacher_logprobs"] = self._fitting(
                    samples, self._taught, self.passes.teacher
                )
            if index > 0:  # The first one's come with its training pass.
                fixed["old_logprobs"] = self._fitting(samples, self._score, self.policy)

        probed = {} if work.probes is None else self._score_probes(work.probes)
        if later := work.minibatches[1:]:
            self._try_longest(later)

        minibatches = cycle(zip(work.minibatches, columns, strict=True))
        steps = zip(work.learning_rates, minibatches, strict=False)
        for step, (rate, (samples, fixed)) in enumerate(steps):
            logprobs, norm = self._fitting(samples, self._gradient, fixed)
            fixed.setdefault("old_logprobs", logprobs)
            if step == 0 and work.check is not None:
                work.check(self._gaps(work, [probed, *(own["old_logprobs"] for own in columns)]))
            self.passes.before_step()
            self._step(rate, norm)
        self.accumulator.note("seconds", time.perf_counter() - start - self._packing_s)

    @compiling.naming_the_remedy()
    def compare_with_teacher(self, samples: Sequence[Sample]) -> None:
        """Tallies the KL on samples that aren't trained on."""
        teachers = self._fitting(samples, self._taught, self.passes.teacher)

        def student(batch: MicroBatch) -> Likelihoods:
            scores = self.policy(batch)
            return scores._replace(logprobs=pooled(scores.logprobs, scores, batch))

        own = self._fitting(samples, self._score, student)
        for key in map(id, samples):
            self.accumulator.add(metrics.TEACHER_KL, teacher_gap(own[key], teachers[key]))

    def _taught(self, samples: Sequence[Sample], teacher: Policy) -> Column:
        def scored(batch: MicroBatch) -> Likelihoods:
            scores, stops = teacher.as_teacher(batch), self.passes.stop_tokens
            return scores._replace(logprobs=stops.teachers(scores, batch)) if stops else scores

        return self._score(samples, scored, teacher)

    def _score_probes(self, probes: Mapping[int, Sequence[Sample]]) -> Column:
        samples = [sample for own in probes.values() for sample in own]
        with self.policy.unfiltered():  # as they were sampled
            return self._fitting(samples, self._score, self.policy)

    def _gaps(self, work: RankBatch, columns: list[Column]) -> Gaps:
        logprobs = {key: own for column in columns for key, own in column.items()}
        batch = [sample for samples in work.minibatches for sample in samples]
        probes = work.probes or {}

        def measure() -> Gaps:
            if probed := [sample for own in probes.values() for sample in own]:
                gaps = differences(probed, logprobs)
                self.accumulator.add(metrics.FRESH_GAP, gaps.to(self.policy.device))
            return Gaps.of(batch, probes, logprobs)

        return Gaps.of_ranks(self.ranks.gather(self.agree_on_oom(measure)))

    def _try_longest(self, later: Sequence[Sequence[Sample]]) -> None:
        """Finds out now if a later step has a sample that can't fit, if none was yet as long."""
        longest = nlargest(1, chain(*later), key=lambda sample: len(sample.ids))
        (length,) = self.ranks.all_max(sum(len(sample.ids) for sample in longest))

        def trial(part: list[Sample]) -> None:
            self.policy(self._load(part, {}, self.policy)).logprobs.sum().backward()

        def attempt(samples: Sequence[Sample], policy: Policy) -> None:
            for _ in range(2):  # The second pass has the first one's gradients beside it.
                self._each(samples, trial, policy)

        if length > self.backoff.longest_fitted:
            self._fitting(longest, attempt, self.policy)
            self.backoff.longest_fitted = length

    @torch.no_grad()
    def _score(
        self, samples: Sequence[Sample], model: Callable[..., Likelihoods], on: Policy | None = None
    ) -> Column:
        """`on` packs the samples its own way: a teacher may share prefixes, or not."""
        logprobs: Column = {}
        policy = on or self.policy

        def score(part: list[Sample]) -> None:
            logprobs.update(_by_sample(part, model(self._load(part, {}, policy)).logprobs))

        self._each(samples, score, policy)
        return logprobs

    def _gradient(
        self, samples: Sequence[Sample], fixed: dict[str, Column]
    ) -> tuple[Column, float]:
        """Leaves it in the parameters. Returns the samples' log-probs and its norm."""
        logprobs: Column = {}

        def train(part: list[Sample]) -> None:
            batch = self._load(part, fixed, self.policy)
            likelihoods, loss = self.passes.train(batch)
            (loss * self.ranks.loss_scale).backward()
            logprobs.update(_by_sample(part, likelihoods.logprobs.detach()))
            self.accumulator.add("loss", loss)
            self.accumulator.note("tokens", batch["obs"]["input_ids"].numel())

        def squares() -> float:
            # The one wait for the device in a step.
            read = self.accumulator.read(
                torch.stack(torch._foreach_norm(self._gradients())).double() ** 2
            )
            return math.inf if read.non_finite else read.total

        self._each(samples, train, self.policy)
        self.agree_on_oom(
            partial(self.ranks.fill_missing_gradients, list(self.policy.parameters()))
        )
        self.ranks.reduce_gradients(self._gradients())
        return logprobs, self.ranks.norm(self.agree_on_oom(squares))

    def _step(self, learning_rate: float, norm: float) -> None:
        """Allocates nothing, since it can't be taken back. All ranks skip it together."""
        if math.isfinite(norm):
            if self.grad_clip is not None and norm > self.grad_clip:
                torch._foreach_mul_(self._gradients(), self.grad_clip / norm)
            for group in self.optimizer.param_groups:
                group["lr"] = learning_rate
            self.optimizer.step()
        self.optimizer.zero_grad()
        if self.ranks.first:
            self.accumulator.note("grad_norm", norm)

    def _gradients(self) -> list[Tensor]:
        return [local(p.grad) for p in self.policy.parameters() if p.grad is not None]

    def _each(self, samples: Sequence[Sample], run: Pass, policy: Policy) -> None:
        parts = policy.packer.split(samples, self.backoff.max_tokens, policy.device)

        def all_parts() -> None:
            with policy.cast_once():
                self.ranks.run_micro_batches(parts, run)

        self.agree_on_oom(all_parts)

    def _load(self, part: list[Sample], fixed: dict[str, Column], policy: Policy) -> MicroBatch:
        began = time.perf_counter()
        batch = policy.packer.pack(part, policy.device)
        if stops := self.passes.stop_tokens:
            stops.mark(batch, policy is self.passes.teacher, policy.vocabulary)
        batch = self.passes.place(batch)
        for name, column in fixed.items():
            own = [batch["weights"]] if part is FILLER else [column[id(sample)] for sample in part]
            cast(dict, batch)[name] = torch.cat(own)
        self._packing_s += time.perf_counter() - began
        return batch

    def agree_on_oom(self, action: Callable[[], T]) -> T:
        """Goes on only if no rank ran out of memory in `action`."""
        message, on_host = None, False
        try:
            result = action()
        except (RuntimeError, MemoryError) as error:
            if isinstance(error, UnrecoverableOOM) or not out_of_memory(error):
                raise
            message = str(error)  # The error itself holds on to the pass's tensors.
            on_host = out_of_host_memory(error)
        anywhere, on_any_host = self.ranks.all_max(message is not None, on_host)
        if anywhere:
            kind = CollectiveHostOOM if on_any_host else CollectiveOOM
            raise kind(message or "Another learner ran out of memory.")
        return result

    def _fitting(self, samples: Sequence[Sample], attempt: Callable[..., T], argument: object) -> T:
        """Tries until it fits. No weight changes in an attempt, so each gives the same."""
        lengths = [len(sample.inputs) for sample in samples]
        while True:
            self.optimizer.zero_grad()
            try:
                with self.accumulator.unless_it_fails():
                    return attempt(samples, argument)
            except CollectiveOOM as error:
                longest, total = self.ranks.all_max(max(lengths, default=0), sum(lengths))
                if not self.backoff.shrink(self.policy, longest, total):
                    message = f"A sample of {longest} tokens doesn't fit. {error}"
                    raise type(error)(message) from None
            gc.collect()
            if self.ranks.first:
                self.accumulator.note("retry_tokens", self.backoff.max_tokens)
                self.accumulator.note("retry_recomputes", self.policy.recomputes)


def _by_sample(part: list[Sample], values: Tensor) -> Column:
    pieces = values.split([len(sample.trained) for sample in part])
    return {id(sample): piece for sample, piece in zip(part, pieces, strict=True)}
