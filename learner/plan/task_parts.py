"""`TaskPart`: one part of a run's mixture, with its data, episode config and rewards checked."""

import asyncio
import zlib
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from env_runners.episodes.admission import Admission
from env_runners.episodes.env_calls import reset
from env_runners.episodes.env_thread import EnvFailure, EnvThread
from env_runners.episodes.episode_config import EpisodeConfig, row_turn
from env_runners.group_summary import ENV, GroupSummary
from env_runners.prompts.chat import CHARS_PER_TOKEN, Chat, Turn
from env_runners.prompts.messages import text_of
from env_runners.prompts.turn_delimiters import QUESTION
from env_runners.records import Sampling, Task, derive_seed
from learner.data.rows import Rows, load_rows
from learner.data.task_stream import NoRows, TaskSource
from learner.models.identity import Commits
from learner.monitoring.logs import logger
from learner.plan import episode_configs
from learner.plan.hints import hint_column
from learner.plan.sandboxing import check_tests
from learner.settings.validation import Settings
from rewards.base.errors import InputError, error_context, suggestion
from rewards.sandbox.selection import Sandbox
from rewards.specs import Reward, check_columns, prepare

ROWS_TRIED_AT_START = 1000
IMAGES_TRIED_AT_START = 8
EPISODES_EVALUATED = 100  # of an env or an agent without a dataset


def within(name: str, mixed: bool) -> AbstractContextManager[None]:
    """Prefixes an `InputError` with the part's name, if the run has a mixture."""
    return error_context(f"mixture: {name}") if mixed else nullcontext()


def checked_rewards(
    settings: Settings, training: bool, commits: Commits | None = None
) -> list[Reward]:
    """Loads a part's rewards, and checks all its keys that don't need the model."""
    samples = training and settings.iterations != 0
    if samples and not settings.has_tasks:
        raise InputError(
            "dataset isn't set. Give a file, a folder or a Hub id, or set env or agent."
        )
    if not settings.is_rewarded:
        remedy = "Give a built-in's name or file.py:function."
        if not training or (samples and not settings.has_teacher):
            raise InputError(f"rewards is empty. {remedy}")
        if settings.can_evaluate and not settings.teacher_judges_evaluation:
            raise InputError(f"rewards is empty, so nothing can score eval_dataset. {remedy}")
    pin = (Commits() if commits is None else commits).of
    rewards = prepare(settings.rewards, pin, Sandbox.of(settings.sandbox))
    names = [reward.name for reward in rewards]
    known = {"pass_reward": names, "dynamic_sampling_reward": names + [ENV] * settings.has_episodes}
    for key, names in known.items():
        if (name := getattr(settings, key)) not in (None, *names):
            raise InputError(
                f"{key} is {name!r}, but the rewards are {', '.join(names) or 'none'}."
                + suggestion(name, names)
            )
    return rewards


