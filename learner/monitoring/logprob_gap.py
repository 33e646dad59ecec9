"""Checks that the sampler's and the learner's log-probs agree."""

from dataclasses import dataclass

from learner.core.objective.logprob_gaps import GapError, Gaps
from learner.settings.validation import Settings

# Several times the mean gap that rounding leaves, at temperature 1.
MAX_GAPS = {"fp32": 0.02, "bf16": 0.25}
# One token's rounding can pass the limit, so a probe that ended early counts as this long.
MIN_PROBE_TOKENS = 16


@dataclass(frozen=True)
class GapCheck:
    """Stops the run if sampler and learner disagree about the very same weights."""

    limit: float

    @classmethod
    def of(cls, settings: Settings, precision: str) -> "GapCheck":
        return cls(settings.max_logprob_gap or MAX_GAPS[precision] / min(1.0, settings.temperature))

    def __call__(self, gaps: Gaps) -> None:
        if any(gap.tokens and not gap.finite for gap in (gaps.batch, *gaps.probes.values())):
            raise GapError(
                "No token has a finite log-prob in both the sampler and the learner, so nothing "
                "can be trained. If the run diverged, lower lr. At its start, the engine computes "
                "this model wrongly: try engine: transformers or precision: fp32."
            )
        means = {
            f" on runner {slot + 1}": gap.total / max(gap.finite, MIN_PROBE_TOKENS)
            for slot, gap in sorted(gaps.probes.items())
        }
        means[""] = gaps.fresh.total / max(gaps.fresh.finite, 1)
        for where, mean in means.items():
            if mean > self.limit:
                raise GapError(
                    f"The sampler's and the learner's log-probs differ by {mean:.3g} on average "
                    f"for the same weights{where}, and rounding explains at most {self.limit:.3g}. "
                    "Likely causes: weights that didn't reach the engine, or an engine that "
                    "computes this model differently. Try engine: transformers or precision: fp32. "
                    "max_logprob_gap sets the limit."
                )
