"""For `cohort check`: whether a run can learn.

What rules learning out is an `InputError`. What only leaves it unproven is a `CheckWarning`.
"""

from collections.abc import Iterator
from contextlib import closing
from dataclasses import replace
from itertools import islice

import numpy as np

from env_runners.group_summary import GroupSummary
from env_runners.records import Group, Task
from learner.cli.mock_replies import MockRolloutWorker, likely_replies
from learner.data.tasks import TaskSource
from learner.driver.advantages import AdvantageEstimator
from learner.plan.plan import Plan
from learner.plan.task_parts import TaskPart
from rewards.base.errors import InputError

LOWEST_LR = 1e-12  # In fp32, smaller steps are rounded away.
ROWS_TRIED, ROWS_TRIED_WITH_USERS_CODE = 8, 2  # with every stand-in
ROWS_SCORED, IMAGES_SCORED = 1000, 100  # in search of one that a function applies to


class CheckWarning(str):
    """A warning, after which the check can't say that it found no mistake."""


def check_keys(plan: Plan) -> None:
    settings = plan.settings
    if float(settings.lr) < LOWEST_LR:
        raise InputError(f"lr is {settings.lr:g}, so no weight can change. Raise it.")
    if settings.top_p * len(plan.model.chat.tokenizer) <= 1:
        raise InputError(
            f"top_p is {settings.top_p:g}, which leaves one token to choose from, so nothing can "
            "be learned. Raise it."
        )


def check_part(plan: Plan, estimator: AdvantageEstimator, part: TaskPart) -> Iterator[str]:
    if not _teacher_teaches(plan):
        _refuse_no_signal(plan, part)
    if not part.settings.is_rewarded:
        return
    with closing(MockRolloutWorker(part.episode_config)) as worker:
        groups = _until_one_teaches(estimator, part, worker)
        yield from _unscored(part, part.training, groups)
        if not groups or not _teaches(estimator, groups[-1]):
            yield from _no_difference(plan, part, groups)
        for source in () if part.settings.has_episodes else part.evaluation.values():
            yield from _unscored(part, source, _one_group(worker, next(_tasks(part, source, 1))))


def _teacher_teaches(plan: Plan) -> bool:
    settings = plan.settings
    is_another = settings.teacher_model_id != settings.model_id or settings.model_revision
    return bool(plan.teacher and settings.teacher_weight and is_another)


def _refuse_no_signal(plan: Plan, part: TaskPart) -> None:
    settings, weights = part.settings, part.reward_weights
    if settings.advantage_fn and settings.is_rewarded:  # It may go by lengths or by single scores.
        return
    if not settings.is_rewarded or settings.num_generations == 1:
        teacher = (
            "the teacher is the model itself" if settings.teacher_weight else "teacher_weight is 0"
        )
        rewards = "num_generations is 1" if settings.is_rewarded else "rewards is empty"
        raise InputError(f"Nothing can be learned, since {rewards} and {teacher}. Change either.")
    if not any(weights.values()):
        raise InputError(
            f"Nothing can be learned, since the weight of every reward ({', '.join(weights)}) is "
            "0. Give one a weight."
        )


def _tasks(part: TaskPart, source: TaskSource, count: int) -> Iterator[Task]:
    size = max(2, part.settings.num_generations)
    return (
        replace(task, size=size) for task in islice(source.tasks(), min(count, len(source.rows)))
    )


def _one_group(worker: MockRolloutWorker, task: Task) -> list[Group]:
    """It is empty if the prompt is too long."""
    return list(worker.groups(task, likely_replies(task, ())[: task.size - 1]))


def _until_one_teaches(
    estimator: AdvantageEstimator, part: TaskPart, worker: MockRolloutWorker
) -> list[Group]:
    groups = []
    count = ROWS_TRIED_WITH_USERS_CODE if part.settings.has_episodes else ROWS_TRIED
    for task in _tasks(part, part.training, count):
        for group in worker.groups(task, likely_replies(task, part.settings.env_actions or ())):
            groups.append(group)
            if _teaches(estimator, group):
                return groups
    return groups


def _teaches(estimator: AdvantageEstimator, group: Group) -> bool:
    """Whether an episode that is trained on has an advantage."""
    settings, summary = estimator.settings, GroupSummary.of(group)
    batch = settings.prompts_per_iteration
    advantages = estimator([group.task] * batch, [summary] * batch)[0]
    masked = (settings.mask_truncated_completions and cut for cut in summary.cut)
    return any(np.any(own) and not mask for own, mask in zip(advantages, masked, strict=True))


def _no_difference(plan: Plan, part: TaskPart, groups: list[Group]) -> Iterator[str]:
    if not groups:
        yield CheckWarning("Warning: every prompt that was tried is over max_prompt_length.")
    elif all(len(group.failed) == group.task.size for group in groups):
        failure = groups[0].env_failure or groups[0].scores.failure
        yield CheckWarning(f"Warning: every episode with stand-in replies failed. {failure}")
    elif not _teacher_teaches(plan):
        rewards = sorted({one for group in groups for one in group.rewards if one is not None})
        masks = plan.settings.mask_truncated_completions
        yield CheckWarning(
            f"Warning: none of {sum(group.task.size for group in groups)} stand-in episodes"
            f"{' that mask_truncated_completions leaves' * masks} got an advantage over its group. "
            f"Their rewards were {rewards[:5] or None}. Nothing is learned unless real replies do "
            "differ, so make sure that a right one scores more, and fits max_completion_length "
            f"({part.settings.max_completion_length})."
        )


def _unscored(part: TaskPart, source: TaskSource, groups: list[Group]) -> Iterator[str]:
    """Looks through more rows for one that each function scores, if it scored none of `groups`."""
    rewards = [reward for reward in part.episode_config.rewards if not _scores(reward.name, groups)]
    if not rewards:
        return
    count = IMAGES_SCORED if source.rows.has_images else ROWS_SCORED
    count = min(
        ROWS_TRIED_WITH_USERS_CODE if part.settings.has_episodes else count, len(source.rows)
    )
    names = [reward.name for reward in rewards]
    with closing(MockRolloutWorker(replace(part.episode_config, rewards=rewards))) as worker:
        for task in _tasks(part, source, count):
            groups = _one_group(worker, task)
            if not (names := [name for name in names if not _scores(name, groups)]):
                return
    rows = f"any of its {count:,} rows" if count == len(source.rows) else f"{count:,} random rows"
    columns = f"{task.row.origin} has {task.row.columns!r:.300}"
    found = f"{source.key}: {', '.join(names)} gave no score for {rows}; {columns}."
    remedy = "Mend the gold or the function: None means that it doesn't apply."
    counted = {name for name, weight in part.reward_weights.items() if weight}
    if counted <= set(names):
        raise InputError(f"{found} So no reward can score any row. {remedy}")
    yield CheckWarning(f"Warning: {found} {remedy}")


def _scores(name: str, groups: list[Group]) -> bool:
    """The 0 of a completion that the function failed on is no score."""
    return any(
        sum(score is not None for score in scores.by_function[name]) > scores.failures[name]
        for scores in (group.scores for group in groups)
    )
