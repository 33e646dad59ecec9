"""The episode loop: the model and an env take turns."""

import math
from copy import deepcopy
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from env_runners.engines.base import Completion, Engine
from env_runners.episodes import env_info
from env_runners.episodes.envs import TURN, EnvFailure, EnvThread, group_seed
from env_runners.episodes.episode_config import EpisodeConfig, EpisodeResult, row_with_prompt
from env_runners.episodes.observations import to_turn
from env_runners.models.expert_routing import NO_ROUTES, Routes
from env_runners.prompts.chat import Context, TooLong, Turn
from env_runners.prompts.row import Message
from env_runners.prompts.vision_processor import Memo
from env_runners.records import Dropped, Ending, Episode, Task, TokenPath, derive_seed
from rewards.base.errors import InputError, error_context


class _Step(NamedTuple):
    turn: Turn
    reward: float | None
    ending: Ending | None
    message: Message | None  # the reply, with its calls read
    invalid: bool
    tool_errors: int
    metrics: dict[str, float]


@dataclass(eq=False)
class _Trajectory:
    first: Turn
    context: Context
    sampled: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    versions: list[int] = field(default_factory=list)
    messages: list[Message] = field(default_factory=list)
    rewards: list[float | None] = field(default_factory=list)
    metrics: dict[str, float] = field(default_factory=dict)
    routes: Routes = NO_ROUTES
    cut: bool = False
    invalid_actions: int = 0
    tool_errors: int = 0
    ending: Ending = "failed"

    def add(self, reply: Completion, text: str) -> None:
        ids, visual = self.context
        self.sampled += range(len(ids), len(ids) + len(reply.ids))
        self.context = Context(ids + reply.ids, visual)
        self.logprobs += reply.logprobs
        self.versions += reply.versions
        self.messages.append({"role": "assistant", "content": text})
        self.routes = reply.routes
        self.cut |= reply.cut

    def episode(self) -> Episode:
        ids, sampled, versions = map(np.array, (self.context.ids, self.sampled, self.versions))
        logprobs = np.array(self.logprobs, dtype=np.float32)
        path = TokenPath(ids, sampled, logprobs, versions, self.context.visual, self.routes)
        each = [reward or 0.0 for reward in self.rewards]
        reward = sum(each) if set(self.rewards) - {None} else None
        counts = self.invalid_actions, self.tool_errors
        return Episode([path], self.messages, self.ending, self.cut, reward, *counts, each)


class EnvEpisodes:
    def __init__(self, episode_config: EpisodeConfig, engine: Engine) -> None:
        self._config, self._chat, self._engine = episode_config, episode_config.chat, engine
        self._envs: set[EnvThread] = set()

    @property
    def deadline(self) -> float:
        return max((env.deadline for env in self._envs.copy()), default=0.0)

    async def run_episode(
        self, task: Task, index: int, shown: Turn, memo: Memo
    ) -> EpisodeResult | Dropped:
        self._envs.add(env := EnvThread(self._config.make_env, self._config.timeout_s, task.seed))
        try:
            try:
                first, metrics = await env.run(lambda own: reset(own, task, shown))
            except EnvFailure as failure:
                failed = f"The env's reset, on {task.row.origin}, {failure}"
                return EpisodeResult(Episode([], [], "failed"), Turn([]), {}, failed)
            try:
                with error_context(task.row.origin):
                    context = self._chat.begin(first, memo, self._config.max_prompt_length)
            except TooLong:
                return Dropped(task, "too_long", f"{task.row.origin} has more tokens")
            play, failed = _Trajectory(first, context, metrics=metrics), ""
            try:
                play.ending = await self._take_turns(env, play, task, index, memo)
            except EnvFailure as failure:
                failed = f"The env's step, on {task.row.origin}, {failure}"
            return EpisodeResult(play.episode(), self._chat.complete(first), play.metrics, failed)
        finally:
            self._envs.remove(env)
            env.close()

    async def _take_turns(
        self, env: EnvThread, play: _Trajectory, task: Task, index: int, memo: Memo
    ) -> Ending:
        """Alternate replies and env steps. Ids are only appended, so nothing is re-tokenised."""
        turns, limit = self._config.max_turns, self._config.max_prompt_length
        for number in range(1, turns + 1):
            seed, (ids, visual) = derive_seed(task.seed, index, number), play.context
            owner = play if turns > 1 else None
            reply = await self._engine.generate(
                ids, task.sampling, seed, visual, play.routes, owner
            )
            prefill = play.first.prefill if number == 1 else None
            play.add(reply, action := self._chat.reply(ids, reply.ids, prefill or ""))

            step = await env.run(lambda own: _step(own, action))
            play.rewards.append(step.reward)
            play.invalid_actions += step.invalid
            play.tool_errors += step.tool_errors
            play.metrics |= step.metrics
            play.messages[-1] = step.message or play.messages[-1]
            if step.ending:
                return step.ending
            if reply.ids[-1] in self._chat.stop_ids - self._chat.eos_ids:
                return "placeholder"
            if number == turns:
                break
            shown = step.turn._replace(template_kwargs=play.first.template_kwargs)
            try:
                play.context = self._chat.append_turn(play.context, shown, memo, limit)
            except TooLong:
                return "context"
            except InputError as error:
                raise EnvFailure(f"gave an observation that can't be shown: {error}") from None
            play.messages += step.turn.messages
        return "turn_limit"

    def close(self) -> None:
        """Do nothing: each env is closed with its episode."""


def reset(env: Any, task: Task, shown: Turn) -> tuple[Turn, dict[str, float]]:
    own = getattr(env, "shows_prompt", False)
    options = {TURN: shown} if own else deepcopy(row_with_prompt(task.row, shown)) or None
    observation, info = env.reset(seed=group_seed(task), options=options)
    first = to_turn(observation)._replace(template_kwargs=shown.template_kwargs)
    return first, env_info.metrics_in(env_info.as_mapping(info))


def _step(env: Any, action: str) -> _Step:
    """Step the env in its thread, and copy the result so that no object of the env's escapes."""
    observation, given, terminated, truncated, info = env.step(action)
    if (reward := None if given is None else float(given)) and not math.isfinite(reward):
        raise ValueError(f"The reward is {reward}.")
    ending: Ending | None = "terminated" if terminated else "truncated" if truncated else None
    turn, info = Turn("") if ending else to_turn(observation), env_info.as_mapping(info)
    tools = info.get(env_info.MESSAGE), env_info.is_invalid(info), info.get(env_info.TOOL_ERRORS, 0)
    return _Step(turn, reward, ending, *tools, env_info.metrics_in(info))
