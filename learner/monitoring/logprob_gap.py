"""The check that sampler and learner agree."""

from collections.abc import Mapping

from learner.core.metrics import FRESH_GAP, GAP, SAMPLER_RATIO
from learner.settings.validation import Settings

# Several times the mean gap that rounding leaves, at temperature 1.
MAX_GAPS = {"fp32": 0.02, "bf16": 0.25}


def check_gap(metrics: Mapping[str, float], settings: Settings, precision: str) -> None:
    """Stops the run if sampler and learner disagree about the very same weights."""
    if metrics.get(f"{SAMPLER_RATIO}/non_finite") and f"{GAP}/mean" not in metrics:
        raise RuntimeError(
            "No token has a finite log-prob in both the sampler and the learner, so nothing can be "
            "trained. If the run diverged, lower lr. At its start, the engine computes this model "
            "wrongly: try engine: transformers or precision: fp32."
        )
    limit = settings.max_logprob_gap or MAX_GAPS[precision] / min(1.0, settings.temperature)
    if (gap := metrics.get(f"{FRESH_GAP}/mean", 0.0)) > limit:
        raise RuntimeError(
            f"The sampler's and the learner's log-probs differ by {gap:.3g} on average for the "
            f"same weights, and rounding explains at most {limit:.3g}. Likely causes: weights that "
            "didn't reach the engine, engine_args that change the model (quantisation, an fp8 "
            "cache), or an engine that computes this model differently. Try engine: transformers "
            "or precision: fp32, or raise max_logprob_gap if the gap is expected."
        )
