"""Lists what a file of rollouts gets for each group: its reference, labels and advantages."""

from collections.abc import Iterable, Sequence

import numpy as np

from learner.data.rows import Rows
from learner.plan.fingerprints import reward_digest
from learner.plan.plan import Plan
from learner.records import Advantage, SampledGroup, TrainBatch
from learner.storage.rollouts import Entry


def of_batch(plan: Plan, batch: TrainBatch) -> list[Entry]:
    return [_entry(plan, *pair) for pair in zip(batch.groups, batch.advantages, strict=True)]


def of_evaluation(plan: Plan, sets: dict[str, list[SampledGroup]]) -> list[Entry]:
    measure = reward_digest(plan.measures)
    return [_entry(plan, group, set=name, measure=measure) for name in sets for group in sets[name]]


def _entry(
    plan: Plan, group: SampledGroup, advantages: Iterable[Advantage] = (), **labels: str
) -> Entry:
    part = {"part": group.task.part} if plan.settings.mixture else {}
    source = plan.evaluation[labels["set"]] if labels else plan.parts[group.task.part].training
    if not source.shown and isinstance(source.rows, Rows):  # Its prompt doesn't identify its row.
        part["row_digest"] = source.rows.digest(source.index(group.task.number))
    means = [*map(_mean_advantage, advantages, group.summary.turn_lengths)]
    return Entry(group.refs.rollouts, group.task_id, part | labels, means)


def _mean_advantage(advantage: Advantage, turn_lengths: Sequence[int]) -> float:
    """Averages an episode's advantage over its tokens."""
    if isinstance(advantage, float):
        return advantage
    total = np.dot(advantage, turn_lengths) if isinstance(advantage, tuple) else np.sum(advantage)
    return float(total / max(1, sum(turn_lengths)))
