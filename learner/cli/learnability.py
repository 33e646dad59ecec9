"""For `cohort check`: finds out, from mock replies, whether a run can learn.

What rules learning out is an `InputError`. What only leaves it unproven is a `CheckWarning`.
"""

import asyncio
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import replace
from itertools import cycle, islice
from typing import cast

import numpy as np

from env_runners.engines.base import Engine
from env_runners.episodes.episode_config import EpisodeConfig
from env_runners.episodes.group_rollout import RolloutWorker
from env_runners.group_summary import GroupSummary
from env_runners.records import Group, Task
from learner.cli.dry_run import AN_ANSWER, NO_ANSWER, CheckWarning
from learner.cli.mock_engine import MockEngine
from learner.cli.solution_check import solution_reply
from learner.data.task_stream import TaskSource
from learner.driver.advantages import AdvantageEstimator
from learner.plan.plan import AUTO_RATES, Plan
from learner.plan.task_parts import TaskPart
from rewards.base.errors import InputError
from rewards.builtin.answer_extraction import marked
from rewards.builtin.gold_answers import accepted

LOWEST_LR = 1e-12  # In fp32, smaller steps are rounded away.
ROWS_TRIED, ROWS_TRIED_WITH_USERS_CODE = 8, 2  # with every mock reply
ROWS_SCORED, IMAGES_SCORED = 1000, 100  # in search of one that a function applies to
MAX_VALUES = 6  # of a row, tried as replies
FORMATS = ("{}", "\\boxed{{{}}}", "<think>\nSo.\n</think>\n<answer>\n{}\n</answer>", "#### {}")
GUESSES = (AN_ANSWER, *"0123456789", "yes", "A", "", '{"answer": 42}', "First we think.\n" * 200)


class MockRollouts:
    """The run's own rollout worker, on a `MockEngine`."""

    def __init__(self, config: EpisodeConfig) -> None:
        self._engine = MockEngine(config.chat, stops=True)
        self._worker = RolloutWorker(config, cast(Engine, self._engine))
        self._loop = asyncio.Runner()

    def groups(self, task: Task, replies: Sequence[str]) -> Iterator[Group]:
        """Yields groups until the replies are used up. Each also has a wrong reply, to beat."""
        for start in range(0, len(replies), task.size - 1):
            self._engine.replies = cycle([NO_ANSWER, *replies[start : start + task.size - 1]])
            if isinstance(group := self._loop.run(self._worker.rollout_group(task)), Group):
                yield group

    def first_group(self, task: Task) -> list[Group]:
        """Returns one group of the likeliest replies, or none if the prompt is too long."""
        return list(self.groups(task, _likely_replies(task, ())[: task.size - 1]))

    def close(self) -> None:
        self._worker.close()
        self._loop.close()


def _likely_replies(task: Task, actions: Sequence[str]) -> list[str]:
    """Returns an env's actions, the row's values in the usual answer formats, and some guesses."""
    columns = sorted(
        task.row.columns.items(), key=lambda pair: pair[0] not in ("answer", "solution")
    )
    cells = [cell for _, cell in columns if isinstance(cell, str | int | float | list | dict)]
    texts = [text for cell in cells for text in accepted(cell)[:1]]
    values = [marked(text) or text for text in texts][:MAX_VALUES] or ["42"]
    formatted = [form.format(values[0]) for form in FORMATS]
    solutions = filter(None, [solution_reply(task.row)])
    return list(dict.fromkeys([*actions, *formatted, *solutions, *values, *texts[:1], *GUESSES]))


def check_keys(plan: Plan) -> None:
    """Refuses the values of run-wide keys that rule learning out."""
    settings = plan.settings
    for key in filter(settings.uses, AUTO_RATES):
        if (rate := getattr(settings, key)) < LOWEST_LR:
            raise InputError(f"{key} is {rate:g}, so no weight can change. Raise it.")
    if settings.top_p * len(plan.model.chat.tokenizer) <= 1:
        raise InputError(
            f"top_p is {settings.top_p:g}, which leaves one token to choose from, so nothing can "
            "be learned. Raise it."
        )


