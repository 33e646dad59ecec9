"""`output_dir`: a run's config, metrics, rollouts, checkpoints and model."""

import json
import os
import re
from collections.abc import Iterable, Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from env_runners.prompts.row import Message
from env_runners.records import Episode, Group
from learner.settings import config_files
from learner.settings.validation import Settings
from learner.storage.checkpoints import SHARED, Checkpoint, Series
from learner.storage.folder import Folder
from learner.storage.run_files import (
    ADAPTER,
    CHECKPOINTS,
    CONFIG,
    IMAGES,
    METRICS,
    MODEL,
    ROLLOUTS,
    is_run,
    read_metrics,
)
from rewards.errors import InputError

CHECKPOINTS_LOCK = ".checkpoints.lock"


def _lock(folder: Path, name: str, key: str) -> Any:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        return FileLock(folder / name, timeout=0, thread_local=False).acquire()
    except Timeout:
        raise InputError(
            f"{key}: another run is writing to {folder}. Stop it, or choose another folder."
        ) from None
    except OSError as error:
        raise InputError(f"{key}: can't write to {folder}: {error.strerror}.") from None


class RunFolder:
    """Locked until `locks` closes."""

    def __init__(
        self, path: Path, address: str | None, settings: Settings, locks: ExitStack
    ) -> None:
        self.path, self._settings, self._elsewhere = path, settings, address is not None
        locks.enter_context(_lock(path, ".lock", "output_dir"))
        folder = Folder.at(address or path / CHECKPOINTS)
        if address and folder.system.type_name == "local":
            locks.enter_context(_lock(Path(folder.path), CHECKPOINTS_LOCK, "checkpoint_dir"))
            locks.callback(folder.delete, CHECKPOINTS_LOCK)
        self.checkpoints = Series(folder, settings.output_dir)

    def resume_point(self, dataset_fingerprint: str) -> Checkpoint | None:
        """The checkpoint to go on from. Refuses a folder that holds anything but this run."""
        latest = self.checkpoints.latest()
        owner = latest and self._elsewhere and latest.settings["output_dir"]
        # If its folder is gone, the run was moved here, or lived on a machine that is gone too.
        if owner and is_run(Path(owner)) and not self.path.samefile(owner):
            raise InputError(SHARED.format(self.checkpoints.folder, owner))
        names = CONFIG, METRICS, ROLLOUTS, MODEL, ADAPTER
        found = [name for name in names if (self.path / name).exists()]
        if latest is None and not found:
            return None
        if latest is None and (MODEL in found or ADAPTER in found or not is_run(self.path)):
            raise InputError(
                f"output_dir: {self.path} holds {', '.join(found)}, but no checkpoint to go on "
                "from. Choose another folder, so that nothing is overwritten."
            )
        stored = latest.settings if latest else config_files.read_file(self.path / CONFIG)
        changes = config_files.changed(stored, self._settings)
        if latest and latest.dataset_fingerprint != dataset_fingerprint:
            changes.append("dataset (its rows)")
        if changes:
            raise InputError(
                f"output_dir: {self.path} holds another run, which differs in "
                f"{', '.join(changes)}. Choose another folder, or put those keys back to resume."
            )
        return latest

    def write_config(self) -> None:
        text = config_files.to_yaml(config_files.describe(self._settings))
        Folder.at(self.path).write(CONFIG, text.encode())

    def rewind(self, iteration: int) -> None:
        """Forgets later iterations, which are about to be run again."""
        if (self.path / METRICS).exists():
            kept = (m for m in read_metrics(self.path) if m["training_iteration"] <= iteration)
            Folder.at(self.path).write(METRICS, _lines(kept))
        for file in (self.path / ROLLOUTS).glob("*.jsonl"):
            match = re.fullmatch(r"(\d{6,})(-evaluation)?", file.stem)
            if match and int(match[1]) > iteration:
                file.unlink()

    def add_metrics(self, metrics: Mapping[str, Any]) -> None:
        with (self.path / METRICS).open("ab") as file:
            file.write(_lines([metrics]))
            file.flush()
            os.fsync(file.fileno())  # before a checkpoint says that this iteration happened

    def write_rollouts(self, stem: str, groups: list[Group], extras: list[dict[str, Any]]) -> None:
        """`extras` hold each group's `advantages` in training, and its `set` in evaluation."""
        visuals = (
            p.visual for group in groups for episode in group.episodes for p in episode.paths
        )
        folder = Folder.at(self.path / ROLLOUTS / IMAGES)
        for key, picture in {p.key: p for v in visuals if v for p in v.pictures}.items():
            if not folder.has(name := f"{key:016x}.jpg"):
                folder.write(name, picture.thumbnail)
        if self._settings.mixture:
            extras = [{"part": g.task.part} | e for g, e in zip(groups, extras, strict=True)]
        rows = (_rollout(group, **extra) for group, extra in zip(groups, extras, strict=True))
        Folder.at(self.path / ROLLOUTS).write(f"{stem}.jsonl", _lines(rows))


def _lines(rows: Iterable[Mapping[str, Any]]) -> bytes:
    return "".join(json.dumps(row, allow_nan=False, default=str) + "\n" for row in rows).encode()


def _rollout(group: Group, advantages: list[float] | None = None, **labels: str) -> dict[str, Any]:
    scores, rewards = group.scores, group.rewards
    asked = [] if isinstance(group.prompt, str) else group.prompt
    completions = [
        {
            "messages": _with_files(asked + episode.messages, episode)[len(asked) :],
            "reward": rewards[index],
            "rewards": {name: values[index] for name, values in scores.by_function.items()},
            "advantage": advantages and advantages[index],
            "length": len(episode.versions),
            "cut": episode.cut,
            "ending": episode.ending,
            "versions": sorted(set(episode.versions.tolist())),
            "extras": {name: values[index] for name, values in scores.extras.items()},
            **_calls(episode, asked),
        }
        for index, episode in enumerate(group.episodes)
    ]
    prompt = _with_files(asked, group.episodes[0]) or group.prompt
    place = {"task": group.task.number, "row": group.task.row.origin}
    return labels | place | {"prompt": prompt, "completions": completions}


def _calls(episode: Episode, asked: list[Message]) -> dict[str, Any]:
    """An agent's, and its own prompt if that isn't the group's."""
    if not episode.calls:
        return {}
    own = {} if episode.prompt == asked else {"prompt": _with_files([*episode.prompt], episode)}
    return own | {"calls": [call._asdict() for call in episode.calls]}


def _with_files(messages: list[Message], episode: Episode) -> list[Message]:
    """Points each image part at its thumbnail. An agent's name theirs, and others come in order."""
    visual = episode.paths[-1].visual if episode.paths else None
    keys = (picture.key for picture in (visual.pictures if visual else ()))

    def filed(part: dict[str, Any]) -> dict[str, Any]:
        if part["type"] != "image":
            return part
        key = part["key"] if "key" in part else next(keys)
        return {"type": "image", "file": f"{IMAGES}/{key:016x}.jpg"}

    def shown(message: Message) -> Message:
        content = message.get("content", "")
        return (
            message if isinstance(content, str) else message | {"content": [*map(filed, content)]}
        )

    return list(map(shown, messages))
