"""How far the learner's log-probs are from the sampler's, before an update changes any weight."""

from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from learner.core.samples import Sample


class GapError(RuntimeError):
    """Sampler and learner disagree. All ranks raise it at the same point."""


class Gap(NamedTuple):
    """The absolute differences over some tokens."""

    total: float = 0.0
    finite: int = 0  # how many tokens are in the total
    tokens: int = 0

    @classmethod
    def of(cls, differences: Tensor) -> "Gap":
        finite = differences[differences.isfinite()]
        return cls(float(finite.sum()), len(finite), len(differences))


class Gaps(NamedTuple):
    batch: Gap
    fresh: Gap  # of the batch's tokens that these very weights sampled
    probes: dict[int, Gap]  # by runner

    @classmethod
    def of(
        cls,
        batch: Sequence[Sample],
        probes: Mapping[int, Sequence[Sample]],
        logprobs: Mapping[int, Tensor],
    ) -> "Gaps":
        """Measures one rank's gaps. `logprobs` are the learner's, by each sample's id."""
        own = differences(batch, logprobs)
        fresh = np.concatenate([np.zeros(0, bool), *(sample.fresh for sample in batch)])
        by_runner = {slot: Gap.of(differences(one, logprobs)) for slot, one in probes.items()}
        return cls(Gap.of(own), Gap.of(own[torch.from_numpy(fresh)]), by_runner)

    @classmethod
    def of_ranks(cls, ranks: Sequence["Gaps"]) -> "Gaps":
        probes = {slot: gap for own in ranks for slot, gap in own.probes.items()}
        return cls(_sum(own.batch for own in ranks), _sum(own.fresh for own in ranks), probes)


def differences(samples: Sequence[Sample], logprobs: Mapping[int, Tensor]) -> Tensor:
    """Returns each trained token's absolute gap, on the host."""
    if not samples:
        return torch.zeros(0)
    learners = torch.cat([logprobs[id(sample)] for sample in samples]).cpu()
    samplers = torch.from_numpy(np.concatenate([sample.sampler_logprobs for sample in samples]))
    return (learners.double() - samplers).abs()


def _sum(gaps: Iterable[Gap]) -> Gap:
    return Gap(*map(sum, zip(*gaps, strict=True)))
