"""Divides an optimizer step's samples: first the loss by its divisors, then the work by rank."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import groupby, pairwise
from typing import NamedTuple

from learner.core.losses import Counts, Loss
from learner.core.samples import Sample
from learner.core.tree import depth_first, shared_length, tree_size

# Groups are split, which computes a prompt twice, only while a rank has this much over the mean.
TOLERATED_LOAD = 1.1


def token_weights(lengths: Sequence[int], limits: Sequence[int], loss: Loss) -> list[float]:
    """For each of a step's episodes, from its trained tokens and the most that it could have."""
    totals = sum(lengths), len(lengths)
    pairs = zip(lengths, limits, strict=True)
    return [own and 1 / loss.divisor(Counts(own, *totals, limit)) for own, limit in pairs]


def with_shared_routes(samples: Sequence[Sample]) -> list[Sample]:
    """Gives each token of a shared prefix one route, so that no split can change the update.

    An engine that computed a prefix twice may have rounded it differently.
    """
    shared = list(samples)
    routed = [index for index, sample in enumerate(samples) if sample.routes]
    order = [routed[n] for n in depth_first([samples[index].keys for index in routed])]
    for before, index in pairwise(order):
        length = shared_length(samples[before].keys, samples[index].keys)
        routes = shared[before].routes.split(length)[0].then(samples[index].routes.split(length)[1])
        shared[index] = replace(samples[index], routes=routes)
    return shared


class _Unit(NamedTuple):
    tokens: int
    samples: list[Sample]


def deal(samples: Sequence[Sample], ranks: int) -> list[list[Sample]]:
    """Balances tree tokens over ranks, keeping groups whole where that is nearly as even."""

    def unit(members: list[Sample]) -> _Unit:
        return _Unit(tree_size([sample.keys for sample in members]), members)

    units = [unit(list(group)) for _, group in groupby(samples, key=lambda sample: sample.group)]
    tried = []
    while True:
        hands: list[list[_Unit]] = [[] for _ in range(ranks)]
        loads = [0] * ranks
        for one in sorted(units, key=lambda one: -one.tokens):
            hands[lightest := loads.index(min(loads))].append(one)
            loads[lightest] += one.tokens
        tried.append(([loads.count(0), *sorted(loads, reverse=True)], hands))
        divisible = [one for one in hands[loads.index(max(loads))] if len(one.samples) > 1]
        if not divisible or max(loads) <= TOLERATED_LOAD * sum(loads) / ranks:
            _, best = min(tried, key=lambda attempt: attempt[0])
            return [[sample for one in hand for sample in one.samples] for hand in best]
        whole = divisible[-1]
        units = [one for one in units if one is not whole]
        units += [unit(whole.samples[::2]), unit(whole.samples[1::2])]