def check_part(plan: Plan, estimator: AdvantageEstimator, part: TaskPart) -> Iterator[str]:
    """Yields warnings unless a mock reply gets an advantage and each reward scores some row."""
    if not _has_useful_teacher(plan):
        _refuse_no_signal(plan, part)
    if not part.settings.is_rewarded:
        return
    with closing(MockRollouts(part.episode_config)) as worker:
        groups = _groups_until_an_advantage(estimator, part, worker)
        yield from _check_rewards_apply(part, part.training, groups)
        if not groups or not _has_advantage(estimator, groups[-1]):
            yield from _explain_no_advantage(plan, part, groups)
        for source in () if part.settings.has_episodes else part.evaluation.values():
            yield from _check_rewards_apply(
                part, source, worker.first_group(next(_tasks(part, source, 1)))
            )


def _has_useful_teacher(plan: Plan) -> bool:
    settings = plan.settings
    is_another = settings.teacher_model_id != settings.model_id or settings.model_revision
    knows_more = (plan.teacher and is_another) or settings.teacher_hint
    return bool(knows_more and settings.teacher_weight)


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


def _groups_until_an_advantage(
    estimator: AdvantageEstimator, part: TaskPart, worker: MockRollouts
) -> list[Group]:
    groups = []
    count = ROWS_TRIED_WITH_USERS_CODE if part.settings.has_episodes else ROWS_TRIED
    for task in _tasks(part, part.training, count):
        for group in worker.groups(task, _likely_replies(task, part.settings.env_actions or ())):
            groups.append(group)
            if _has_advantage(estimator, group):
                return groups
    return groups


def _has_advantage(estimator: AdvantageEstimator, group: Group) -> bool:
    """Returns whether an episode that would be trained on has a non-zero advantage."""
    settings, summary = estimator.settings, GroupSummary.of(group)
    batch = settings.prompts_per_iteration
    advantages = estimator([group.task] * batch, [summary] * batch)[0]
    masked = (settings.mask_truncated_completions and cut for cut in summary.cut)
    return any(np.any(own) and not mask for own, mask in zip(advantages, masked, strict=True))


def _explain_no_advantage(plan: Plan, part: TaskPart, groups: list[Group]) -> Iterator[str]:
    if not groups:
        yield CheckWarning("Warning: every prompt that was tried is over max_prompt_length.")
    elif all(len(group.failed) == group.task.size for group in groups):
        failure = groups[0].env_failure or groups[0].scores.failure
        yield CheckWarning(f"Warning: every episode with stand-in replies failed. {failure}")
    elif not _has_useful_teacher(plan):
        rewards = sorted({one for group in groups for one in group.rewards if one is not None})
        masks = plan.settings.mask_truncated_completions
        yield CheckWarning(
            f"Warning: none of {sum(group.task.size for group in groups)} stand-in episodes"
            f"{' that mask_truncated_completions leaves' * masks} got an advantage over its group. "
            f"Their rewards were {rewards[:5] or None}. Nothing is learned unless real replies do "
            "differ, so make sure that a right one scores more, and fits max_completion_length "
            f"({part.settings.max_completion_length})."
        )


def _check_rewards_apply(part: TaskPart, source: TaskSource, groups: list[Group]) -> Iterator[str]:
    """Reports each reward that scored none of `groups`, and scores none of many more rows."""
    rewards = [
        reward for reward in part.episode_config.rewards if not _has_scored(reward.name, groups)
    ]
    if not rewards:
        return
    count = IMAGES_SCORED if source.rows.has_images else ROWS_SCORED
    count = min(
        ROWS_TRIED_WITH_USERS_CODE if part.settings.has_episodes else count, len(source.rows)
    )
    names = [reward.name for reward in rewards]
    with closing(MockRollouts(replace(part.episode_config, rewards=rewards))) as worker:
        for task in _tasks(part, source, count):
            groups = worker.first_group(task)
            if not (names := [name for name in names if not _has_scored(name, groups)]):
                return
    rows = f"any of its {count:,} rows" if count == len(source.rows) else f"{count:,} random rows"
    columns = f"{task.row.origin} has {task.row.columns!r:.300}"
    found = f"{source.key}: {', '.join(names)} gave no score for {rows}; {columns}."
    remedy = "Mend the gold or the function: None means that it doesn't apply."
    counted = {name for name, weight in part.reward_weights.items() if weight}
    if counted <= set(names):
        raise InputError(f"{found} So no reward can score any row. {remedy}")
    yield CheckWarning(f"Warning: {found} {remedy}")


def _has_scored(name: str, groups: list[Group]) -> bool:
    """Returns whether a reward scored any completion. The 0 of a failure doesn't count."""
    return any(
        sum(score is not None for score in scores.by_function[name]) > scores.failures[name]
        for scores in (group.scores for group in groups)
    )
