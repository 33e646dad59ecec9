"""Makes the samples of a group agree on the experts of the prefixes that they share."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise

from env_runners.shared_prefixes import depth_first, shared_length
from learner.core.samples import Sample


def with_shared_routes(samples: Sequence[Sample]) -> list[Sample]:
    """Gives each token of a shared prefix one route, so that it is computed once.

    An engine that computed a prefix twice may have rounded it differently.
    """
    shared = list(samples)
    routed = [index for index, sample in enumerate(samples) if sample.routes]
    order = [routed[n] for n in depth_first([samples[index].contents for index in routed])]
    for before, index in pairwise(order):
        length = shared_length(samples[before].contents, samples[index].contents)
        routes = shared[before].routes.split(length)[0].then(samples[index].routes.split(length)[1])
        shared[index] = replace(samples[index], routes=routes)
    return shared
