"""Runs a group of episodes, with an env or an agent, and scores them."""

import asyncio
from concurrent.futures import ThreadPoolExecutor

from env_runners.engines.base import Engine
from env_runners.episodes.agents.agent_episodes import AgentEpisodes
from env_runners.episodes.env_episodes import EnvEpisodes
from env_runners.episodes.episode_config import EpisodeConfig, EpisodeResult, row_turn
from env_runners.episodes.postprocessing import (
    fail_if_no_reply,
    fill_missing_rewards,
    reward_request,
    share_routes,
)
from env_runners.episodes.task_queue import gather_or_cancel
from env_runners.prompts.vision_processor import Memo
from env_runners.records import Dropped, Group, Task
from rewards.base.errors import error_context
from rewards.records import Scores
from rewards.scorer import Pools, Scorer

SCORING_THREADS = 256  # They only wait for reward workers.


class RolloutWorker:
    """Runs the tasks of one part of a run. Workers with the same `pools` share reward workers."""

    def __init__(self, config: EpisodeConfig, engine: Engine, pools: Pools | None = None) -> None:
        self._config = config
        self._episodes = (AgentEpisodes if config.agent else EnvEpisodes)(config, engine)
        self._scorer = Scorer(config.rewards, config.reward_timeout_s, config.reward_workers, pools)
        self._threads = ThreadPoolExecutor(SCORING_THREADS)

    @property
    def deadline(self) -> float:
        """The latest deadline of a running call to the user's code, by `time.monotonic`."""
        return max(self._scorer.deadline, self._episodes.deadline)

    async def rollout_group(self, task: Task) -> Group | Dropped:
        memo: Memo = {}
        with error_context(task.row.origin):
            shown = row_turn(task.row)
        running = (self._episodes.run_episode(task, n, shown, memo) for n in range(task.size))
        outcomes = await gather_or_cancel(running)
        if dropped := next((one for one in outcomes if isinstance(one, Dropped)), None):
            return dropped
        results = [
            fail_if_no_reply(one, task) for one in outcomes if isinstance(one, EpisodeResult)
        ]
        episodes = [result.episode for result in results]
        first = next((result.first for result in results if result.episode.paths), None)
        if first is None and any(episode.ending == "context" for episode in episodes):
            return Dropped(task, "too_long", f"{task.row.origin} has more tokens")
        required = bool(self._config.agent) or not self._config.rewards
        episodes = fill_missing_rewards(episodes, required)

        if first is None:
            prompt, scores = task.row.prompt, Scores.empty(self._scorer.weights, task.size)
        else:
            share_routes(episodes)
            prompt = first.messages if first.images else first.content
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
