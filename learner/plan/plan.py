"""Everything that is read and checked before a model loads or an actor starts."""

import asyncio
import math
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from functools import cached_property
from importlib.util import find_spec
from typing import Any

from env_runners.episodes.envs import EnvFailure, EnvThread
from env_runners.episodes.player import Rules, reset, row_turn
from env_runners.prompts.chat import Turn
from env_runners.records import Sampling, Task, derive_seed
from learner.data.rows import Rows, load_rows
from learner.data.tasks import NoRows, TaskSource
from learner.models import lora
from learner.models.source import ModelSource, inspect_model, need_bitsandbytes
from learner.monitoring import trackers
from learner.monitoring.logs import activity, logger
from learner.plan import environments
from learner.plan.memory import Workload
from learner.plan.recipe import Recipe
from learner.settings.validation import Settings
from rewards.errors import InputError, blaming, suggestion
from rewards.specs import check_columns, prepare

ROWS_TRIED_AT_START = 1000
IMAGES_TRIED_AT_START = 8
EPISODES_EVALUATED = 100  # of an env without a dataset


@dataclass(frozen=True)
class Plan:
    settings: Settings
    model: ModelSource
    rules: Rules
    trains: bool
    _longest_prompts: dict[str, int] = field(default_factory=dict)  # of those tried, by key

    @classmethod
    def of(cls, settings: Settings, training: bool = True) -> "Plan":
        activity.info("reading the model's config and the data")
        needed = "dataset" if training else "eval_dataset"
        if settings.env is None and getattr(settings, needed) is None:
            raise InputError(f"{needed} isn't set. Give a file, a folder or a Hub id, or set env.")
        if training and settings.dataset is None and settings.iterations is None:
            raise InputError("iterations isn't set, and without a dataset it has no default.")
        if settings.env is None and not settings.rewards:
            raise InputError("rewards is empty. Give a built-in's name or file.py:function.")
        if training and settings.optim == "adamw_8bit":
            need_bitsandbytes("optim: adamw_8bit")
        trackers.check_installed(settings.report_to if training else ())
        rewards = prepare(settings.rewards)
        names = [reward.name for reward in rewards]
        if settings.pass_reward not in (None, *names):
            raise InputError(
                f"pass_reward is {settings.pass_reward!r}, but the rewards are {', '.join(names)}."
                + suggestion(settings.pass_reward, names)
            )
        model = inspect_model(settings)
        rules = environments.rules(
            settings, rewards, model.chat, _prompt_limit(settings, model.context)
        )
        plan = cls(settings, model, rules, training)
        # Reading these checks them.
        _ = plan.evaluation, training and plan.recipe
        for warning in settings.ignored():
            logger.warning(warning)
        closer = settings.chat_template and model.chat.turns.unknown_closer()
        if closer and closer not in (settings.stop or ()):
            logger.warning(
                f"chat_template ends a reply with {closer}, which isn't one of the model's tokens, "
                "so replies won't end there. Use the model's own end token, or list it under stop."
            )
        if training and model.spec.lora and (frozen := lora.left_out(model.skeleton)):
            logger.info(f"LoRA leaves out {', '.join(frozen)}.")
        if training and settings.filters:
            logger.warning(
                f"With {' and '.join(settings.filters)}, the sampler's probabilities are higher "
                "than the learner's, which biases the importance ratio below 1. A sampler with the "
                "wrong weights can't be told from that, so it won't stop the run."
            )
        return plan

    @property
    def context(self) -> int:
        return self.rules.max_prompt_length + self.settings.max_completion_length

    @property
    def workload(self) -> Workload:
        """What an env says between the replies is unknown, and is left to the update's retry."""
        settings, model, measured = self.settings, self.model, self._longest_prompts
        prompt = measured["dataset"] if self.trains else max(measured.values())
        prompt = min(prompt, self.rules.max_prompt_length)
        longest = min(self.context, prompt + self.rules.max_turns * settings.max_completion_length)
        vllm = settings.engine == "vllm" or (settings.engine == "auto" and bool(find_spec("vllm")))
        return Workload(settings, model.spec, model.shape, self.context, prompt, longest, vllm)

    @property
    def has_images(self) -> bool:
        """Whether the model may be shown any."""
        sources = [*self.evaluation.values(), *([self.training] if self.trains else [])]
        possible = self.settings.env is not None or any(s.rows.has_images for s in sources)
        return possible and self.model.chat.vision is not None

    @property
    def sampling(self) -> Sampling:
        s = self.settings
        filters = s.top_p, s.top_k or 0, s.min_p or 0.0
        return Sampling(s.max_completion_length, s.temperature, *filters, tuple(s.stop or ()))

    @cached_property
    def training(self) -> TaskSource:
        s = self.settings
        return self._source("dataset", s.dataset, "train", s.num_generations, self.sampling, s.seed)

    @cached_property
    def evaluation(self) -> dict[str, TaskSource]:
        """By name. A single set has the empty name."""
        s = self.settings
        if not s.can_evaluate:
            return {}
        named = type(s.eval_dataset) is dict and "source" not in s.eval_dataset
        default = s.temperature if s.num_generations_eval > 1 else 0
        temperature = default if s.eval_temperature is None else s.eval_temperature
        rest = s.num_generations_eval, replace(self.sampling, temperature=temperature)
        seed = derive_seed(s.seed, 0, 0)  # unrelated to any training task's
        return {
            str(name): self._source(f"eval_dataset {name}".strip(), source, "test", *rest, seed)
            for name, source in (s.eval_dataset if named else {"": s.eval_dataset}).items()
        }

    @cached_property
    def recipe(self) -> Recipe:
        one_pass = math.ceil(len(self.training.rows) / self.settings.prompts_per_iteration)
        return Recipe.of(self.settings, self.settings.iterations or one_pass)

    def first_turn(self, task: Task) -> Turn:
        """What the model is shown first, from an env made in this process."""

        async def start() -> Turn:
            env = EnvThread(self.rules.make_env, self.rules.timeout_s)
            try:
                return await env.run(lambda own: reset(own, task, row_turn(task.row)))
            finally:
                env.close()

        try:
            with ThreadPoolExecutor(1) as thread:  # A notebook's own thread has a loop running.
                turn = thread.submit(asyncio.run, start()).result()
            self.model.chat.begin(turn)
        except (EnvFailure, InputError) as error:
            raise InputError(f"env: starting it, on {task.row.origin}, {error}") from None
        return turn

    def _source(
        self, key: str, source: Any, split: str, size: int, sampling: Sampling, seed: int
    ) -> TaskSource:
        settings, shown = self.settings, self.settings.env is None
        rows: Rows | NoRows = NoRows(settings.max_eval_prompts or EPISODES_EVALUATED)
        if source is not None:
            rows = load_rows(source, key, split, needs_prompt=shown)
        with blaming(key):
            check_columns(self.rules.rewards, rows.column_names)
        tasks = TaskSource(
            key, rows, self.model.chat, self.rules.max_prompt_length, size, sampling, seed, shown
        )
        first, _ = tasks.one_pass(IMAGES_TRIED_AT_START if rows.has_images else ROWS_TRIED_AT_START)
        if not shown:
            self._longest_prompts[key] = len(self.model.chat.begin(self.first_turn(first[0])).ids)
            return tasks
        self._longest_prompts[key] = max(tasks.prompt_length(task.row) for task in first)
        strings = (t.row for t in first if isinstance(t.row.prompt, str) and not t.row.images)
        plain = next(strings, None)
        if plain and self.settings.system_prompt is not None:
            logger.warning(
                f"system_prompt isn't added to prompts that are plain strings, as in "
                f"{plain.origin}. To make them user messages, name the column question."
            )
        return tasks


def _prompt_limit(settings: Settings, context: int) -> int:
    room = context - settings.max_completion_length
    if room < (settings.max_prompt_length or 1):
        prompt = settings.max_prompt_length
        raise InputError(
            f"max_completion_length ({settings.max_completion_length}) and "
            f"{f'max_prompt_length ({prompt})' if prompt else 'a prompt'} don't fit the model's "
            f"context of {context} tokens. Lower them."
        )
    return settings.max_prompt_length or room
