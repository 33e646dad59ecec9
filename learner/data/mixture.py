"""Interleaves the tasks of a mixture's parts in proportion to their weights."""

import hashlib
import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from itertools import count
from typing import NamedTuple

from env_runners.records import Task
from learner.data.task_stream import Measure, NoRows, TaskSource
from learner.records import PartCursors, Progress

Chooser = Callable[[int], Iterator[int]]  # gives the numbers of a part's tasks, from one on


class Draw(NamedTuple):
    """A task, and where it came from."""

    task: Task  # numbered within the run, skipped rows included
    position: int  # its number within its part
    row: int  # its row's index
    too_long: int = 0  # rows that were passed over for it
    parts: PartCursors | None = None  # where a mixture's parts stand after it

    @classmethod
    def of(cls, source: TaskSource, task: Task, too_long: int = 0) -> "Draw":
        return cls(task, task.number, source.index(task.number), too_long)

    def numbered(self, number: int) -> "Draw":
        return self._replace(task=replace(self.task, number=number))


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
            (size - len(self.sources[name].skipped)) * total / self.weights.get(name, 1)
            for name, size in self.sizes.items()
        )
        return math.ceil(round(tasks, 6))

    @property
    def sizes(self) -> dict[str, int]:
        """The number of rows of each part that has a dataset."""
        sources = self.sources.items()
        return {name: len(one.rows) for name, one in sources if not isinstance(one.rows, NoRows)}

    def share(self, part: str) -> float:
        return self.weights[part] / sum(self.weights.values()) if self.weights else 1.0

    def cursors(self, progress: Progress) -> dict[str, int]:
        """The number after each part's latest task that has been trained on."""
        if not self.weights:
            return dict.fromkeys(self.sources, progress.cursor)
        places = progress.parts or {}
        return {name: places[name]["cursor"] if name in places else 0 for name in self.sources}

    def skips(self, before: Progress, after: Progress) -> int:
        """How many held-out rows were skipped between two points of a run."""
        start, end = self.cursors(before), self.cursors(after)
        return sum(source.skips(start[name], end[name]) for name, source in self.sources.items())

    def pending(self, progress: Progress) -> Iterator[Draw]:
        """Yields the tasks before the cursor that are yet to be trained on."""
        for number, part, position in progress.pending or ():
            # A checkpoint may be restored with other parts, and more rows may be held out since.
            source = self.sources.get(part)
            if source and source.index(position) not in source.skipped:
                yield Draw.of(source, source.task(position)).numbered(number)

    def draws(
        self,
        start: Progress,
        chosen: Mapping[str, Chooser] | None = None,
        measure: Measure | None = None,
    ) -> Iterator[Draw]:
        """Yields the tasks from the cursor on: a part's chosen ones, or by default all."""

        def stream(name: str, cursor: int) -> Iterator[Draw]:
            source, numbers = self.sources[name], (chosen or {}).get(name, count)(cursor)
            return (Draw.of(source, *fitting) for fitting in source.fitting(numbers, measure))

        streams = {name: stream(name, cursor) for name, cursor in self.cursors(start).items()}
        if not self.weights:
            return next(iter(streams.values()))
        return self._mixed(streams, start.cursor, start.parts or {})

    def _mixed(
        self, streams: Mapping[str, Iterator[Draw]], cursor: int, known: PartCursors
    ) -> Iterator[Draw]:
        places = {name: known.get(name, {"cursor": 0, "credit": 0.0}) for name in self.sources}
        while True:
            places = {
                name: {**place, "credit": place["credit"] + self.weights[name]}
                for name, place in places.items()
            }
            name = max(places, key=lambda name: places[name]["credit"])
            draw, place = next(streams[name]), places[name]
            cursor += draw.position + 1 - place["cursor"]
            place["cursor"] = draw.position + 1
            place["credit"] -= sum(self.weights.values())
            yield draw.numbered(cursor - 1)._replace(parts=places)
