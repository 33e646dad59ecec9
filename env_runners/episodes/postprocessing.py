"""Prepares a group's finished episodes for scoring and training."""

from dataclasses import replace
from typing import Any

from env_runners.episodes.episode_config import EpisodeResult, row_columns
from env_runners.models.expert_routing import Routes
from env_runners.prompts.chat import Turn
from env_runners.prompts.messages import text_of
from env_runners.prompts.row_records import Message
from env_runners.records import Episode, Task
from rewards.failure_score import with_failure_score
from rewards.records import RewardRequest, ScoredCompletion

LIMITS = ("turn_limit", "context", "placeholder")


def fail_if_no_reply(result: EpisodeResult, task: Task) -> EpisodeResult:
    """Mark an agent that got no reply as failed: its result isn't the model's doing."""
    if result.episode.paths or result.episode.ending in ("failed", "context"):
        return result
    failure = f"The agent, on {task.row.origin}, got no reply."
    return result._replace(episode=replace(result.episode, ending="failed"), failure=failure)


def fill_missing_rewards(episodes: list[Episode], required: bool) -> list[Episode]:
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


def share_routes(episodes: list[Episode]) -> None:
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


def user_text(messages: list[Message]) -> str:
    """The text of the last user message, which is a reward function's `prompts`."""
    return next((text_of(m) for m in reversed(messages) if m["role"] == "user"), "")


def reward_request(task: Task, first: Turn, episodes: list[Episode], shown: Turn) -> RewardRequest:
    # A prefill is the start of each completion.
    messages = first.messages if first.prefill is None else first.messages[:-1]
    return RewardRequest(
        origin=task.row.origin,
        prompt=user_text(messages),
        prompt_messages=messages,
        completions=[ScoredCompletion(e.text, e.messages, e.replies, e.cut) for e in episodes],
        columns=row_columns(task.row, shown),
        step=task.step,
        max_steps=task.max_steps,
        epoch=task.epoch,
        max_completion_length=task.sampling.max_tokens,
    )
