"""The GRPO family of losses. Each is a term for one token, and what the sum is divided by."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from learner.core import metrics
from learner.core.metric_accumulator import MetricAccumulator
from learner.core.objective.stop_tokens import StopTokens, pooled
from learner.core.objective.top_p_filter import TokenFilter
from learner.core.samples import Likelihoods, MicroBatch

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
    # For users' own losses.
    entropy: Tensor
    token_ids: Tensor
    sequence_ids: Tensor  # alike within a sample, which is never split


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

    def token_weights(self, lengths: Sequence[int], limits: Sequence[int]) -> list[float]:
        """Returns one over each episode's divisor, from its trained tokens and their limit."""
        totals = sum(lengths), len(lengths)
        pairs = zip(lengths, limits, strict=True)
        return [own and 1 / self.divisor(Counts(own, *totals, limit)) for own, limit in pairs]


LOSSES = {
    "dapo": Loss(_clipped, clipping=_outside_range),
    "grpo": Loss(_clipped, lambda n: n.own_tokens * n.episodes, _outside_range),
    "dr_grpo": Loss(_clipped, lambda n: n.token_limit * n.episodes, _outside_range),
    "cispo": Loss(_cispo, clipping=_above_cap, epsilon_high=5.0),
    "sapo": Loss(_sapo, lambda n: n.own_tokens * n.episodes),
}


class Correction(NamedTuple):
    """How the importance ratio between learner and sampler weighs the loss."""

    whole_samples: bool
    masks: bool  # where it is over the cap, rather than truncating it


CORRECTIONS = {
    "token_truncate": Correction(whole_samples=False, masks=False),
    "token_mask": Correction(whole_samples=False, masks=True),
    "sequence_truncate": Correction(whole_samples=True, masks=False),
    "sequence_mask": Correction(whole_samples=True, masks=True),
}


