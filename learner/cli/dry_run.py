"""For `cohort check`: one task, played and scored with stand-ins for the model's replies."""

import asyncio
from collections.abc import Generator, Iterator
from contextlib import closing
from typing import Any

import numpy as np

from env_runners.engines.base import Completion
from env_runners.episodes.agents.agent_episodes import AgentEpisodes
from env_runners.episodes.episode_config import EpisodeResult, row_turn
from env_runners.episodes.rollout_worker import reward_request
from env_runners.prompts.chat import Chat, Turn
from env_runners.records import Episode, Task, TokenPath
from learner.cli.learnability import CheckWarning
from learner.cli.mock_replies import MOCK_REPLIES
from learner.plan.task_parts import TaskPart
from rewards.base.errors import InputError
from rewards.scorer import Scorer


class MockEngine:
    """In place of an engine."""

    def __init__(self, chat: Chat, text: str) -> None:
        self._ids = chat.tokenizer.encode(text, add_special_tokens=False)
        self.prompts: list[list[int]] = []

    async def generate(self, ids: list[int], *args: Any, **kwargs: Any) -> Completion:
        self.prompts.append(ids)
        return Completion(list(self._ids), [0.0] * len(self._ids), [0] * len(self._ids))


def dry_run(part: TaskPart, task: Task) -> Iterator[str]:
    chat = part.episode_config.chat
    if part.episode_config.agent:
        first, ids = yield from _agent(part, task)
    else:
        ids = chat.begin(turn := part.first_turn(task)).ids
        first = chat.complete(turn)
        yield f"\n{task.row.origin}, as the model sees it:\n{chat.tokenizer.decode(ids)}"
    if not part.episode_config.rewards:
        return

    def stand_in(text: str) -> Episode:
        reply = chat.tokenizer.encode(text, add_special_tokens=False)
        sampled, zeros = np.arange(len(reply)) + len(ids), np.zeros(len(reply))
        path = TokenPath(np.array(ids + reply), sampled, zeros, zeros)
        return Episode([path], [{"role": "assistant", "content": text}], "terminated")

    replies = [stand_in(MOCK_REPLIES[index % 2]) for index in range(task.size)]
    request = reward_request(task, first, replies, row_turn(task.row))
    yield "\nReward functions get lists of these, one item for each completion:"
    given = {"prompts": request.prompt, "completions": MOCK_REPLIES[0], **request.columns}
    for name, value in given.items():
        yield f"  {name} = {value!r:.300}"
    with closing(
        Scorer(part.episode_config.rewards, part.episode_config.reward_timeout_s, workers=1)
    ) as scorer:
        scores = scorer.score(request, strict=True)
    yield f"For the stand-in completions {' and '.join(map(repr, MOCK_REPLIES))} they return:"
    for reward in part.episode_config.rewards:
        yield f"  {reward.name} (weight {reward.weight:g}): {scores.by_function[reward.name][:2]}"
    yield from scores.notes


def _agent(part: TaskPart, task: Task) -> Generator[str, None, tuple[Turn, list[int]]]:
    """Returns its first prompt."""
    canned = MockEngine(part.episode_config.chat, MOCK_REPLIES[1])

    async def run_episode() -> EpisodeResult:
        with closing(AgentEpisodes(part.episode_config, canned)) as episodes:
            return await episodes.run_episode(task, 0, row_turn(task.row), {})

    episode, first, _, failure, notes = asyncio.run(run_episode())
    if not episode.paths:
        nothing = f"The agent, on {task.row.origin}, ended as {episode.ending} with no reply."
        raise InputError("\n".join([failure or nothing, *notes]))
    shown = part.episode_config.chat.tokenizer.decode(ids := canned.prompts[0])
    yield f"\nThe agent's first call, on {task.row.origin}, as the model sees it:\n{shown}"
    yield (
        f"\nWith {MOCK_REPLIES[1]!r} for every reply, it returned {episode.env_reward} and "
        f"ended as {episode.ending}. Replies: {len(episode.calls)}; paths: {len(episode.paths)}."
    )
    if failure:  # A real reply might not have caused it.
        yield CheckWarning(f"Warning: {failure}")
    elif (
        episode.ending == "terminated"
        and episode.env_reward is None
        and not part.episode_config.rewards
    ):
        yield CheckWarning("Warning: rewards is empty, so such an episode would have no reward.")
    yield from notes
    return first, ids
