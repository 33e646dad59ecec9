"""Mean reward and pass@k on held-out prompts."""

import math
from collections.abc import Sequence
from dataclasses import replace
from statistics import fmean, stdev

from env_runners.outlines import Outline
from env_runners.records import Dropped
from learner.driver.sampler import Sampler
from learner.monitoring.diagnoses import Diagnoses
from learner.monitoring.group_metrics import group_metrics, logged_metrics, source_metrics
from learner.plan.criterion import pass_ks
from learner.plan.plan import Plan
from learner.records import Sampled
from learner.settings.validation import Settings
from rewards.errors import InputError


def evaluate(
    plan: Plan, sampler: Sampler, diagnoses: Diagnoses, step: int = 0
) -> tuple[dict[str, float], dict[str, list[Sampled]]]:
    """The metrics, and each set's groups. Prompts and seeds are the same every time."""
    if not plan.evaluation:
        raise InputError("eval_dataset isn't set, so there is nothing to evaluate on.")
    metrics: dict[str, float] = {}
    groups, max_steps = {}, plan.recipe.iterations if plan.trains else 0
    for name, source in plan.evaluation.items():
        settings = plan.parts[source.part].settings
        tasks, too_long = source.one_pass(settings.max_eval_prompts)
        tickets = sampler.submit(replace(task, step=step, max_steps=max_steps) for task in tasks)
        outcomes = sampler.collect(tickets)
        groups[name] = [outcome for outcome in outcomes if isinstance(outcome, Sampled)]
        dropped = [outcome for outcome in outcomes if isinstance(outcome, Dropped)]
        if not groups[name]:
            raise InputError(f"{source.key}: no prompt could be evaluated: {dropped[0].detail}")
        failed = sum(outcome.reason == "failed" for outcome in dropped)
        counts = {"prompts/too_long": too_long + len(dropped) - failed, "prompts/failed": failed}
        outlines = [group.outline for group in groups[name]]
        figures = _measure(outlines, settings) | source_metrics(outlines) | counts
        figures |= logged_metrics(outlines, figures)
        diagnoses.relay_notes(outlines)
        if figures.get("pass@1") == 0 and (note := _out_of_reach(outlines, settings)):
            diagnoses.say(f"{source.key}: {note}", f"pass_threshold {name}")
        metrics |= {f"{name}/{key}" if name else key: value for key, value in figures.items()}
    return metrics | _overall(metrics, plan), groups


def _overall(metrics: dict[str, float], plan: Plan) -> dict[str, float]:
    """One figure to compare mixtures' runs by: the parts' rewards, weighted as in training."""
    parts = {f"mixture/{p.name}/reward": p.weight for p in plan.parts.values() if p.evaluation}
    if not parts.keys() <= metrics.keys():
        return {}
    return {"reward": fmean([metrics[key] for key in parts], list(parts.values()))}


def pass_at(k: int, passed: int, samples: int) -> float:
    """The chance that k of the samples, drawn without replacement, hold one that passed."""
    return 1.0 - math.comb(samples - passed, k) / math.comb(samples, k)


def _graded(group: Outline, settings: Settings) -> Sequence[float | None]:
    return group.scores.by_function[name] if (name := settings.pass_reward) else group.rewards


def _out_of_reach(groups: list[Outline], settings: Settings) -> str | None:
    """If all scores are the same and none is positive, the model may simply be failing."""
    scores = {score for g in groups for score in _graded(g, settings) if score is not None}
    if len(scores) == 1 and max(scores) <= 0:
        return None
    return (
        f"pass@k is 0, since no {settings.pass_reward or 'reward'} reached pass_threshold "
        f"({settings.pass_threshold:g}); the highest was {max(scores):.3g}. If that is a right "
        "answer's, lower pass_threshold, or set pass_reward to the function that checks answers."
    )


def _measure(groups: list[Outline], settings: Settings) -> dict[str, float]:
    size = settings.num_generations_eval
    # Samples of one prompt aren't independent, so errors are taken over prompts.
    by_prompt: dict[str, list[float]] = {}
    for group in groups:
        if rewards := [reward for reward in group.rewards if reward is not None]:
            by_prompt.setdefault("reward", []).append(fmean(rewards))
        scores = _graded(group, settings)
        if any(score is not None for score in scores):
            passed = sum(score is not None and score >= settings.pass_threshold for score in scores)
            for k in pass_ks(size):
                by_prompt.setdefault(f"pass@{k}", []).append(pass_at(k, passed, size))
    metrics: dict[str, float] = {"prompts": len(groups)}
    for key, values in by_prompt.items():
        metrics[key] = fmean(values)
        if len(values) > 1:
            metrics[f"{key}_stderr"] = stdev(values) / math.sqrt(len(values))
    return metrics | group_metrics(groups)
