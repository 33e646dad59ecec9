"""`output_dir`: a run's config, metrics, rollouts, checkpoints and model."""

import json
import os
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from env_runners.prompts.row import Message
from env_runners.records import Group, Trajectory
from learner.settings import config_files
from learner.settings.validation import Settings
from learner.storage.checkpoints import Checkpoint, Series
from learner.storage.folder import Folder
from learner.storage.run_files import (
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


class RunFolder:
    """Locked for as long as it is open."""

    def __init__(self, path: Path, checkpoint_dir: str | None) -> None:
        self.path = path
        self.checkpoints = Series(Folder.at(checkpoint_dir or path / CHECKPOINTS))
        self._lock = FileLock(path / ".lock", timeout=0, thread_local=False)
        try:
            path.mkdir(parents=True, exist_ok=True)
            self._lock.acquire()
        except Timeout:
            raise InputError(
                f"output_dir: another run is writing to {path}. Stop it, or choose another folder."
            ) from None
        except OSError as error:
            raise InputError(f"output_dir: can't write to {path}: {error.strerror}.") from None

    def close(self) -> None:
        self._lock.release()

    def resume_point(self, settings: Settings, dataset_fingerprint: str) -> Checkpoint | None:
        """The checkpoint to go on from. Refuses a folder that holds anything but this run."""
        latest = self.checkpoints.latest()
        found = [name for name in (CONFIG, METRICS, ROLLOUTS, MODEL) if (self.path / name).exists()]
        if latest is None and not found:
            return None
        if latest is None and (MODEL in found or not is_run(self.path)):
            raise InputError(
                f"output_dir: {self.path} holds {', '.join(found)}, but no checkpoint to go on "
                "from. Choose another folder, so that nothing is overwritten."
            )
        stored = latest.settings if latest else config_files.read_file(self.path / CONFIG)
        changes = config_files.changed(stored, settings)
        if latest and latest.dataset_fingerprint != dataset_fingerprint:
            changes.append("dataset (its rows)")
        if changes:
            raise InputError(
                f"output_dir: {self.path} holds another run, which differs in "
                f"{', '.join(changes)}. Choose another folder, or put those keys back to resume."
            )
        return latest

    def write_config(self, settings: Settings) -> None:
        Folder.at(self.path).write(
            CONFIG, config_files.to_yaml(config_files.describe(settings)).encode()
        )

    def rewind(self, iteration: int) -> None:
        """Forgets later iterations, which are about to be run again."""
        if (self.path / METRICS).exists():
            kept = (m for m in read_metrics(self.path) if m["training_iteration"] <= iteration)
            Folder.at(self.path).write(METRICS, _lines(kept))
        for file in (self.path / ROLLOUTS).glob("*.jsonl"):
            if (match := re.match(r"\d+", file.name)) and int(match[0]) > iteration:
                file.unlink()

    def add_metrics(self, metrics: Mapping[str, Any]) -> None:
        with (self.path / METRICS).open("ab") as file:
            file.write(_lines([metrics]))
            file.flush()
            os.fsync(file.fileno())  # before a checkpoint says that this iteration happened

    def write_rollouts(
        self, iteration: int, groups: list[Group], advantages: list[list[float]]
    ) -> None:
        self._write_images(groups)
        rows = (_rollout(*pair) for pair in zip(groups, advantages, strict=True))
        Folder.at(self.path / ROLLOUTS).write(f"{iteration:06}.jsonl", _lines(rows))

    def write_evaluation(self, iteration: int, sets: Mapping[str, list[Group]]) -> None:
        self._write_images([group for groups in sets.values() for group in groups])
        rows = ({"set": name} | _rollout(g, None) for name, groups in sets.items() for g in groups)
        Folder.at(self.path / ROLLOUTS).write(f"{iteration:06}-evaluation.jsonl", _lines(rows))

    def _write_images(self, groups: list[Group]) -> None:
        visuals = (t.visual for group in groups for t in group.trajectories if t.visual)
        folder = Folder.at(self.path / ROLLOUTS / IMAGES)
        for key, picture in {p.key: p for visual in visuals for p in visual.pictures}.items():
            if not folder.has(name := f"{key:016x}.jpg"):
                folder.write(name, picture.thumbnail)


def _lines(rows: Iterable[Mapping[str, Any]]) -> bytes:
    return "".join(json.dumps(row, allow_nan=False, default=str) + "\n" for row in rows).encode()


def _rollout(group: Group, advantages: list[float] | None) -> dict[str, Any]:
    scores, rewards = group.scores, group.rewards
    first, prompt = group.trajectories[0], group.prompt
    asked = [] if isinstance(prompt, str) else prompt
    completions = [
        {
            "messages": _with_files(asked + trajectory.messages, trajectory)[len(asked) :],
            "reward": rewards[index],
            "rewards": {name: values[index] for name, values in scores.by_function.items()},
            "advantage": advantages and advantages[index],
            "length": len(trajectory.sampled),
            "cut": trajectory.cut,
            "ending": trajectory.ending,
            "versions": sorted(set(trajectory.versions.tolist())),
            "extras": {name: values[index] for name, values in scores.extras.items()},
        }
        for index, trajectory in enumerate(group.trajectories)
    ]
    task = group.task
    return {
        "task": task.number,
        "row": task.row.origin,
        "prompt": _with_files(asked, first) or prompt,
        "completions": completions,
    }


def _with_files(messages: list[Message], trajectory: Trajectory) -> list[Message]:
    """Points each image part at its thumbnail."""
    if trajectory.visual is None:
        return messages
    files = (f"{IMAGES}/{picture.key:016x}.jpg" for picture in trajectory.visual.pictures)

    def parts(content: Any) -> Any:
        if isinstance(content, str):
            return content
        return [
            part | {"file": next(files)} if part["type"] == "image" else part for part in content
        ]

    return [message | {"content": parts(message.get("content", ""))} for message in messages]
