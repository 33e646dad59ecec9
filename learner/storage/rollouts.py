"""Writes a file of rollouts, a task batch at a time. Imports little, as it is a Ray task."""

from collections.abc import Sequence
from itertools import groupby
from typing import Any, NamedTuple

import ray
from ray.exceptions import RayError

from learner.storage.folder import Folder
from learner.storage.run_files import json_line


class Entry(NamedTuple):
    """One group's line in a file of rollouts."""

    rollouts: Any  # a task batch's, by task id; or a reference to them
    task_id: int
    labels: dict[str, str]
    advantages: Sequence[float] = ()


def write(folder: Folder, name: str, entries: list[Entry]) -> int:
    """Writes the groups, and returns how many are missing because their node has gone."""
    missing = 0
    with folder.writing(name) as file:
        for source, own in groupby(entries, key=lambda entry: entry.rollouts):
            try:
                rollouts = ray.get(source) if isinstance(source, ray.ObjectRef) else source
            except RayError:
                missing += len(list(own))
                continue
            for entry in own:
                line, thumbnails = rollouts[entry.task_id]
                for path, thumbnail in thumbnails.items():
                    if not folder.has(path):
                        folder.write(path, thumbnail)
                for completion, value in zip(line["completions"], entry.advantages, strict=False):
                    completion["advantage"] = value
                file.write(json_line(entry.labels | line))
    return missing
