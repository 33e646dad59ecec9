"""Fetches the groups that an order names, and makes samples of them."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
import ray

from env_runners.records import Episode, Group
from learner.core.samples import Sample
from learner.core.shared_routes import with_shared_routes
from learner.core.update import RankBatch
from learner.records import Advantage, AssignedEpisodes, LearnerAssignment


def rank_batch_of(assignment: LearnerAssignment) -> RankBatch:
    task_batches = (
        assigned.groups for minibatch in assignment.minibatches for assigned in minibatch
    )
    references = list(
        {task_batch for task_batch in task_batches if isinstance(task_batch, ray.ObjectRef)}
    )
    fetched = dict(zip(references, ray.get(references), strict=True)) if references else {}

    def samples(assigned: AssignedEpisodes) -> Iterator[Sample]:
        task_batch: Any = (
            fetched[assigned.groups]
            if isinstance(assigned.groups, ray.ObjectRef)
            else assigned.groups
        )
        return _samples(task_batch[assigned.task_id], assigned, assignment.version)

    minibatches = [
        [s for assigned in minibatch for s in samples(assigned)]
        for minibatch in assignment.minibatches
    ]
    return RankBatch(minibatches, assignment.learning_rates, assignment.version)


def _samples(group: Group, assigned: AssignedEpisodes, version: int) -> Iterator[Sample]:
    """Routes are agreed within the whole group, whichever of its episodes this rank trains."""
    owners, samples = [], []
    for index, (episode, reward) in enumerate(zip(group.episodes, group.rewards, strict=True)):
        for path, own in zip(
            episode.paths, _by_path(episode, assigned.advantages[index]), strict=True
        ):
            owners.append(index)
            samples.append(
                Sample(
                    ids=path.ids,
                    trained=path.sampled,
                    sampler_logprobs=path.logprobs,
                    fresh=path.versions == version,
                    advantages=own,
                    weights=np.full(len(path.sampled), assigned.weights[index], np.float32),
                    group=assigned.group,
                    reward=math.nan if reward is None else reward,
                    visual=path.visual,
                    routes=path.routes,
                    share=assigned.share,
                )
            )
    pairs = zip(owners, with_shared_routes(samples), strict=True)
    return (sample for owner, sample in pairs if owner in assigned.episodes)


def _by_path(episode: Episode, advantage: Advantage) -> list[np.ndarray]:
    """A value for each sampled token."""
    if not isinstance(advantage, np.ndarray | tuple):
        return [np.full(len(path.sampled), advantage, np.float32) for path in episode.paths]
    arrays, spans = [np.empty(len(p.sampled), np.float32) for p in episode.paths], episode.spans
    turns: Any = advantage
    if isinstance(advantage, np.ndarray):
        turns = np.split(advantage, np.cumsum([len(places) for _, places in spans]))
    for (number, places), values in zip(spans, turns, strict=False):
        arrays[number][places] = values
    return arrays
