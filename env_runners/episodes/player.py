"""The episode loop, and the scoring of a group of episodes."""

import asyncio
import math
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any

import gymnasium as gym
import numpy as np

from env_runners.engines.base import Completion, Engine
from env_runners.episodes.envs import TURN, EnvFailure, EnvThread, PromptEnv
from env_runners.episodes.observations import to_turn
from env_runners.episodes.tools import TOOL_ERRORS
from env_runners.prompts.chat import Chat, Context, Turn
from env_runners.prompts.images import open_photo
from env_runners.prompts.messages import text_of
from env_runners.prompts.row import Message, Row
from env_runners.prompts.vision import Memo
from env_runners.records import Dropped, Ending, Episode, Group, Task, TokenPath, derive_seed
from env_runners.weights.routing import NO_ROUTES, Routes
from rewards.errors import InputError, blaming
from rewards.records import Answer, RewardRequest
from rewards.scorer import Scorer
from rewards.specs import Reward

# These threads only wait for reward workers.
SCORING_THREADS = 256


@dataclass(frozen=True)
class Rules:
    """How a task's episodes are played and scored. The defaults are those of a dataset."""

    rewards: list[Reward]
    reward_timeout_s: float
    reward_workers: int
    max_prompt_length: int  # which a history must fit for another turn
    make_env: Callable[[], gym.Env] = PromptEnv
    timeout_s: float | None = None  # for each call to the env
    max_turns: int = 1


@dataclass
class _Play:
    """An episode in progress."""

    first: Turn
    context: Context
    sampled: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    versions: list[int] = field(default_factory=list)
    messages: list[Message] = field(default_factory=list)
    rewards: list[float] = field(default_factory=list)
    routes: Routes = NO_ROUTES
    cut: bool = False
    invalid_actions: int = 0
    tool_errors: int = 0
    ending: Ending = "failed"
    failure: str = ""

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
        reward = sum(self.rewards) if self.rewards else None
        counts = self.invalid_actions, self.tool_errors
        return Episode([path], self.messages, self.ending, self.cut, reward, *counts)


class Player:
    def __init__(self, rules: Rules, chat: Chat, engine: Engine) -> None:
        self._rules, self._chat, self._engine = rules, chat, engine
        self._scorer = Scorer(rules.rewards, rules.reward_timeout_s, rules.reward_workers)
        self._threads = ThreadPoolExecutor(SCORING_THREADS)
        self._envs: set[EnvThread] = set()

    @property
    def due(self) -> float:
        """When the last call to an env or reward function that is now open will time out."""
        return max([self._scorer.due, *(env.due for env in self._envs.copy())])

    async def play_group(self, task: Task) -> Group | Dropped:
        memo: Memo = {}
        with blaming(task.row.origin):
            shown = row_turn(task.row)
        playing = (self._play(task, index, shown, memo) for index in range(task.size))
        outcomes = await asyncio.gather(*playing)
        if dropped := next((o for o in outcomes if isinstance(o, Dropped)), None):
            return dropped
        plays = [outcome for outcome in outcomes if isinstance(outcome, _Play)]
        failures = [play.failure for play in plays if play.failure]
        if len(failures) == task.size:
            return Dropped(task, "failed", failures[0])

        _share_routes(plays)
        episodes, first = [play.episode() for play in plays], self._chat.complete(plays[0].first)
        request = reward_request(task, first, episodes, shown)
        scores = await asyncio.wrap_future(self._threads.submit(self._scorer.score, request))
        prompt = first.messages if first.photos else first.content
        limit = self._rules.max_turns * task.sampling.max_tokens
        return Group(task, prompt, episodes, scores, limit, next(iter(failures), ""))

    async def _play(self, task: Task, index: int, shown: Turn, memo: Memo) -> _Play | Dropped:
        self._envs.add(env := EnvThread(self._rules.make_env, self._rules.timeout_s))
        try:
            try:
                first = await env.run(lambda own: reset(own, task, shown))
            except EnvFailure as failure:
                return Dropped(task, "failed", f"The env's reset, on {task.row.origin}, {failure}")
            with blaming(task.row.origin):
                play = _Play(first, self._chat.begin(first, memo))
            if (length := len(play.context.ids)) > self._rules.max_prompt_length:
                return Dropped(task, "too_long", f"{task.row.origin} has {length} tokens")
            try:
                play.ending = await self._take_turns(env, play, task, index, memo)
            except EnvFailure as failure:
                play.failure = f"The env's step, on {task.row.origin}, {failure}"
            return play
        finally:
            self._envs.remove(env)
            env.close()

    async def _take_turns(
        self, env: EnvThread, play: _Play, task: Task, index: int, memo: Memo
    ) -> Ending:
        """Each turn is appended to the sampled ids, so no text is ever tokenised twice."""
        for number in range(1, self._rules.max_turns + 1):
            seed, (ids, visual) = derive_seed(task.seed, index, number), play.context
            reply = await self._engine.generate(ids, task.sampling, seed, visual, play.routes)
            prefill = play.first.prefill if number == 1 else None
            play.add(reply, action := self._chat.reply(ids, reply.ids, prefill or ""))

            turn, reward, ending, info = await env.run(lambda own: _step(own, action))
            play.rewards += [] if reward is None else [reward]
            play.invalid_actions += bool(info.get("invalid_action"))
            play.tool_errors += info.get(TOOL_ERRORS, 0)
            play.messages[-1] = info.get("message", play.messages[-1])
            if ending:
                return ending
            if reply.ids[-1] in self._chat.stop_ids - self._chat.eos_ids:
                return "placeholder"
            if number == self._rules.max_turns:
                break
            try:
                longer = self._chat.follow(play.context, turn, memo)
            except InputError as error:
                raise EnvFailure(f"gave an observation that can't be shown: {error}") from None
            if len(longer.ids) > self._rules.max_prompt_length:
                return "context"
            play.context = longer
            play.messages += turn.messages
        return "turn_limit"

    def close(self) -> None:
        self._scorer.close()
        self._threads.shutdown(wait=False, cancel_futures=True)


