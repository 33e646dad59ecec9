"""Passes without gradients: old, reference and teacher log-probs, and gaps to the sampler's."""

from collections.abc import Callable, Mapping, Sequence
from itertools import chain
from typing import cast

import torch
from torch import Tensor

from learner.core import metrics
from learner.core.forward.compiling import explain_kernel_errors
from learner.core.forward.policy import Policy
from learner.core.micro_batch_runner import Column, MicroBatchRunner
from learner.core.objective.logprob_gaps import Gaps, differences
from learner.core.objective.losses import teacher_gap
from learner.core.objective.stop_tokens import pooled
from learner.core.samples import MicroBatch, Sample, without_routes

Probes = Mapping[int, Sequence[Sample]]  # by runner


@torch.no_grad()
def _score(
    runner: MicroBatchRunner,
    samples: Sequence[Sample],
    logprobs_of: Callable[[MicroBatch], Tensor],
    policy: Policy | None = None,
) -> Column:
    return runner.retry_on_oom(runner.run, samples, logprobs_of, {}, policy)


def fixed_logprobs(
    runner: MicroBatchRunner, samples: Sequence[Sample], with_old: bool
) -> dict[str, Column]:
    """Computes the columns of a minibatch that stay the same through all steps."""
    columns = {}
    if reference := runner.passes.reference:
        columns["reference_logprobs"] = _score(runner, samples, lambda b: reference(b).logprobs)
    if runner.passes.teacher is not None or runner.passes.own_teacher:
        read = [sample.hinted or sample for sample in samples]
        scored, pairs = _score_by_teacher(runner, read), zip(samples, read, strict=True)
        columns["teacher_logprobs"] = {id(sample): scored[id(own)] for sample, own in pairs}
    if with_old:
        columns["old_logprobs"] = _score(runner, samples, lambda b: runner.policy(b).logprobs)
    return columns


def _score_by_teacher(runner: MicroBatchRunner, samples: Sequence[Sample]) -> Column:
    if own_teacher := runner.passes.own_teacher:
        return _score(runner, samples, lambda batch: own_teacher(batch).logprobs)
    teacher, stops = cast(Policy, runner.passes.teacher), runner.passes.stop_tokens
    last = teacher.vocabulary - 1  # It may have fewer ids than the student.

    def logprobs_of(batch: MicroBatch) -> Tensor:
        obs = batch["obs"] | {"input_ids": batch["obs"]["input_ids"].clamp(max=last)}
        scores = teacher(
            without_routes(batch) | {"obs": obs, "targets": batch["targets"].clamp(max=last)}
        )
        known = scores.logprobs.where(batch["targets"] <= last, -torch.inf)
        return stops.for_teacher(known, scores, batch) if stops else known

    return _score(runner, samples, logprobs_of, teacher)


@explain_kernel_errors()
def compare_with_teacher(runner: MicroBatchRunner, samples: Sequence[Sample]) -> None:
    """Records the KL from the teacher, on samples that aren't trained on."""

    def logprobs_of(batch: MicroBatch) -> Tensor:
        scores = runner.policy(batch)
        return pooled(scores.logprobs, scores, batch)

    teachers, students = _score_by_teacher(runner, samples), _score(runner, samples, logprobs_of)
    for key in map(id, samples):
        runner.accumulator.add(metrics.TEACHER_KL, teacher_gap(students[key], teachers[key]))


def score_probes(runner: MicroBatchRunner, probes: Probes) -> Column:
    """Scores the engines' probes as they were sampled: without the token filter."""
    policy = runner.policy
    with policy.scoring_with(policy.transform.temperature, token_filter=None):
        return _score(runner, [*chain(*probes.values())], lambda batch: policy(batch).logprobs)


def gaps(
    runner: MicroBatchRunner,
    minibatches: Sequence[Sequence[Sample]],
    probes: Probes,
    scored: list[Column],
) -> Gaps:
    """Measures how far the log-probs in `scored` are from the sampler's, over all ranks."""
    logprobs = {key: own for column in scored for key, own in column.items()}

    def measure() -> Gaps:
        of_probes = differences([*chain(*probes.values())], logprobs)
        runner.accumulator.add(metrics.FRESH_GAP, of_probes.to(runner.policy.device))
        return Gaps.of([*chain(*minibatches)], probes, logprobs)

    everyones = runner.ranks.gather(runner.ranks.agree_on_oom(measure))
    return Gaps.of_ranks(everyones[:: runner.ranks.context.size])
