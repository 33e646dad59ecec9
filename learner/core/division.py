"""Divides an optimizer step's samples: first the loss by its divisors, then the work by rank."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import groupby

from learner.core.losses import Counts, Loss
from learner.core.samples import Sample
from learner.core.tree import tree_size


def weigh(samples: Sequence[Sample], loss: Loss, max_completion_length: int) -> list[Sample]:
    """Sets each sample's weight, and leaves out those with no token to train."""
    tokens = sum(len(sample.trained) for sample in samples)

    def weight(sample: Sample) -> float:
        counts = Counts(len(sample.trained), tokens, len(samples), max_completion_length)
        return 1 / loss.divisor(counts)

    return [replace(sample, weight=weight(sample)) for sample in samples if len(sample.trained)]


def deal(samples: Sequence[Sample], ranks: int) -> list[list[Sample]]:
    """Balances tree tokens over ranks, keeping groups whole unless a rank would get none."""
    units = [list(group) for _, group in groupby(samples, key=lambda sample: sample.group)]
    while len(units) < min(ranks, len(samples)):
        units.sort(key=len)
        largest = units.pop()
        units += [largest[::2], largest[1::2]]
    costs = [tree_size([sample.keys for sample in unit]) for unit in units]
    hands: list[list[Sample]] = [[] for _ in range(ranks)]
    loads = [0] * ranks
    for cost, unit in sorted(zip(costs, units, strict=True), key=lambda pair: -pair[0]):
        lightest = loads.index(min(loads))
        hands[lightest] += unit
        loads[lightest] += cost
    return hands