def _share_routes(plays: list[_Play]) -> None:
    """A prompt's routes are hundreds of bytes a token, so episodes that have it keep one copy."""
    firsts: dict[Any, Routes] = {}
    for play in (play for play in plays if play.routes):
        prompt, rest = play.routes.split(length := play.sampled[0])
        key = tuple(play.context.ids[:length]), *(photo.key for photo in play.first.photos)
        play.routes = firsts.setdefault(key, prompt).then(rest)


def row_turn(row: Row) -> Turn:
    return Turn(row.prompt, [open_photo(image) for image in row.images])


def _columns(row: Row, shown: Turn) -> dict[str, Any]:
    """The row for users' code, with its images as the model sees them."""
    images = [photo.image for photo in shown.photos]
    decoded = {"image": images[0], "images": images} if images else {}
    return row.columns | {name: decoded[name] for name in decoded if name in row.columns}


def reset(env: gym.Env, task: Task, shown: Turn) -> Turn:
    options = _columns(task.row, shown) | ({"prompt": shown.content} if shown.content else {})
    # Many envs hand the seed to libraries that take 32 bits.
    given = {TURN: shown} if isinstance(env, PromptEnv) else options or None
    observation, _ = env.reset(seed=task.seed % 2**31, options=given)
    return to_turn(observation)


def _step(env: gym.Env, action: str) -> tuple[Turn, float | None, Ending | None, dict[str, Any]]:
    observation, given, terminated, truncated, info = env.step(action)
    if (reward := None if given is None else float(given)) and not math.isfinite(reward):
        raise ValueError(f"The reward is {reward}.")
    ending: Ending | None = "terminated" if terminated else "truncated" if truncated else None
    return Turn("") if ending else to_turn(observation), reward, ending, info


def reward_request(task: Task, first: Turn, episodes: list[Episode], shown: Turn) -> RewardRequest:
    # A prefill is the start of each completion.
    messages = first.messages if first.prefill is None else first.messages[:-1]
    return RewardRequest(
        origin=task.row.origin,
        prompt=next((text_of(m) for m in reversed(messages) if m["role"] == "user"), ""),
        prompt_messages=messages,
        completions=[Answer(e.text, e.messages, e.replies) for e in episodes],
        columns=_columns(task.row, shown),
        step=task.step,
        max_steps=task.max_steps,
        epoch=task.epoch,
        max_completion_length=task.sampling.max_tokens,
    )
