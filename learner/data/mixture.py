"""Interleaves the tasks of a mixture's parts in proportion to their weights."""

import hashlib
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

from env_runners.records import Task
from learner.data.task_stream import NoRows, TaskSource
from learner.records import PartCursors, Progress


@dataclass(frozen=True)
class Mixture:
    """A run's task sources, drawn from by smooth weighted round-robin.

    With weights 3 and 1, every four tasks are three of one and one of the other. A part whose
    row is too long gives its next one, and keeps its share.
    """

    sources: dict[str, TaskSource]
    weights: dict[str, float]  # none, if the run has no mixture

    @property
    def fingerprint(self) -> str:
        each = {name: source.rows.fingerprint for name, source in self.sources.items()}
        if not self.weights:
            return "".join(each.values())
        return hashlib.sha256(repr(each).encode()).hexdigest()[:32]

    @property
    def one_pass(self) -> int:
        """How many tasks it takes to draw every row of every part."""
        total = sum(self.weights.values()) or 1
        tasks = max(
            (len(source.rows) - len(source.skipped)) * total / self.weights.get(name, 1)
            for name, source in self.sources.items()
            if not isinstance(source.rows, NoRows)
        )
        return math.ceil(round(tasks, 6))

    def cursors(self, progress: Progress) -> dict[str, int]:
        """Each part's first task that hasn't been trained on."""
        if not self.weights:
            return dict.fromkeys(self.sources, progress.cursor)
        places = progress.parts or {}
        return {name: places[name]["cursor"] if name in places else 0 for name in self.sources}

    def skips(self, before: Progress, after: Progress) -> int:
        """How many held-out rows were skipped between two points of a run."""
        start, end = self.cursors(before), self.cursors(after)
        return sum(source.skips(start[name], end[name]) for name, source in self.sources.items())

    def tasks(self, start: Progress) -> Iterator[tuple[Task, PartCursors | None]]:
        """Yields each task with the parts' state after it. Task numbers count skipped rows too."""
        if not self.weights:
            (source,) = self.sources.values()
            return ((task, None) for task in source.tasks(start.cursor))
        return self._mixed(start.cursor, start.parts or {})

    def _mixed(self, cursor: int, known: PartCursors) -> Iterator[tuple[Task, PartCursors]]:
        places = {name: known.get(name, {"cursor": 0, "credit": 0.0}) for name in self.sources}
        streams = {name: self.sources[name].tasks(places[name]["cursor"]) for name in places}
        while True:
            places = {
                name: {**place, "credit": place["credit"] + self.weights[name]}
                for name, place in places.items()
            }
            name = max(places, key=lambda name: places[name]["credit"])
            task, place = next(streams[name]), places[name]
            cursor += task.number + 1 - place["cursor"]
            place["cursor"] = task.number + 1
            place["credit"] -= sum(self.weights.values())
            yield replace(task, number=cursor - 1), places
