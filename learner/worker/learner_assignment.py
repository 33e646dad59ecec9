"""Fetches the groups of a learner's assignment, and makes samples of them."""

import math
from collections.abc import Iterator
from dataclasses import replace
from itertools import chain
from typing import Any

import numpy as np
import ray

from env_runners.models.expert_routing import NO_ROUTES
from env_runners.models.token_masks import FORCED
from env_runners.prompts.demonstrations import DemonstrationEncoder
from env_runners.records import Episode, Group, TokenPath
from learner.core.samples import Sample
from learner.core.shared_routes import with_shared_routes
from learner.core.update import RankBatch
from learner.records import Advantage, AssignedDemonstration, AssignedEpisodes, LearnerAssignment


def rank_batch_of(
    assignment: LearnerAssignment, encoder: DemonstrationEncoder | None = None
) -> RankBatch:
    sources = (assigned.groups for assigned in chain(*assignment.minibatches))
    references = list({source for source in sources if isinstance(source, ray.ObjectRef)})
    fetched = dict(zip(references, ray.get(references), strict=True)) if references else {}

    def samples(assigned: AssignedEpisodes) -> Iterator[Sample]:
        source: Any = assigned.groups
        groups = fetched[source] if isinstance(source, ray.ObjectRef) else source
        return _samples(groups[assigned.task_id], assigned, assignment.version)

    minibatches = [[*chain(*map(samples, minibatch))] for minibatch in assignment.minibatches]
    demonstrations = [
        [_demonstration(encoder, group, assigned) for group, assigned in enumerate(step)]
        for step in assignment.demonstrations
    ]
    rates, version = assignment.learning_rates, assignment.version
    return RankBatch(minibatches, rates, version, demonstrations=demonstrations)


def _demonstration(
    encoder: DemonstrationEncoder | None, group: int, assigned: AssignedDemonstration
) -> Sample:
    assert encoder is not None
    encoded = encoder.encode(assigned.row)
    ids, trained = np.array(encoded.context.ids), np.array(encoded.trained)
    sample = Sample.demonstrated(ids, trained, assigned.weight, encoded.context.visual)
    return replace(sample, group=group)


def _as_hinted(path: TokenPath | None, sample: Sample, chosen: np.ndarray) -> Sample | None:
    if path is None:
        return None
    trained = path.sampled[chosen]
    return replace(sample, ids=path.ids, trained=trained, visual=path.visual, routes=NO_ROUTES)


def probe_sample(path: TokenPath) -> Sample:
    """Makes a sample that is only scored, of an engine's probe."""
    blank = Sample.untrained(path.ids, path.sampled[0])
    return replace(blank, sampler_logprobs=path.logprobs, routes=path.routes)


def _samples(group: Group, assigned: AssignedEpisodes, version: int) -> Iterator[Sample]:
    """Makes the assigned episodes' samples. Their routes are unified over the whole group."""
    owners, samples = [], []
    for index, (episode, reward) in enumerate(zip(group.episodes, group.rewards, strict=True)):
        advantages = _token_advantages(episode, assigned.advantages[index])
        for path, own in zip(episode.paths, advantages, strict=True):
            if not len(chosen := path.chosen):
                continue
            sample = Sample(
                ids=path.ids,
                trained=path.sampled[chosen],
                sampler_logprobs=path.logprobs[chosen],
                fresh=path.versions[chosen] == version,
                advantages=own[chosen],
                weights=np.full(len(chosen), assigned.weights[index], np.float32),
                group=assigned.group,
                reward=math.nan if reward is None else reward,
                visual=path.visual,
                routes=path.routes,
                share=assigned.share,
                masks=[mask for mask in path.masks if mask != FORCED],
            )
            owners.append(index)
            samples.append(replace(sample, hinted=_as_hinted(path.hinted, sample, chosen)))
    pairs = zip(owners, with_shared_routes(samples), strict=True)
    return (sample for owner, sample in pairs if owner in assigned.episodes)


def _token_advantages(episode: Episode, advantage: Advantage) -> list[np.ndarray]:
    """Spreads an episode's, a turn's or a token's advantage over each path's sampled tokens."""
    if not isinstance(advantage, np.ndarray | tuple):
        return [np.full(len(path.sampled), advantage, np.float32) for path in episode.paths]
    arrays, spans = [np.empty(len(p.sampled), np.float32) for p in episode.paths], episode.spans
    turns: Any = advantage
    if isinstance(advantage, np.ndarray):
        turns = np.split(advantage, np.cumsum([len(places) for _, places in spans]))
    for (number, places), values in zip(spans, turns, strict=False):
        arrays[number][places] = values
    return arrays
