"""Finds the held-out prompts that the training rows have too, so that training can skip them."""

import hashlib
import os
from collections import defaultdict
from collections.abc import Hashable, Iterable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from env_runners.prompts.chat import Turn
from env_runners.prompts.messages import text_of
from env_runners.prompts.row_records import Message, Row
from learner.data.rows import is_image_path
from learner.data.task_stream import NoRows, TaskSource

RowRef = tuple[str, int]  # a part or a held-out set, and the index of one of its rows


@dataclass(frozen=True)
class Overlap:
    """The prompts that the training data and the held-out sets share."""

    matches: dict[RowRef, list[RowRef]]  # for an evaluated row, the training rows with its prompt
    skipped: dict[str, frozenset[int]]  # the training rows that are left out, by part

    @classmethod
    def of(
        cls,
        training: Mapping[str, TaskSource],
        sets: Mapping[str, TaskSource],
        limits: Mapping[str, int | None],
    ) -> "Overlap":
        """Finds the shared prompts. `limits` caps the evaluated prompts of each set.

        A part with no other rows keeps those that no evaluation reaches. If there are none of
        those either, the user has asked for a score on the training rows, and it keeps all.
        """
        matches = _find_matches(_rows(training), sets)
        evaluated = {
            (name, source.index(number))
            for name, source in sets.items()
            if matches
            for number in range(min(limits[name] or len(source.rows), len(source.rows)))
        }
        skipped = {}
        for part, source in training.items():
            choices = (
                frozenset(index for held in some for own, index in matches[held] if own == part)
                for some in (matches.keys(), matches.keys() & evaluated, ())
            )
            skipped[part] = next(rows for rows in choices if len(rows) < len(source.rows))
        return cls({held: matches[held] for held in matches.keys() & evaluated}, skipped)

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
        """Counts a set's prompts that the training rows have too, and those trained on."""
        clean = {(part, index) for part, own in untrained.items() for index in own}
        shared = [refs for (own, _), refs in self.matches.items() if own == name]
        trained = sum(not clean.issuperset(refs) for refs in shared)
        return {"prompts/overlap": len(shared), "prompts/trained_on": trained}


def held_out_among(prompts: Iterable[Row], sets: Mapping[str, TaskSource]) -> set[int]:
    """The indices of those prompts that a held-out set has too."""
    rows = ((("", index), row, True) for index, row in enumerate(prompts))
    matches = _find_matches(rows, {name: replace(one, shown=True) for name, one in sets.items()})
    return {index for refs in matches.values() for _, index in refs}


def _find_matches(
    training: Iterable[tuple[RowRef, Row, bool]], sets: Mapping[str, TaskSource]
) -> dict[RowRef, list[RowRef]]:
    """Maps each held-out row to the training rows that have the same prompt and images."""
    # A system message that a whole set shares is an instruction, and no part of its questions.
    with_system = {name: _systems_differ(source) for name, source in sets.items()}
    held: dict[Hashable, list[RowRef]] = defaultdict(list)
    for ref, row, shown in _rows(sets):
        held[_key(row, shown, with_system[ref[0]])].append(ref)
    kinds = set(with_system.values())
    matches: dict[RowRef, list[RowRef]] = defaultdict(list)
    images: dict[RowRef, list[bytes]] = {}
    for ref, row, shown in training if held else ():
        # Images are read only for rows that agree in their text and their images' sizes.
        if alike := [one for kind in kinds for one in held.get(_key(row, shown, kind), ())]:
            ours = [*map(_image_digest, row.images)]
            for name, index in alike:
                if (name, index) not in images:
                    images[name, index] = [*map(_image_digest, sets[name].rows[index].images)]
                if images[name, index] == ours:
                    matches[name, index].append(ref)
    return dict(matches)


def _rows(sources: Mapping[str, TaskSource]) -> Iterable[tuple[RowRef, Row, bool]]:
    for name, source in sources.items():
        for index in range(0 if isinstance(source.rows, NoRows) else len(source.rows)):
            yield (name, index), source.rows[index], source.shown


def _systems_differ(source: TaskSource) -> bool:
    prompts = (Turn(row.prompt).messages for _, row, _ in _rows({"": source}))
    return len({_words(filter(_is_system, messages)) for messages in prompts}) > 1


def _is_system(message: Message) -> bool:
    return message["role"] in ("system", "developer")


def _words(messages: Iterable[Message]) -> str:
    return " ".join(" ".join(map(text_of, messages)).split())


def _key(row: Row, shown: bool, with_system: bool) -> Hashable:
    """A row's identity. All columns count for an env or an agent, which may read any of them."""
    messages = Turn(row.prompt).messages
    asked = [message for message in messages if not _is_system(message)]
    words = with_system, _words(messages if with_system or not asked else asked)
    columns = () if shown else sorted((k, str(v)) for k, v in row.columns.items() if v is not None)
    return hashlib.sha256(ascii((words, columns)).encode()).digest(), *map(_size, row.images)


def _size(image: Any) -> int:
    if is_image_path(image):
        return os.path.getsize(image)  # noqa: PTH202
    return len(image) if isinstance(image, str | bytes) else np.asarray(image).nbytes


def _image_digest(image: Any) -> bytes:
    if isinstance(image, str):
        image = Path(image).read_bytes() if is_image_path(image) else image.encode()
    return hashlib.sha256(
        image if isinstance(image, bytes) else np.asarray(image).tobytes()
    ).digest()
