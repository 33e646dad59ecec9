"""The episode loop, and the scoring of a group of episodes."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import gymnasium as gym
import numpy as np

from env_runners.chat import Chat
from env_runners.data.row import Message
from env_runners.engines.base import Engine
from env_runners.envs import Observation
from env_runners.records import Ending, Group, Task, Trajectory, derive_seed
from rewards.records import Request
from rewards.scorer import Scorer

# These threads only wait for reward workers.
SCORING_THREADS = 256


class Player:
    def __init__(
        self, make_env: Callable[[], gym.Env], chat: Chat, engine: Engine, scorer: Scorer
    ) -> None:
        self._make_env, self._chat, self._engine, self._scorer = make_env, chat, engine, scorer
        self._threads = ThreadPoolExecutor(SCORING_THREADS)

    async def play_group(self, task: Task) -> Group:
        episodes = await asyncio.gather(*(self._play(task, index) for index in range(task.size)))
        prompt, trajectories = episodes[0][0], [trajectory for _, trajectory in episodes]
        request = reward_request(task, prompt, trajectories)
        scores = await asyncio.wrap_future(self._threads.submit(self._scorer.score, request))
        return Group(task, prompt, trajectories, scores)

    async def _play(self, task: Task, index: int) -> tuple[Observation, Trajectory]:
        """Later turns are appended to the sampled ids, so no text is ever tokenised twice."""
        with self._make_env() as env:
            options = {**task.row.columns, "prompt": task.row.prompt}
            prompt, _ = env.reset(seed=task.seed, options=options)
            ids = self._chat.encode(prompt)
            sampled: list[int] = []
            logprobs: list[float] = []
            versions: list[int] = []
            messages: list[Message] = []
            rewards: list[float] = []
            while True:
                seed = derive_seed(task.seed, index, len(messages))
                reply = await self._engine.generate(ids, task.sampling, seed)
                sampled += range(len(ids), len(ids) + len(reply.ids))
                ids = ids + reply.ids
                logprobs += reply.logprobs
                versions += reply.versions
                messages.append({"role": "assistant", "content": self._chat.decode(reply.ids)})

                observation, reward, terminated, truncated, _ = env.step(messages[-1]["content"])
                rewards += [] if reward is None else [float(reward)]
                if terminated or truncated:
                    break
                messages += as_messages(observation)
                ids = ids + self._chat.encode_turn(as_messages(observation), ids[-1])

        ending: Ending = "length" if reply.cut else "terminated" if terminated else "truncated"
        return self._chat.with_system(prompt), Trajectory(
            ids=np.array(ids, dtype=np.int64),
            sampled=np.array(sampled, dtype=np.int64),
            logprobs=np.array(logprobs, dtype=np.float32),
            versions=np.array(versions, dtype=np.int64),
            messages=messages,
            ending=ending,
            env_reward=sum(rewards) if rewards else None,
        )

    def close(self) -> None:
        self._scorer.close()
        self._threads.shutdown(wait=False, cancel_futures=True)


def as_messages(observation: Observation) -> list[Message]:
    if isinstance(observation, str):
        return [{"role": "user", "content": observation}]
    return observation


def reward_request(task: Task, prompt: Observation, trajectories: list[Trajectory]) -> Request:
    messages = as_messages(prompt)
    return Request(
        origin=task.row.origin,
        prompt=next((m["content"] for m in reversed(messages) if m["role"] == "user"), ""),
        prompt_messages=messages,
        completions=[trajectory.text for trajectory in trajectories],
        completion_messages=[trajectory.messages for trajectory in trajectories],
        completion_ids=[trajectory.ids[trajectory.sampled].tolist() for trajectory in trajectories],
        columns=task.row.columns,
        step=task.step,
        max_steps=task.max_steps,
        epoch=task.epoch,
        max_completion_length=task.sampling.max_tokens,
    )
