"""Converts a group to the plain data that is stored under a run's rollouts/."""

from typing import Any

from env_runners.prompts.row_records import Message
from env_runners.records import Episode, Group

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
            "advantage": None,
            "length": len(episode.versions),
            "cut": episode.cut,
            "ending": episode.ending,
            "failed": index in failed,
            "versions": sorted(set(episode.versions.tolist())),
            "extras": {name: values[index] for name, values in group.scores.extras.items()},
            **_calls(episode, asked),
        }
        for index, episode in enumerate(group.episodes)
    ]
    first = next((episode for episode in group.episodes if episode.paths), group.episodes[0])
    prompt = _with_files(asked, first) or group.prompt
    line = {"task": group.task.number, "row": group.task.row.origin, "prompt": prompt}
    if keywords := group.task.row.template_kwargs:
        line["chat_template_kwargs"] = keywords
    visuals = (path.visual for episode in group.episodes for path in episode.paths)
    thumbnails = {_file(p.key): p.thumbnail for v in visuals if v for p in v.pictures}
    return line | {"completions": completions}, thumbnails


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
