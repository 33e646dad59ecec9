"""The GRPO family of losses. Each is a term for one token, and what the sum is divided by."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from learner.core import metrics
from learner.core.samples import Likelihoods, MicroBatch
from learner.core.tally import Tally

# exp(20) is far beyond any clip, and leaves a gradient's squared norm inside fp32.
MAX_LOG_RATIO = 20.0
SAPO_TEMPERATURES = (1.0, 1.05)  # for positive advantages, and for the rest


class Tokens(NamedTuple):
    """A token loss's arguments, which are [N] but for the clipping range."""

    logprobs: Tensor
    old_logprobs: Tensor
    ratio: Tensor
    advantages: Tensor
    epsilon: float
    epsilon_high: float


class Counts(NamedTuple):
    """What a divisor may depend on. `tokens` and `episodes` are of the whole optimizer step."""

    own_tokens: int
    tokens: int
    episodes: int
    token_limit: int  # the most that the episode could have sampled


def _clipped(t: Tokens) -> Tensor:
    clipped = t.ratio.clamp(1 - t.epsilon, 1 + t.epsilon_high)
    return -torch.minimum(t.ratio * t.advantages, clipped * t.advantages)


def _cispo(t: Tokens) -> Tensor:
    return -t.ratio.clamp(max=t.epsilon_high).detach() * t.advantages * t.logprobs


def _sapo(t: Tokens) -> Tensor:
    temperature = torch.where(t.advantages > 0, *SAPO_TEMPERATURES)
    return -4 / temperature * torch.sigmoid(temperature * (t.ratio - 1)) * t.advantages


def _outside_range(t: Tokens) -> tuple[Tensor, Tensor]:
    low = (t.ratio < 1 - t.epsilon) & (t.advantages < 0)
    return low, (t.ratio > 1 + t.epsilon_high) & (t.advantages > 0)


def _above_cap(t: Tokens) -> tuple[Tensor, Tensor]:
    high = (t.ratio > t.epsilon_high) & (t.advantages > 0)
    return torch.zeros_like(high), high


class Loss(NamedTuple):
    term: Callable[[Tokens], Tensor]
    divisor: Callable[[Counts], int] = lambda counts: counts.tokens
    clipping: Callable[[Tokens], tuple[Tensor, Tensor]] | None = None  # tokens clipped low, high
    epsilon_high: float | None = None  # its default, where that isn't `epsilon`


LOSSES = {
    "dapo": Loss(_clipped, clipping=_outside_range),
    "grpo": Loss(_clipped, lambda n: n.own_tokens * n.episodes, _outside_range),
    "dr_grpo": Loss(_clipped, lambda n: n.token_limit * n.episodes, _outside_range),
    "cispo": Loss(_cispo, clipping=_above_cap, epsilon_high=5.0),
    "sapo": Loss(_sapo, lambda n: n.own_tokens * n.episodes),
}


@dataclass(frozen=True)
class Objective:
    loss: Loss = LOSSES["dapo"]
    epsilon: float = 0.2
    epsilon_high: float | None = None
    sequence_ratio: bool = False
    beta: float = 0.0
    sampler_cap: float | None = 3.0  # None turns the sampler correction off

    def __call__(self, scores: Likelihoods, batch: MicroBatch, tally: Tally) -> Tensor:
        """This micro-batch's part of the step's loss."""
        old = batch.get("old_logprobs", scores.logprobs.detach())
        policy_ratio = (scores.logprobs.detach() - old).exp()
        gap = old - batch["sampler_logprobs"]
        tally.add(metrics.POLICY_RATIO, policy_ratio)
        tally.add(metrics.SAMPLER_RATIO, gap.exp())
        tally.add(metrics.GAP, gap.abs())
        tally.add(metrics.FRESH_GAP, gap.abs(), where=batch["fresh"])
        tally.add("entropy", scores.entropy)
        if scores.rerouted is not None:
            tally.add(metrics.REROUTED, scores.rerouted)

        # Zeroed on the way in as well as out: a masked NaN still gives a NaN gradient.
        usable = policy_ratio.isfinite() & gap.exp().isfinite()
        logprobs, old, gap = (x.where(usable, 0.0) for x in (scores.logprobs, old, gap))
        log_ratio = (logprobs - old).clamp(-MAX_LOG_RATIO, MAX_LOG_RATIO)
        ratio = (_sample_means(log_ratio, batch) if self.sequence_ratio else log_ratio).exp()
        highs = (self.epsilon_high, self.loss.epsilon_high, self.epsilon)
        epsilon_high = next(high for high in highs if high is not None)
        tokens = Tokens(logprobs, old, ratio, batch["advantages"], self.epsilon, epsilon_high)

        losses = self.loss.term(tokens)
        if self.sampler_cap is not None:
            losses = losses * gap.exp().clamp(max=self.sampler_cap)
        if self.beta:
            drift = (batch["reference_logprobs"] - logprobs).clamp(max=MAX_LOG_RATIO)
            kl = (drift.expm1() - drift) * log_ratio.exp()
            tally.add("kl", kl, where=usable)
            losses = losses + self.beta * kl
        if self.loss.clipping is not None:
            low, high = self.loss.clipping(tokens)
            for name, clipped in {"low": low, "high": high, "region": low | high}.items():
                tally.add(f"clip_ratio/{name}_mean", clipped)
        return (losses.where(usable, 0.0) * batch["weights"]).sum()


def _sample_means(values: Tensor, batch: MicroBatch) -> Tensor:
    """Replaces each token's value by the mean over its sample."""
    sample, zeros = batch["sample"], torch.zeros_like(batch["rewards"])
    lengths = zeros.index_add(0, sample, torch.ones_like(values))
    return zeros.index_add(0, sample, values)[sample] / lengths[sample]
