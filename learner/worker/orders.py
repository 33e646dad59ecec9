"""Fetches the groups that an order names, and makes samples of them."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
import ray

from env_runners.records import Episode, Group
from learner.core.division import with_shared_routes
from learner.core.samples import Sample
from learner.core.update import Work
from learner.records import Advantage, Order, Pick


def work_of(order: Order) -> Work:
    lots = (pick.groups for picks in order.minibatches for pick in picks)
    references = list({lot for lot in lots if isinstance(lot, ray.ObjectRef)})
    fetched = dict(zip(references, ray.get(references), strict=True)) if references else {}

    def samples(pick: Pick) -> Iterator[Sample]:
        lot: Any = fetched[pick.groups] if isinstance(pick.groups, ray.ObjectRef) else pick.groups
        return _samples(lot[pick.ticket], pick, order.version)

    minibatches = [[s for pick in picks for s in samples(pick)] for picks in order.minibatches]
    return Work(minibatches, order.learning_rates, order.version)


def _samples(group: Group, pick: Pick, version: int) -> Iterator[Sample]:
    """Routes are agreed within the whole group, whichever of its episodes this rank trains."""
    owners, samples = [], []
    for index, (episode, reward) in enumerate(zip(group.episodes, group.rewards, strict=True)):
        for path, own in zip(episode.paths, _by_path(episode, pick.advantages[index]), strict=True):
            owners.append(index)
            samples.append(
                Sample(
                    ids=path.ids,
                    trained=path.sampled,
                    sampler_logprobs=path.logprobs,
                    fresh=path.versions == version,
                    advantages=own,
                    weights=np.full(len(path.sampled), pick.weights[index], np.float32),
                    group=pick.group,
                    reward=math.nan if reward is None else reward,
                    visual=path.visual,
                    routes=path.routes,
                    share=pick.share,
                )
            )
    pairs = zip(owners, with_shared_routes(samples), strict=True)
    return (sample for owner, sample in pairs if owner in pick.episodes)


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
