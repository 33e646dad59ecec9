"""Finds the held-out prompts that the training rows have too, so that training can skip them."""

import hashlib
import os
from collections import defaultdict
from collections.abc import Hashable, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from env_runners.prompts.chat import Turn
from env_runners.prompts.messages import text_of
from env_runners.prompts.row import Row
from learner.data.tasks import NoRows, TaskSource

Place = tuple[str, int]  # a part or a held-out set, and the index of one of its rows


@dataclass(frozen=True)
class Overlap:
    twins: dict[Place, list[Place]]  # for an evaluated row, the training rows with its prompt
    skipped: dict[str, frozenset[int]]  # the training rows that are left out, by part

    @classmethod
    def of(
        cls,
        training: Mapping[str, TaskSource],
        sets: Mapping[str, TaskSource],
        limits: Mapping[str, int | None],
    ) -> "Overlap":
        """`limits` are the most prompts that are evaluated, by set.

        A part with no other rows keeps those that no evaluation reaches. If there are none of
        those either, the user has asked for a score on the training rows, and it keeps all.
        """
        twins = _twins(training, sets)
        evaluated = {
            (name, source.index(number))
            for name, source in sets.items()
            if twins
            for number in range(min(limits[name] or len(source.rows), len(source.rows)))
        }
        skipped = {}
        for part, source in training.items():
            choices = (
                frozenset(index for held in some for own, index in twins[held] if own == part)
                for some in (twins.keys(), twins.keys() & evaluated, ())
            )
            skipped[part] = next(rows for rows in choices if len(rows) < len(source.rows))
        return cls({held: twins[held] for held in twins.keys() & evaluated}, skipped)

    def untrained(
        self,
        training: Mapping[str, TaskSource],
        cursors: Mapping[str, int],
        known: Mapping[str, Iterable[int]],
    ) -> dict[str, list[int]]:
        """The skipped rows that were never trained on, by part, for a run that resumes.

        Other rows may have been held out before. `known` are those that were untrained then.
        """
        return {
            part: sorted(
                rows & {*known.get(part, ()), *training[part].unreached(cursors.get(part, 0))}
            )
            for part, rows in self.skipped.items()
            if rows
        }

    def counts(self, name: str, untrained: Mapping[str, Iterable[int]]) -> dict[str, int]:
        """Of a set's prompts: those that the training rows have too, and those trained on."""
        clean = {(part, index) for part, own in untrained.items() for index in own}
        shared = [places for (own, _), places in self.twins.items() if own == name]
        trained = sum(not clean.issuperset(places) for places in shared)
        return {"prompts/overlap": len(shared), "prompts/trained_on": trained}


def _twins(
    training: Mapping[str, TaskSource], sets: Mapping[str, TaskSource]
) -> dict[Place, list[Place]]:
    """Images are read only for rows that agree in their text and in their images' sizes."""
    held: dict[Hashable, list[Place]] = defaultdict(list)
    for place, row, shown in _rows(sets):
        held[_key(row, shown)].append(place)
    twins: dict[Place, list[Place]] = defaultdict(list)
    images: dict[Place, list[bytes]] = {}
    for place, row, shown in _rows(training) if held else ():
        if alike := held.get(_key(row, shown)):
            ours = [*map(_image_digest, row.images)]
            for name, index in alike:
                if (name, index) not in images:
                    images[name, index] = [*map(_image_digest, sets[name].rows[index].images)]
                if images[name, index] == ours:
                    twins[name, index].append(place)
    return dict(twins)


def _rows(sources: Mapping[str, TaskSource]) -> Iterable[tuple[Place, Row, bool]]:
    for name, source in sources.items():
        for index in range(0 if isinstance(source.rows, NoRows) else len(source.rows)):
            yield (name, index), source.rows[index], source.shown


def _key(row: Row, shown: bool) -> Hashable:
    """An env or an agent may make its problem of any column, so then all of them count."""
    words = " ".join(map(text_of, Turn(row.prompt).messages)).split()
    columns = () if shown else sorted((k, str(v)) for k, v in row.columns.items() if v is not None)
    return hashlib.sha256(ascii((words, columns)).encode()).digest(), *map(_size, row.images)


def _is_file(image: Any) -> bool:
    return isinstance(image, str) and not image.startswith("data:")


def _size(image: Any) -> int:
    if _is_file(image):
        return os.path.getsize(image)  # noqa: PTH202
    return len(image) if isinstance(image, str | bytes) else np.asarray(image).nbytes


def _image_digest(image: Any) -> bytes:
    if isinstance(image, str):
        image = Path(image).read_bytes() if _is_file(image) else image.encode()
    return hashlib.sha256(
        image if isinstance(image, bytes) else np.asarray(image).tobytes()
    ).digest()
