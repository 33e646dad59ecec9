"""The one stream of a run's tasks, from all its parts in proportion."""

import hashlib
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

from env_runners.records import Task
from learner.data.tasks import NoRows, TaskSource
from learner.records import PartPlaces, Progress


@dataclass(frozen=True)
class Mixture:
    """At each draw every part earns its weight, and the richest pays the sum of them for a task.

    So with weights 3 and 1, every four tasks are three of one and one of the other. A part whose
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
        """The tasks within which every part's rows have all come up."""
        total = sum(self.weights.values()) or 1
        return max(
            math.ceil(
                round(
                    (len(source.rows) - len(source.skipped)) * total / self.weights.get(name, 1), 6
                )
            )
            for name, source in self.sources.items()
            if not isinstance(source.rows, NoRows)
        )

    def cursors(self, progress: Progress) -> dict[str, int]:
        """Each part's first task that hasn't been trained on."""
        if not self.weights:
            return dict.fromkeys(self.sources, progress.cursor)
        places = progress.parts or {}
        return {name: places[name]["cursor"] if name in places else 0 for name in self.sources}

    def skips(self, before: Progress, after: Progress) -> int:
        """How many rows were passed over between the two as held out."""
        start, end = self.cursors(before), self.cursors(after)
        return sum(source.skips(start[name], end[name]) for name, source in self.sources.items())

    def tasks(self, start: Progress) -> Iterator[tuple[Task, PartPlaces | None]]:
        """Each with where the parts stand after it. Numbers count the rows passed over too."""
        if not self.weights:
            (source,) = self.sources.values()
            return ((task, None) for task in source.tasks(start.cursor))
        return self._mixed(start.cursor, start.parts or {})

    def _mixed(self, cursor: int, known: PartPlaces) -> Iterator[tuple[Task, PartPlaces]]:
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
