"""For `cohort check`: runs and scores one task, with mock replies in place of the model's."""

import asyncio
from collections.abc import Generator, Iterator
from contextlib import closing

import numpy as np

from env_runners.episodes.agents.agent_episodes import AgentEpisodes
from env_runners.episodes.episode_config import EpisodeConfig, EpisodeResult, row_turn
from env_runners.episodes.postprocessing import reward_request
from env_runners.prompts.chat import Turn
from env_runners.prompts.hints import with_hint
from env_runners.records import Episode, Task, TokenPath
from learner.cli.mock_engine import MockEngine
from learner.plan.task_parts import TaskPart
from rewards.base.errors import InputError
from rewards.scorer import Scorer

NO_ANSWER, AN_ANSWER = MOCK_REPLIES = "I don't know.", "The answer is 42."


class CheckWarning(str):
    """A line of the report after which the check can't say that it found no mistake."""


def dry_run(part: TaskPart, task: Task) -> Iterator[str]:
    """Yields the task's first prompt, and what the reward functions get and return."""
    config, chat = part.episode_config, part.episode_config.chat
    if config.agent:
        first, ids = yield from _run_agent(config, task)
    else:
        ids = chat.begin(turn := part.first_turn(task)).ids
        first = chat.complete(turn)
        yield f"\n{task.row.origin}, as the model sees it:\n{chat.tokenizer.decode(ids)}"
        if task.hint:
            hinted = chat.begin(with_hint(first, task.hint)).ids
            yield f"\nAs the teacher sees it:\n{chat.tokenizer.decode(hinted)}"
    if not config.rewards:
        return

    def mock_episode(text: str) -> Episode:
        reply = chat.tokenizer.encode(text, add_special_tokens=False)
        sampled, zeros = np.arange(len(reply)) + len(ids), np.zeros(len(reply))
        path = TokenPath(np.array(ids + reply), sampled, zeros, zeros)
        return Episode([path], [{"role": "assistant", "content": text}], "terminated")

    replies = [mock_episode(MOCK_REPLIES[index % 2]) for index in range(task.size)]
    request = reward_request(task, first, replies, row_turn(task.row))
    yield "\nReward functions get lists of these, one item for each completion:"
    given = {"prompts": request.prompt, "completions": NO_ANSWER, **request.columns}
    for name, value in given.items():
        yield f"  {name} = {value!r:.300}"
    with closing(Scorer(config.rewards, config.reward_timeout_s, workers=1)) as scorer:
        scores = scorer.score(request, strict=True)
    yield f"For the stand-in completions {' and '.join(map(repr, MOCK_REPLIES))} they return:"
    for reward in config.rewards:
        yield f"  {reward.name} (weight {reward.weight:g}): {scores.by_function[reward.name][:2]}"
    yield from scores.notes


def _run_agent(config: EpisodeConfig, task: Task) -> Generator[str, None, tuple[Turn, list[int]]]:
    """Reports on one episode of the agent. Returns its first prompt, as a turn and as ids."""
    engine = MockEngine(config.chat, AN_ANSWER)

    async def run_episode() -> EpisodeResult:
        with closing(AgentEpisodes(config, engine)) as episodes:
            return await episodes.run_episode(task, 0, row_turn(task.row), {})

    episode, first, _, failure, notes = asyncio.run(run_episode())
    if not episode.paths:
        nothing = f"The agent, on {task.row.origin}, ended as {episode.ending} with no reply."
        raise InputError("\n".join([failure or nothing, *notes]))
    shown = config.chat.tokenizer.decode(ids := engine.first_prompt)
    yield f"\nThe agent's first call, on {task.row.origin}, as the model sees it:\n{shown}"
    yield (
        f"\nWith {AN_ANSWER!r} for every free reply, it returned {episode.env_reward} and "
        f"ended as {episode.ending}. Replies: {len(episode.calls)}; paths: {len(episode.paths)}."
    )
    if failure:  # A real reply might not have caused it.
        yield CheckWarning(f"Warning: {failure}")
    elif episode.ending == "terminated" and episode.env_reward is None and not config.rewards:
        yield CheckWarning("Warning: rewards is empty, so such an episode would have no reward.")
    yield from notes
    return first, ids
