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
from env_runners.prompts.chat import Chat, Context, Turn
from env_runners.prompts.images import open_photo
from env_runners.prompts.messages import text_of
from env_runners.prompts.row import Message, Row
from env_runners.prompts.vision import Memo
from env_runners.records import Dropped, Ending, Group, Task, Trajectory, derive_seed
from rewards.errors import InputError, blaming
from rewards.records import RewardRequest
from rewards.scorer import Scorer

# These threads only wait for reward workers.
SCORING_THREADS = 256


@dataclass(frozen=True)
class Rules:
    """How episodes are played. The defaults are those of a dataset."""

    make_env: Callable[[], gym.Env] = PromptEnv
    timeout_s: float | None = None  # for each call to the env
    max_turns: int = 1
    max_prompt_length: float = math.inf  # which a history must fit for another turn


@dataclass
class _Episode:
    first: Turn
    context: Context
    sampled: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    versions: list[int] = field(default_factory=list)
    messages: list[Message] = field(default_factory=list)
    rewards: list[float] = field(default_factory=list)
    cut: bool = False
    invalid_actions: int = 0
    failure: str = ""

    def add(self, reply: Completion, text: str) -> None:
        ids, visual = self.context
        self.sampled += range(len(ids), len(ids) + len(reply.ids))
        self.context = Context(ids + reply.ids, visual)
        self.logprobs += reply.logprobs
        self.versions += reply.versions
        self.messages.append({"role": "assistant", "content": text})
        self.cut |= reply.cut

    def trajectory(self, ending: Ending) -> Trajectory:
        return Trajectory(
            ids=np.array(self.context.ids, dtype=np.int64),
            sampled=np.array(self.sampled, dtype=np.int64),
            logprobs=np.array(self.logprobs, dtype=np.float32),
            versions=np.array(self.versions, dtype=np.int64),
            messages=self.messages,
            ending=ending,
            cut=self.cut,
            env_reward=sum(self.rewards) if self.rewards else None,
            invalid_actions=self.invalid_actions,
            visual=self.context.visual,
        )


class Player:
    def __init__(self, rules: Rules, chat: Chat, engine: Engine, scorer: Scorer) -> None:
        self._rules, self._chat, self._engine, self._scorer = rules, chat, engine, scorer
        self._threads = ThreadPoolExecutor(SCORING_THREADS)

    async def play_group(self, task: Task) -> Group | Dropped:
        memo: Memo = {}
        with blaming(task.row.origin):
            shown = row_turn(task.row)
        plays = (self._play(task, index, shown, memo) for index in range(task.size))
        outcomes = await asyncio.gather(*plays)
        if dropped := next((o for o in outcomes if isinstance(o, Dropped)), None):
            return dropped
        episodes, endings = zip(*(o for o in outcomes if not isinstance(o, Dropped)), strict=True)
        failures = [episode.failure for episode in episodes if episode.failure]
        if len(failures) == task.size:
            return Dropped(task, "failed", failures[0])

        trajectories = [e.trajectory(ending) for e, ending in zip(episodes, endings, strict=True)]
        first = self._chat.complete(episodes[0].first)
        request = reward_request(task, first, trajectories, shown)
        scores = await asyncio.wrap_future(self._threads.submit(self._scorer.score, request))
        prompt = first.messages if first.photos else first.content
        return Group(task, prompt, trajectories, scores, next(iter(failures), ""))

    async def _play(
        self, task: Task, index: int, shown: Turn, memo: Memo
    ) -> tuple[_Episode, Ending] | Dropped:
        env = EnvThread(self._rules.make_env, self._rules.timeout_s)
        try:
            try:
                first = await env.run(lambda own: reset(own, task, shown))
            except EnvFailure as failure:
                return Dropped(task, "failed", f"The env's reset, on {task.row.origin}, {failure}")
            with blaming(task.row.origin):
                episode = _Episode(first, self._chat.begin(first, memo))
            if (length := len(episode.context.ids)) > self._rules.max_prompt_length:
                return Dropped(task, "too_long", f"{task.row.origin} has {length} tokens")
            try:
                return episode, await self._take_turns(env, episode, task, index, memo)
            except EnvFailure as failure:
                episode.failure = f"The env's step, on {task.row.origin}, {failure}"
                return episode, "failed"
        finally:
            env.close()

    async def _take_turns(
        self, env: EnvThread, episode: _Episode, task: Task, index: int, memo: Memo
    ) -> Ending:
        """Each turn is appended to the sampled ids, so no text is ever tokenised twice."""
        for number in range(1, self._rules.max_turns + 1):
            seed, (ids, visual) = derive_seed(task.seed, index, number), episode.context
            reply = await self._engine.generate(ids, task.sampling, seed, visual)
            episode.add(reply, action := self._chat.decode(reply.ids))

            turn, reward, ending, info = await env.run(lambda own: _step(own, action))
            episode.rewards += [] if reward is None else [reward]
            episode.invalid_actions += bool(info.get("invalid_action"))
            episode.messages[-1] = info.get("message", episode.messages[-1])
            if ending:
                return ending
            if reply.ids[-1] in self._chat.stop_ids - self._chat.eos_ids:
                return "placeholder"
            if number == self._rules.max_turns:
                break
            try:
                longer = self._chat.follow(episode.context, turn, memo)
            except InputError as error:
                raise EnvFailure(f"gave an observation that can't be shown: {error}") from None
            if len(longer.ids) > self._rules.max_prompt_length:
                return "context"
            episode.context = longer
            episode.messages += turn.messages
        return "turn_limit"

    def close(self) -> None:
        self._scorer.close()
        self._threads.shutdown(wait=False, cancel_futures=True)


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


def reward_request(
    task: Task, first: Turn, trajectories: list[Trajectory], shown: Turn
) -> RewardRequest:
    messages = first.messages
    return RewardRequest(
        origin=task.row.origin,
        prompt=next((text_of(m) for m in reversed(messages) if m["role"] == "user"), ""),
        prompt_messages=messages,
        completions=[trajectory.text for trajectory in trajectories],
        completion_messages=[trajectory.messages for trajectory in trajectories],
        completion_ids=[trajectory.ids[trajectory.sampled].tolist() for trajectory in trajectories],
        columns=_columns(task.row, shown),
        step=task.step,
        max_steps=task.max_steps,
        epoch=task.epoch,
        max_completion_length=task.sampling.max_tokens,
    )
