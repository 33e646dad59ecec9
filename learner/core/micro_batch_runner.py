"""Runs a pass over samples in micro-batches, and retries with smaller ones if memory runs out."""

import gc
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from heapq import nlargest
from typing import Any, NamedTuple, TypeVar, cast

import torch
from torch import Tensor

from env_runners.models.token_masks import TokenMasks
from learner.core.forward.policy import Policy
from learner.core.forward.weight_casting import cast_once
from learner.core.metric_accumulator import MetricAccumulator
from learner.core.objective.stop_tokens import StopTokens
from learner.core.oom_backoff import OomBackoff
from learner.core.oom_errors import CollectiveOOM
from learner.core.parallel.data_parallel import FILLER, DataParallel
from learner.core.samples import Likelihoods, MicroBatch, Sample

T = TypeVar("T")
Column = dict[int, Tensor]  # log-probs by the sample's id, so that they outlast any split


class ForwardPasses(NamedTuple):
    """How a micro-batch gets to the models. The Learner sends each of these through RLlib."""

    place: Callable[[MicroBatch], MicroBatch]  # the device check
    train: Callable[[MicroBatch], tuple[Likelihoods, Tensor]]  # the forward pass and its loss
    reference: Callable[[MicroBatch], Likelihoods] | None = None
    teacher: Policy | None = None
    stop_tokens: StopTokens | None = None
    before_step: Callable[[], None] = lambda: None  # on all ranks, so it may raise on all
    own_teacher: Callable[[MicroBatch], Likelihoods] | None = None  # in place of `teacher`


@dataclass
class MicroBatchRunner:
    """Serves one update. All ranks must call its methods together."""

    policy: Policy
    passes: ForwardPasses
    accumulator: MetricAccumulator
    backoff: OomBackoff
    ranks: DataParallel = field(default_factory=DataParallel)
    packing_s: float = 0.0

    def run(
        self,
        samples: Sequence[Sample],
        logprobs_of: Callable[[MicroBatch], Tensor],
        columns: dict[str, Column],
        policy: Policy | None = None,
    ) -> Column:
        """Calls `logprobs_of` on each micro-batch, with `columns` added, and collects the results.

        `policy` is the model to pack for: a teacher may share prefixes, or not.
        """
        policy, logprobs = policy or self.policy, Column()
        budget = self.backoff.max_tokens * policy.split.size
        parts = policy.packer.split(samples, budget, policy.device)

        def run_part(part: list[Sample]) -> None:
            values = logprobs_of(self._load(part, columns, policy)).detach()
            by_sample = values.split([len(sample.trained) for sample in part])
            logprobs.update(zip(map(id, part), by_sample, strict=True))

        def run_all() -> None:
            with self.ranks.context.passes(), cast_once(policy.model, policy.dtype):
                self.ranks.run_micro_batches(parts, run_part)

        self.ranks.agree_on_oom(run_all)
        return logprobs

    def _load(self, part: list[Sample], columns: dict[str, Column], policy: Policy) -> MicroBatch:
        start = time.perf_counter()
        batch = policy.packer.pack(part, policy.device)
        if any(sample.masks for sample in part):
            masks = [mask for one in part for mask in one.masks or [None] * len(one.trained)]
            batch["masks"] = TokenMasks.of(masks, policy.vocabulary)
        if stops := self.passes.stop_tokens:
            stops.mark(batch, policy is self.passes.teacher, policy.vocabulary)
        policy.mark_own_rows(batch)
        batch = self.passes.place(batch)
        for name, column in columns.items():
            own = [batch["weights"]] if part is FILLER else [column[id(sample)] for sample in part]
            cast(dict, batch)[name] = torch.cat(own)
        self.packing_s += time.perf_counter() - start
        return batch

    def retry_on_oom(self, attempt: Callable[..., T], samples: Sequence[Sample], *args: Any) -> T:
        """Calls `attempt(samples, *args)` until it fits in memory. It must change no weight."""
        lengths = [len(sample.inputs) for sample in samples]
        while True:
            self.policy.zero_grad()
            try:
                with self.accumulator.discard_on_error():
                    return attempt(samples, *args)
            except CollectiveOOM as error:
                longest, total = self.ranks.all_max(max(lengths, default=0), sum(lengths))
                shares = (-(-tokens // self.policy.split.size) for tokens in (longest, total))
                if not self.backoff.shrink(self.policy, *shares):
                    message = f"A sample of {longest} tokens doesn't fit. {error}"
                    raise type(error)(message) from None
            gc.collect()
            if self.ranks.first:
                self.accumulator.note("retry_tokens", self.backoff.max_tokens)
                self.accumulator.note("retry_recomputes", self.policy.recomputes)

    def try_longest(self, samples: Iterable[Sample]) -> None:
        """Checks that the longest sample fits in a backward pass, unless a longer one has."""
        longest = nlargest(1, samples, key=lambda sample: len(sample.ids))
        (length,) = self.ranks.all_max(sum(len(sample.ids) for sample in longest))

        def backward(batch: MicroBatch) -> Tensor:
            logprobs = self.policy(batch).logprobs
            logprobs.sum().backward()
            return logprobs

        def attempt(samples: Sequence[Sample]) -> None:
            for _ in range(2):  # The second pass has the first one's gradients beside it.
                self.run(samples, backward, {})

        if length > self.backoff.longest_fitted:
            self.retry_on_oom(attempt, longest)
            self.backoff.longest_fitted = length
