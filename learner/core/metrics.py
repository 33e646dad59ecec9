"""An update's metrics, under the names that users see."""

from learner.core.metric_accumulator import Stats

POLICY_RATIO = "policy_ratio"
SAMPLER_RATIO = "sampling/importance_sampling_ratio"
GAP = "sampling/sampling_logp_difference"
FRESH_GAP = "sampling/fresh_logp_difference"
REROUTED = "sampling/routing_difference"
CORRECTION_MASKED = "sampling/correction_masked_ratio"
OFF_POLICY_MASKED = "sampling/off_policy_masked_ratio"
TEACHER_KL = "teacher_kl"
DEMONSTRATION_LOSS = "demonstrations/loss"

MEANS = (
    CORRECTION_MASKED,
    OFF_POLICY_MASKED,
    TEACHER_KL,
    DEMONSTRATION_LOSS,
    REROUTED,
    "entropy",
    "kl",
    "grad_norm",
    "clip_ratio/low_mean",
    "clip_ratio/high_mean",
    "clip_ratio/region_mean",
)


def report(summaries: dict[str, Stats], steps: int) -> dict[str, float]:
    """Turns statistics into metrics, leaving out those that had no finite value."""
    measured = {name: summary for name, summary in summaries.items() if summary.finite}
    metrics = {name: measured[name].mean for name in MEANS if name in measured}
    for name in (POLICY_RATIO, SAMPLER_RATIO, GAP, FRESH_GAP):
        if name in measured:
            metrics[f"{name}/mean"] = measured[name].mean
            metrics[f"{name}/max"] = measured[name].high
    for name in (POLICY_RATIO, SAMPLER_RATIO):
        if name in measured:
            metrics[f"{name}/min"] = measured[name].low
        metrics[f"{name}/non_finite"] = int(summaries[name].non_finite) if name in summaries else 0
    if demonstrated := summaries.get(DEMONSTRATION_LOSS):
        metrics["demonstrations/tokens"] = int(demonstrated.finite + demonstrated.non_finite)
    if "loss" in measured:
        metrics["loss"] = measured["loss"].total / steps
    if "grad_norm" in summaries:
        metrics["skipped_steps"] = int(summaries["grad_norm"].non_finite)
    if "tokens" in summaries:
        metrics["learner/computed_tokens"] = int(summaries["tokens"].total)
        metrics["learner/microbatches"] = int(summaries["tokens"].finite)
        retries = summaries.get("retry_tokens")
        metrics["learner/out_of_memory"] = int(retries.finite) if retries else 0
    if "seconds" in summaries:
        metrics["compute/learner_s"] = summaries["seconds"].high
    return metrics


def retry_note(summaries: dict[str, Stats]) -> str | None:
    """Returns a line for the user, if the update was retried for lack of memory."""
    if "retry_tokens" not in summaries:
        return None
    recomputing = " and recomputed layers" if summaries["retry_recomputes"].high else ""
    return (
        "A learner ran out of memory, so the step was done again with micro-batches of down to "
        f"{summaries['retry_tokens'].low:.0f} tokens{recomputing}. The update is the same, and "
        "later ones start from these limits."
    )