@dataclass(frozen=True)
class Objective:
    loss: Loss = LOSSES["dapo"]
    epsilon: float = 0.2
    epsilon_high: float | None = None
    sequence_ratio: bool = False
    beta: float = 0.0
    sampler_cap: float | None = 3.0  # None turns the sampler correction off
    correction: Correction = CORRECTIONS["token_truncate"]
    off_policy_threshold: float | None = None
    entropy_coef: float = 0.0
    teacher_weight: float | None = None  # None without a teacher
    stop_tokens: StopTokens | None = None  # with a teacher, where there is more than one
    token_filter: TokenFilter | None = None  # the sampler's, which narrows all models' log-probs

    @property
    def needs_advantage(self) -> bool:
        """Whether a token with zero advantage adds nothing to the loss."""
        others = self.beta or self.entropy_coef or self.teacher_weight is not None
        return not others and self.loss in LOSSES.values()

    def __call__(
        self, scores: Likelihoods, batch: MicroBatch, accumulator: MetricAccumulator
    ) -> Tensor:
        """Returns this micro-batch's part of the step's loss."""
        if (
            "demonstrated" in batch
        ):  # No sampler drew them, so there is no ratio to clip or correct.
            accumulator.add(metrics.DEMONSTRATION_LOSS, -scores.logprobs)
            return -(scores.logprobs * batch["advantages"] * batch["weights"]).sum()
        old = batch.get("old_logprobs", scores.logprobs.detach())
        policy_ratio = (scores.logprobs.detach() - old).exp()
        gap = old - batch["sampler_logprobs"]
        accumulator.add(metrics.POLICY_RATIO, policy_ratio)
        accumulator.add(metrics.SAMPLER_RATIO, gap.exp())
        accumulator.add(metrics.GAP, gap.abs())
        accumulator.add(metrics.FRESH_GAP, gap.abs(), where=batch["fresh"])
        accumulator.add("entropy", scores.entropy)
        if scores.rerouted is not None:
            accumulator.add(metrics.REROUTED, scores.rerouted)

        # Zeroed on the way in as well as out: a masked NaN still gives a NaN gradient.
        usable = policy_ratio.isfinite() & gap.exp().isfinite()
        advantages = batch["advantages"]
        if self.teacher_weight is not None:
            now = scores.logprobs.detach()
            own = old + (pooled(now, scores, batch) - now)
            teacher_kl = teacher_gap(own, batch["teacher_logprobs"])
            accumulator.add(metrics.TEACHER_KL, teacher_kl)
            usable &= teacher_kl.isfinite()
            advantages = advantages - self.teacher_weight * teacher_kl.where(usable, 0.0)
        logprobs, old, gap = (x.where(usable, 0.0) for x in (scores.logprobs, old, gap))
        log_ratio = (logprobs - old).clamp(-MAX_LOG_RATIO, MAX_LOG_RATIO)
        averaged = _by_sequence(log_ratio, advantages, batch) if self.sequence_ratio else log_ratio
        ratio = averaged.exp()
        highs = (self.epsilon_high, self.loss.epsilon_high, self.epsilon)
        epsilon_high = next(high for high in highs if high is not None)
        named = scores.entropy, batch["targets"], batch["sample"]
        tokens = Tokens(logprobs, old, ratio, advantages, self.epsilon, epsilon_high, *named)

        losses = self.loss.term(tokens)
        if self.off_policy_threshold is not None:
            kl_from_sampler = _sample_means(old - gap - logprobs.detach(), batch)
            masked = (advantages < 0) & (kl_from_sampler > self.off_policy_threshold)
            accumulator.add(metrics.OFF_POLICY_MASKED, masked)
            losses = losses.where(~masked, 0.0)
        if self.sampler_cap is not None:
            losses = losses * self._correction(gap, self.sampler_cap, batch, accumulator)
        if self.beta:
            drift = (batch["reference_logprobs"] - logprobs).clamp(max=MAX_LOG_RATIO)
            kl = (drift.expm1() - drift) * log_ratio.exp()
            accumulator.add("kl", kl, where=usable)
            losses = losses + self.beta * kl
        if self.loss.clipping is not None:
            low, high = self.loss.clipping(tokens)
            for name, clipped in {"low": low, "high": high, "region": low | high}.items():
                accumulator.add(f"clip_ratio/{name}_mean", clipped)
        losses = losses * batch["weights"]
        if self.entropy_coef:  # A mean over tokens, whatever the loss is divided by.
            losses = losses - self.entropy_coef * scores.entropy * batch["shares"][batch["sample"]]
        return losses.where(usable, 0.0).sum()

    def _correction(
        self, gap: Tensor, cap: float, batch: MicroBatch, accumulator: MetricAccumulator
    ) -> Tensor:
        ratio = (_sample_sums(gap, batch) if self.correction.whole_samples else gap).exp()
        if not self.correction.masks:
            return ratio.clamp(max=cap)
        accumulator.add(metrics.CORRECTION_MASKED, ratio > cap)
        return ratio.where(ratio <= cap, 0.0)


def teacher_gap(own: Tensor, teachers: Tensor) -> Tensor:
    """The clamped log-ratio. Over the student's own samples, its mean is the reverse KL."""
    return (own - teachers).clamp(-MAX_LOG_RATIO, MAX_LOG_RATIO)


def _by_sequence(log_ratio: Tensor, advantages: Tensor, batch: MicroBatch) -> Tensor:
    """GSPO's mean log-ratio of each sample. Advantages by token give gradients by token."""
    means, sample = _sample_means(log_ratio, batch), batch["sample"]
    changes = (advantages != advantages.roll(1)) & (sample == sample.roll(1))
    own = means.detach() + (log_ratio - log_ratio.detach())
    return torch.where(_sample_sums(changes.float(), batch) > 0, own, means)


def _sample_sums(values: Tensor, batch: MicroBatch) -> Tensor:
    """Replaces each token's value by the sum over its sample."""
    sample = batch["sample"]
    sums = torch.zeros_like(batch["rewards"]).index_add(0, sample, values)
    return sums.index_select(0, sample)  # On a CPU, indexing's gradient varies from run to run.


def _sample_means(values: Tensor, batch: MicroBatch) -> Tensor:
    return _sample_sums(values, batch) / _sample_sums(torch.ones_like(values), batch)
