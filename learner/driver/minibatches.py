"""Splits a train batch into optimizer steps, and each step among the learners."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import islice

import numpy as np

from learner.core.objective.losses import Objective
from learner.core.parallel.load_balancing import GroupSlice, balance
from learner.data.demonstrations import Demonstrations
from learner.driver.lr_schedule import demonstration_rate, learning_rates
from learner.records import (
    Advantage,
    AssignedDemonstration,
    AssignedEpisodes,
    GroupRefs,
    LearnerAssignment,
    SampledGroup,
)
from learner.settings.validation import Settings


@dataclass(frozen=True)
class Minibatcher:
    settings: Settings
    iterations: int  # after any warm-up
    objective: Objective
    demonstrations: Demonstrations | None = None

    def assignments(
        self,
        groups: list[SampledGroup],
        advantages: list[list[Advantage]],
        version: int,
        ranks: int,
    ) -> list[LearnerAssignment]:
        size, (rates, batches, weight) = self.settings.prompts_per_step, self._schedule(version)
        steps = [
            self._step(groups[start : start + size], advantages[start : start + size], ranks)
            for start in range(0, len(groups), size)
        ]
        shown = [self._demonstration_step(number, weight, ranks) for number in batches]
        return [
            LearnerAssignment([s[rank] for s in steps], rates, version, [s[rank] for s in shown])
            for rank in range(ranks)
        ]

    def _schedule(self, version: int) -> tuple[list[float], Sequence[int], float]:
        """Returns each step's rate and any batch of demonstrations, and the weight of those."""
        warm_up = self.demonstrations.warm_up if self.demonstrations else 0
        if version < warm_up:
            return [demonstration_rate(self.settings, version, warm_up)], [version], 1.0
        rates = learning_rates(self.settings, version - warm_up, self.iterations)
        weight = self.settings.demonstration_weight if self.demonstrations else 0.0
        first = warm_up + (version - warm_up) * len(rates)
        return rates, range(first, first + len(rates)) if weight else (), weight

    def _demonstration_step(
        self, number: int, weight: float, ranks: int
    ) -> list[list[AssignedDemonstration]]:
        """Splits a batch among the ranks. Its loss is the mean over all its trained tokens."""
        source = self.demonstrations
        assert source is not None
        indices = source.batch(number)
        each = weight / int(source.trained[indices].sum())
        units = [[GroupSlice(index, [0], 0, [int(source.lengths[index])])] for index in indices]
        return [
            [AssignedDemonstration(source.row(one.group), each) for one in own]
            for own in balance(units, ranks)
        ]

    def _step(
        self, groups: list[SampledGroup], advantages: list[list[Advantage]], ranks: int
    ) -> list[list[AssignedEpisodes]]:
        """Weighs each episode by divisors that count the whole step, and only then splits it."""
        summaries, masking = [g.summary for g in groups], self.settings.mask_truncated_completions
        lengths = [
            0 if masking and cut else length
            for summary in summaries
            for length, cut in zip(summary.trained_lengths, summary.cut, strict=True)
        ]
        limits = [summary.token_limit for summary in summaries for _ in summary.lengths]
        flat = iter(self.objective.loss.token_weights(lengths, limits))
        weights = [list(islice(flat, len(summary.lengths))) for summary in summaries]
        trained = [[index for index, weight in enumerate(own) if weight] for own in weights]
        if self.objective.needs_advantage:
            trained = _with_an_advantage(trained, advantages)
        return _by_rank(groups, trained, advantages, weights, 1 / max(1, sum(lengths)), ranks)


def _with_an_advantage(
    trained: list[list[int]], advantages: list[list[Advantage]]
) -> list[list[int]]:
    """Drops episodes that add no gradient. One always stays, to measure the sampler's gap on."""

    def counts(advantage: Advantage) -> object:
        return advantage if isinstance(advantage, float) else np.any(advantage)

    pairs = zip(trained, advantages, strict=True)
    kept = [[index for index in episodes if counts(own[index])] for episodes, own in pairs]
    if not any(kept) and any(trained):
        first = next(number for number, episodes in enumerate(trained) if episodes)
        kept[first] = trained[first][:1]
    return kept


def _by_rank(
    groups: list[SampledGroup],
    chosen: list[list[int]],
    advantages: Sequence[Sequence[Advantage]],
    weights: Sequence[Sequence[float]],
    share: float,
    ranks: int,
) -> list[list[AssignedEpisodes]]:
    by_refs: dict[GroupRefs, list[GroupSlice]] = {}
    for index, (group, episodes) in enumerate(zip(groups, chosen, strict=True)):
        if episodes:
            tokens = group.summary.shared_tokens, group.summary.own_tokens
            by_refs.setdefault(group.refs, []).append(GroupSlice(index, episodes, *tokens))

    def assign(part: GroupSlice) -> AssignedEpisodes:
        index, group = part.group, groups[part.group]
        own = part.episodes, advantages[index], weights[index]
        return AssignedEpisodes(group.refs.groups, group.task_id, index, *own, share)

    return [[*map(assign, slices)] for slices in balance(list(by_refs.values()), ranks)]


def scoring_assignments(groups: list[SampledGroup], ranks: int) -> list[LearnerAssignment]:
    """Splits groups among the learners so that every sampled token is scored, and none trained."""
    zeros = [[0.0] * len(group.summary.lengths) for group in groups]
    chosen = [[n for n, length in enumerate(g.summary.trained_lengths) if length] for g in groups]
    return [LearnerAssignment([own]) for own in _by_rank(groups, chosen, zeros, zeros, 0.0, ranks)]