@dataclass(frozen=True)
class TaskPart:
    """One part of a mixture. A run without a mixture has a single part."""

    name: str
    mixed: bool
    weight: float
    settings: Settings
    episode_config: EpisodeConfig
    longest_prompts: dict[str, int] = field(default_factory=dict)  # of those tried, by key

    @classmethod
    def of(
        cls,
        name: str,
        mixed: bool,
        weight: float,
        settings: Settings,
        rewards: list[Reward],
        chat: Chat,
        context: int,
    ) -> "TaskPart":
        limit = _prompt_limit(settings, context)
        episode_config = episode_configs.episode_config(settings, rewards, chat, limit)
        hinted = context - settings.max_completion_length  # No engine has to hold it.
        episode_config = replace(episode_config, max_hinted_length=hinted)
        closer = settings.chat_template and episode_config.chat.turns.unknown_closer()
        if closer and closer not in (settings.stop or ()):
            logger.warning(
                f"chat_template ends a reply with {closer}, which isn't one of the model's tokens, "
                "so replies won't end there. Use the model's own end token, or list it under stop."
            )
        return cls(name, mixed, weight, settings, episode_config)

    @property
    def context(self) -> int:
        return self.episode_config.max_prompt_length + self.settings.max_completion_length

    @property
    def reward_weights(self) -> dict[str, float]:
        own = {ENV: 1.0} if self.settings.has_episodes else {}
        return own | {reward.name: reward.weight for reward in self.episode_config.rewards}

    def has_signal(self, group: GroupSummary) -> bool:
        """Returns whether dynamic sampling keeps a group, as it does any that has no rewards."""
        compared = self.settings.is_rewarded and self.settings.num_generations > 1
        return not compared or group.varies(self.settings.dynamic_sampling_reward)

    def compared(self, group: GroupSummary) -> list[float]:
        """Lists the scores whose differences count as signal."""
        name = self.settings.dynamic_sampling_reward
        return [s for s in (group.all_scores[name] if name else group.rewards) if s is not None]

    def graded(self, group: GroupSummary) -> Sequence[float | None]:
        """Lists the scores that decide whether each completion passes."""
        name = self.settings.pass_reward
        return group.scores.by_function[name] if name else group.rewards

    def passable(self, group: GroupSummary) -> list[float]:
        """Lists the scores that may pass. A failure's or a missing reward's never does."""
        unrewarded = () if self.settings.pass_reward else group.unrewarded
        return [
            score
            for index, score in enumerate(self.graded(group))
            if score is not None
            and index not in group.failed
            and (score > 0 or index not in unrewarded)
        ]

    def passes(self, group: GroupSummary) -> int:
        return sum(score >= self.settings.pass_threshold for score in self.passable(group))

    def lengths(self, trains: bool) -> tuple[int, int]:
        """Returns the longest prompt and sample to expect, not counting observations."""
        measured = self.longest_prompts
        prompt = measured.get("dataset", 0) if trains else max(measured.values(), default=0)
        prompt = min(prompt, self.episode_config.max_prompt_length)
        replies = self.episode_config.max_turns * self.settings.max_completion_length
        return prompt, min(self.context, prompt + replies)

    @property
    def sampling(self) -> Sampling:
        s = self.settings
        filters = s.top_p, s.top_k or 0, s.min_p or 0.0
        return Sampling(s.max_completion_length, s.temperature, *filters, tuple(s.stop or ()))

    @property
    def _seed(self) -> int:
        """The part's seed. It goes by name, so adding a part leaves the others' prompts alone."""
        seed = self.settings.seed
        return derive_seed(seed, zlib.crc32(self.name.encode()), 0, 0) if self.mixed else seed

    @cached_property
    def training(self) -> TaskSource:
        s = self.settings
        tasks = self._source(
            "dataset", s.dataset, "train", s.num_generations, self.sampling, self._seed
        )
        return replace(tasks, hint_column=hint_column(s.teacher_hint, tasks.rows.column_names))

    @cached_property
    def evaluation(self) -> dict[str, TaskSource]:
        """The held-out sets, by name. A single set has the empty name."""
        s = self.settings
        if not s.can_evaluate:
            return {}
        default = s.temperature if s.num_generations_eval > 1 or not s.is_rewarded else 0
        temperature = default if s.eval_temperature is None else s.eval_temperature
        rest = s.num_generations_eval, replace(self.sampling, temperature=temperature)
        seed = derive_seed(self._seed, 0, 0)  # unrelated to any training task's
        return {
            name: self._source(f"eval_dataset {name}".strip(), source, "test", *rest, seed)
            for name, source in s.eval_sources.items()
        }

    def first_turn(self, task: Task) -> Turn:
        """Resets an env in this process, and returns its first observation."""

        async def first() -> Turn:
            shown = row_turn(task.row)
            env = EnvThread(self.episode_config.make_env, self.episode_config.timeout_s, task.seed)
            try:
                start = await Admission().admit(env, lambda own: reset(own, task, shown))
                return start.turn._replace(template_kwargs=shown.template_kwargs)
            finally:
                env.close()

        try:
            with ThreadPoolExecutor(1) as thread:  # A notebook's own thread has a loop running.
                turn = thread.submit(asyncio.run, first()).result()
            self.episode_config.chat.begin(turn)
        except (EnvFailure, InputError) as error:
            raise InputError(f"env: starting it, on {task.row.origin}, {error}") from None
        return turn

    def _source(
        self, key: str, source: Any, split: str, size: int, sampling: Sampling, seed: int
    ) -> TaskSource:
        settings, shown = self.settings, not self.settings.has_episodes
        rows: Rows | NoRows = NoRows(settings.max_eval_prompts or EPISODES_EVALUATED)
        if source is not None:
            rows = load_rows(source, key, split, needs_prompt=shown)
        with error_context(key):
            check_columns(self.episode_config.rewards, rows.column_names)
        chat, limit = self.episode_config.chat, self.episode_config.max_prompt_length
        tasks = TaskSource(key, rows, chat, limit, size, sampling, seed, shown, self.name)
        first = tasks.first_epoch(IMAGES_TRIED_AT_START if rows.has_images else ROWS_TRIED_AT_START)
        with error_context(key):
            check_tests(self.episode_config.rewards, (task.row for task in first))
        self.longest_prompts[key] = self._check_prompts(tasks, first)
        return tasks

    def _check_prompts(self, tasks: TaskSource, first: list[Task]) -> int:
        """Renders the first tasks' prompts, and returns the longest one's tokens."""
        chat, rows, limit = tasks.chat, tasks.rows, tasks.max_prompt_length
        if self.episode_config.agent:  # Its prompts are likely to hold the row's.
            texts = ("".join(map(text_of, Turn(task.row.prompt).messages)) for task in first)
            longest = max(texts, key=len)[: limit * CHARS_PER_TOKEN]
            return len(chat.tokenizer.tokenize(longest))
        for row in rows.template_check_rows() if isinstance(rows, Rows) else ():
            with tasks.error_context(row):
                chat.begin(Turn([QUESTION], (), row.template_kwargs))
        if not tasks.shown:
            return len(chat.begin(self.first_turn(first[0])).ids)
        strings = (t.row for t in first if isinstance(t.row.prompt, str) and not t.row.images)
        plain = next(strings, None)
        if plain and self.settings.system_prompt is not None:
            logger.warning(
                f"system_prompt isn't added to prompts that are plain strings, as in "
                f"{plain.origin}. To make them user messages, name the column question."
            )
        return max(tasks.prompt_length(task.row) for task in first)


def _prompt_limit(settings: Settings, context: int) -> int:
    available = context - settings.max_completion_length
    if available < (settings.max_prompt_length or 1):
        prompt = settings.max_prompt_length
        raise InputError(
            f"max_completion_length ({settings.max_completion_length}) and "
            f"{f'max_prompt_length ({prompt})' if prompt else 'a prompt'} don't fit the model's "
            f"context of {context} tokens. Lower them."
        )
    return settings.max_prompt_length or available
