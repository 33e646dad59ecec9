"""Converts a group to the plain data that is stored under a run's rollouts/, and back."""

from typing import Any

import numpy as np

from env_runners.prompts.row_records import Message
from env_runners.records import AgentCall, Episode, Group, TokenPath

Rollout = tuple[dict[str, Any], dict[str, bytes]]  # a line of rollouts/, and thumbnails by file


def rollout(group: Group) -> Rollout:
    """Convert a group to its stored form. Advantages are filled in once the batch is known."""
    rewards, by_function, failed = group.rewards, group.by_function, group.failed
    asked = [] if isinstance(group.prompt, str) else group.prompt
    completions = [
        {
            "messages": _with_files(asked + episode.messages, episode)[len(asked) :],
            "reward": rewards[index],
            "rewards": {name: values[index] for name, values in by_function.items()},
            "env_reward": episode.env_reward,
            "advantage": None,
            "length": len(episode.versions),
            "cut": episode.cut,
            "ending": episode.ending,
            "failed": index in failed,
            "versions": sorted(set(episode.versions.tolist())),
            "extras": {name: values[index] for name, values in group.scores.extras.items()},
            **_calls(episode, asked),
            "token_ids": episode.replies,
        }
        for index, episode in enumerate(group.episodes)
    ]
    first = next((episode for episode in group.episodes if episode.paths), group.episodes[0])
    prompt = _with_files(asked, first) or group.prompt
    line = {"task": group.task.number, "row": group.task.row.origin, "prompt": prompt}
    line["trainer_state"] = {
        "global_step": group.task.step,
        "max_steps": group.task.max_steps,
        "epoch": group.task.epoch,
        "max_completion_length": group.task.sampling.max_tokens,
    }
    if keywords := group.task.row.template_kwargs:
        line["chat_template_kwargs"] = keywords
    visuals = (path.visual for episode in group.episodes for path in episode.paths)
    thumbnails = {_file(p.key): p.thumbnail for v in visuals if v for p in v.pictures}
    return line | {"completions": completions}, thumbnails


def stored_episode(completion: dict[str, Any], prompt: str | list[Message]) -> Episode:
    """Rebuild as much of an episode as scoring needs. Token ids that weren't stored are 0."""
    replies = completion.get("token_ids") or [[0] * completion["length"]]
    paths = (
        TokenPath(np.array(ids), np.arange(len(ids)), np.zeros(len(ids)), np.zeros(len(ids), int))
        for ids in replies
        if ids
    )
    calls = [AgentCall(**call) for call in completion.get("calls", ())]
    return Episode(
        list(paths),
        without_files(completion["messages"]),
        completion["ending"],
        completion["cut"],
        completion.get("env_reward"),
        prompt=completion.get("prompt", prompt) if calls else (),
        calls=calls,
    )


def without_files(messages: Any) -> Any:
    """Undo `_with_files`, on messages or on a plain prompt."""

    def plain(message: Message) -> Message:
        if not isinstance(parts := message.get("content"), list):
            return message
        own = [{"type": "image"} if part["type"] == "image" else part for part in parts]
        return message | {"content": own}

    return messages if isinstance(messages, str) else [*map(plain, messages)]


def _file(key: int) -> str:
    return f"images/{key:016x}.jpg"


def _calls(episode: Episode, asked: list[Message]) -> dict[str, Any]:
    """Return an agent's calls, and its own prompt if that isn't the group's."""
    if not episode.calls:
        return {}
    own = {} if episode.prompt == asked else {"prompt": _with_files([*episode.prompt], episode)}
    return own | {"calls": [call._asdict() for call in episode.calls]}


def _with_files(messages: list[Message], episode: Episode) -> list[Message]:
    """Point each image part at its thumbnail: by key for an agent, and otherwise in order."""
    visual = episode.paths[-1].visual if episode.paths else None
    keys = (picture.key for picture in (visual.pictures if visual else ()))

    def part_with_file(part: dict[str, Any]) -> dict[str, Any]:
        if part["type"] != "image":
            return part
        key = part["key"] if "key" in part else next(keys, None)  # The model may have seen none.
        return {"type": "image"} if key is None else {"type": "image", "file": _file(key)}

    def message_with_files(message: Message) -> Message:
        content = message.get("content", "")
        if isinstance(content, str):
            return message
        return message | {"content": [*map(part_with_file, content)]}

    return list(map(message_with_files, messages))
