"""Mean reward and pass@k on held-out prompts."""

import math
from collections.abc import Callable
from dataclasses import replace
from statistics import fmean, stdev

from env_runners.group_summary import GroupSummary
from env_runners.records import Dropped, Episode, Group, Task
from env_runners.rollout_json import rollout
from learner.driver.actor_lifecycle import Workers
from learner.driver.dispatcher import Dispatcher
from learner.driver.failure_streak import FailureStreak
from learner.driver.minibatches import scoring_assignments
from learner.monitoring.diagnoses import Diagnoses
from learner.monitoring.group_metrics import group_metrics, logged_metrics, source_metrics
from learner.monitoring.health_checks import FAILED
from learner.plan.best_metric import pass_ks
from learner.plan.plan import Plan
from learner.plan.task_parts import TaskPart
from learner.records import GroupRefs, SampledGroup
from rewards.base.errors import InputError
from rewards.records import Scores


def evaluate(
    plan: Plan, dispatcher: Dispatcher, diagnoses: Diagnoses, step: int = 0
) -> tuple[dict[str, float], dict[str, list[SampledGroup]]]:
    """Returns the metrics and each set's groups. Prompts and seeds are the same every time."""
    if not plan.evaluation:
        raise InputError("eval_dataset isn't set, so there is nothing to evaluate on.")
    metrics: dict[str, float] = {}
    groups = {}
    for name, source in plan.evaluation.items():
        part = plan.parts[source.part]
        # Every row is a task here, whatever its length: the runners say which are too long.
        tasks = replace(source, shown=False).first_epoch(part.settings.max_eval_prompts)
        task_ids = dispatcher.submit(plan.at_iteration(task, step) for task in tasks)
        outcomes = dispatcher.collect(task_ids, _watcher(part, stops=not plan.trains))
        sampled = [outcome for outcome in outcomes if isinstance(outcome, SampledGroup)]
        too_long = [outcome for outcome in outcomes if isinstance(outcome, Dropped)]
        groups[name] = sampled + _unsampled([outcome.task for outcome in too_long], part)
        summaries = [group.summary for group in groups[name]]
        diagnoses.relay_notes(summaries)
        if not plan.trains and all(group.all_failed for group in summaries):
            first = summaries[0]
            why = first.env_failure or first.scores.failure if sampled else too_long[0].detail
            raise InputError(f"{source.key}: no prompt could be evaluated: {why}")
        measured = _measure(summaries, part, len(too_long)) | source_metrics(summaries)
        measured |= logged_metrics(summaries, measured)
        diagnoses.check_coverage(source.key, measured, [group.summary for group in sampled], step)
        if measured.get("pass@1") == 0 and (note := _threshold_hint(summaries, part)):
            diagnoses.say(f"{source.key}: {note}", f"pass_threshold {name}")
        metrics |= {f"{name}/{key}" if name else key: value for key, value in measured.items()}
    return metrics | _overall(metrics, plan), groups


def teacher_kl(
    plan: Plan, workers: Workers, sets: dict[str, list[SampledGroup]], version: int
) -> dict[str, float]:
    """Has the learners measure the KL to any teacher on an evaluation's groups."""
    if not plan.settings.teacher_judges_evaluation:
        return {}
    workers.yield_gpus()
    metrics: dict[str, float] = {}
    for name, groups in sets.items():
        workers.learners.receive(scoring_assignments(groups, workers.learners.data_ranks))
        kl = workers.learners.teacher_kl()
        metrics |= {f"{name}/{key}".lstrip("/"): value for key, value in kl.items()}
    if workers.placement.shared:
        workers.send_weights(version)
    return metrics


def _watcher(part: TaskPart, stops: bool) -> Callable[[SampledGroup | Dropped], None]:
    """Returns a callback that, if it `stops`, raises once the first prompts have all failed.

    It raises in any case for an agent that never calls the endpoint.
    """
    streak = FailureStreak(part.episode_config)

    def watch(outcome: SampledGroup | Dropped) -> None:
        if isinstance(outcome, SampledGroup):
            (streak.add if stops else streak.check_calls)(outcome.summary)

    return watch


def _unsampled(tasks: list[Task], part: TaskPart) -> list[SampledGroup]:
    """Makes groups with no replies, so that prompts that are too long count as failed."""
    weights = {reward.name: reward.weight for reward in part.episode_config.rewards}
    episode = Episode([], [], "context", env_reward=0.0 if part.settings.has_episodes else None)
    groups = {
        t.number: Group(t, t.row.prompt, [episode] * t.size, Scores.empty(weights, t.size), 0)
        for t in tasks
    }
    refs = GroupRefs(groups, {number: rollout(group) for number, group in groups.items()}, node="")
    return [
        SampledGroup(one.task, GroupSummary.of(one), refs, number) for number, one in groups.items()
    ]


def _overall(metrics: dict[str, float], plan: Plan) -> dict[str, float]:
    """Averages a mixture's rewards over its parts, weighted as in training."""
    parts = {f"mixture/{p.name}/reward": p.weight for p in plan.parts.values() if p.evaluation}
    if not parts.keys() <= metrics.keys():
        return {}
    return {"reward": fmean([metrics[key] for key in parts], list(parts.values()))}


def pass_at(k: int, passed: int, samples: int) -> float:
    """The chance that k of the samples, drawn without replacement, hold one that passed."""
    return 1.0 - math.comb(samples - passed, k) / math.comb(samples, k)


def _threshold_hint(groups: list[GroupSummary], part: TaskPart) -> str | None:
    """Explains a pass@k of 0, unless the scores show that the model is simply failing."""
    scores, settings = {score for g in groups for score in part.passable(g)}, part.settings
    if len(scores) <= 1 and max(scores, default=0) <= 0:
        return None
    return (
        f"pass@k is 0, since no {settings.pass_reward or 'reward'} reached pass_threshold "
        f"({settings.pass_threshold:g}); the highest was {max(scores):.3g}. If that is a right "
        "answer's, lower pass_threshold, or set pass_reward to the function that checks answers."
    )


def _measure(groups: list[GroupSummary], part: TaskPart, too_long: int) -> dict[str, float]:
    settings, size = part.settings, part.settings.num_generations_eval
    # Samples of one prompt aren't independent, so errors are taken over prompts.
    by_prompt: dict[str, list[float]] = {}
    for group in groups if settings.is_rewarded else ():
        if rewards := [reward for reward in group.rewards if reward is not None]:
            by_prompt.setdefault("reward", []).append(fmean(rewards))
        if any(score is not None for score in part.graded(group)):
            passed = part.passes(group)
            for k in pass_ks(size):
                by_prompt.setdefault(f"pass@{k}", []).append(pass_at(k, passed, size))
    metrics: dict[str, float] = {"prompts": len(groups)}
    for key, values in by_prompt.items():
        metrics[key] = fmean(values)
        if len(values) > 1:
            metrics[f"{key}_stderr"] = stdev(values) / math.sqrt(len(values))
    others, scored = group_metrics(groups), len(by_prompt.get("pass@1", ()))
    coverage = {
        FAILED: others[FAILED],
        "prompts/failed": sum(group.all_failed for group in groups) - too_long,
        "prompts/too_long": too_long,
        "prompts/unscored": len(groups) - scored if settings.is_rewarded else 0,
    }
    return metrics | coverage | others
