"""Runs a group of episodes, with an env or an agent, and scores them."""

import asyncio
from collections.abc import Awaitable, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import Any, TypeVar

from env_runners.engines.base import Engine
from env_runners.episodes.agents.agent_episodes import AgentEpisodes
from env_runners.episodes.env_episodes import EnvEpisodes
from env_runners.episodes.episode_config import EpisodeConfig, EpisodeResult, row_columns, row_turn
from env_runners.models.expert_routing import Routes
from env_runners.prompts.chat import Turn
from env_runners.prompts.messages import text_of
from env_runners.prompts.vision_processor import Memo
from env_runners.records import Dropped, Episode, Group, Task
from rewards.base.errors import error_context
from rewards.failure_score import with_failure_score
from rewards.records import RewardRequest, ScoredCompletion, Scores
from rewards.scorer import Pools, Scorer

# These threads only wait for reward workers.
SCORING_THREADS = 256
LIMITS = ("turn_limit", "context", "placeholder")

T = TypeVar("T")


async def gather_or_cancel(work: Iterable[Awaitable[T]]) -> list[T]:
    """Like `asyncio.gather`, but a failure cancels the other tasks."""
    tasks = [*map(asyncio.ensure_future, work)]
    try:
        return await asyncio.gather(*tasks)
    finally:
        for task in tasks:
            task.cancel()


class RolloutWorker:
    def __init__(
        self, episode_config: EpisodeConfig, engine: Engine, pools: Pools | None = None
    ) -> None:
        self._config = episode_config
        self._episodes = (
            AgentEpisodes(episode_config, engine)
            if episode_config.agent
            else EnvEpisodes(episode_config, engine)
        )
        self._scorer = Scorer(
            episode_config.rewards,
            episode_config.reward_timeout_s,
            episode_config.reward_workers,
            pools,
        )
        self._threads = ThreadPoolExecutor(SCORING_THREADS)

    @property
    def deadline(self) -> float:
        """The latest deadline of a running call to the user's code, by `time.monotonic`."""
        return max(self._scorer.deadline, self._episodes.deadline)

    async def rollout_group(self, task: Task) -> Group | Dropped:
        memo: Memo = {}
        with error_context(task.row.origin):
            shown = row_turn(task.row)
        running = (
            self._episodes.run_episode(task, index, shown, memo) for index in range(task.size)
        )
        outcomes = await gather_or_cancel(running)
        if dropped := next((o for o in outcomes if isinstance(o, Dropped)), None):
            return dropped
        results = [
            _fail_if_no_reply(one, task) for one in outcomes if isinstance(one, EpisodeResult)
        ]
        episodes = [result.episode for result in results]
        first = next((result.first for result in results if result.episode.paths), None)
        if first is None and any(episode.ending == "context" for episode in episodes):
            return Dropped(task, "too_long", f"{task.row.origin} has more tokens")
        required = bool(self._config.agent) or not self._config.rewards
        episodes = _fill_missing_rewards(episodes, required)

        if first is None:
            prompt, scores = task.row.prompt, Scores.empty(self._scorer.weights, task.size)
        else:
            _share_routes(episodes)
            prompt = first.messages if first.decoded_images else first.content
            replied = [index for index, episode in enumerate(episodes) if episode.paths]
            request = reward_request(task, first, [episodes[index] for index in replied], shown)
            scores = await asyncio.wrap_future(self._threads.submit(self._scorer.score, request))
            scores = scores.scatter(replied, task.size)
        for result in results:
            scores.notes.extend(note for note in result.notes if note not in scores.notes)
            for name, value in result.metrics.items():
                scores.metrics.setdefault(name, []).append(value)
        failure = next((result.failure for result in results if result.failure), "")
        limit = self._config.max_turns * task.sampling.max_tokens
        return Group(task, prompt, episodes, scores, limit, failure)

    def close(self) -> None:
        self._episodes.close()
        self._scorer.close()
        self._threads.shutdown(wait=False, cancel_futures=True)


def rollout_workers(parts: Mapping[str, EpisodeConfig], engine: Engine) -> dict[str, RolloutWorker]:
    """Make a player for each part of a run. They share their reward workers."""
    pools: Pools = {}
    return {
        name: RolloutWorker(episode_config, engine, pools) for name, episode_config in parts.items()
    }


def _fail_if_no_reply(result: EpisodeResult, task: Task) -> EpisodeResult:
    """Mark an agent that got no reply as failed: its result isn't the model's doing."""
    if result.episode.paths or result.episode.ending in ("failed", "context"):
        return result
    failure = f"The agent, on {task.row.origin}, got no reply."
    return result._replace(episode=replace(result.episode, ending="failed"), failure=failure)


def _fill_missing_rewards(episodes: list[Episode], required: bool) -> list[Episode]:
    """Score an episode that hit a limit before any env reward as a failed one."""
    given = [episode.env_reward for episode in episodes]
    # An env that gives no rewards, as with tools alone, leaves all to the reward functions.
    if not required and all(reward is None for reward in given):
        return episodes
    unrewarded = [n for n, one in enumerate(episodes) if given[n] is None and one.ending in LIMITS]
    rewards = with_failure_score(given, unrewarded)
    return [
        replace(one, env_reward=rewards[n], unrewarded=True) if n in unrewarded else one
        for n, one in enumerate(episodes)
    ]


def _share_routes(episodes: list[Episode]) -> None:
    """Keep one copy of each prompt's expert routes, which take hundreds of bytes a token."""
    firsts: dict[Any, Routes] = {}
    for paths in (episode.paths for episode in episodes):
        for index, path in enumerate(paths):
            if path.routes:
                prompt, rest = path.routes.split(length := path.sampled[0])
                pictures = path.visual.pictures if path.visual else ()
                starts = path.visual.starts if path.visual else ()
                keys = [p.key for p, start in zip(pictures, starts, strict=True) if start < length]
                shared = firsts.setdefault((path.ids[:length].tobytes(), *keys), prompt)
                paths[index] = replace(path, routes=shared.then(rest))


def reward_request(task: Task, first: Turn, episodes: list[Episode], shown: Turn) -> RewardRequest:
    # A prefill is the start of each completion.
    messages = first.messages if first.prefill is None else first.messages[:-1]
    return RewardRequest(
        origin=task.row.origin,
        prompt=next((text_of(m) for m in reversed(messages) if m["role"] == "user"), ""),
        prompt_messages=messages,
        completions=[ScoredCompletion(e.text, e.messages, e.replies, e.cut) for e in episodes],
        columns=row_columns(task.row, shown),
        step=task.step,
        max_steps=task.max_steps,
        epoch=task.epoch,
        max_completion_length=task.sampling.max_tokens,
    )
