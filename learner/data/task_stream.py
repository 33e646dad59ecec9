"""Dataset rows as numbered tasks."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache, partial
from itertools import count, islice
from typing import TypeVar

import numpy as np

from env_runners.episodes.episode_config import row_turn
from env_runners.prompts.chat import Chat, Turn
from env_runners.prompts.image_loading import read_image
from env_runners.prompts.messages import encodable, show, text_of
from env_runners.prompts.row_records import MAIN, Row
from env_runners.records import Sampling, Task, derive_seed
from learner.data.rows import Rows
from rewards.base.errors import InputError, error_context

# A token rarely spans more characters, and tokenising megabytes only to drop them takes seconds.
MAX_CHARACTERS_PER_TOKEN = 64
MAX_DROPPED_IN_A_ROW = 10_000

Numbers = TypeVar("Numbers", int, np.ndarray)
Measure = Callable[["TaskSource", int], int]  # gives the tokens of a task's prompt, by its number


def _max_tokens(row: Row) -> int:
    """An upper bound on a prompt's tokens without its template: each holds at least a byte."""
    return len(ascii(row.prompt))


def _min_tokens(row: Row) -> int:
    return sum(len(text_of(m)) for m in Turn(row.prompt).messages) // MAX_CHARACTERS_PER_TOKEN


def permutation(seed: int, size: int, epoch: int) -> np.ndarray:
    return np.random.default_rng([seed, epoch]).permutation(size).astype(np.uint32)


@dataclass(frozen=True)
class NoRows:
    """Empty rows for an env or an agent without a dataset, whose episodes differ by seed."""

    size: int
    column_names = ()
    fingerprint = ""
    has_images = False

    def __len__(self) -> int:
        return self.size

    def __getitem__(self, index: int) -> Row:
        return Row("", {}, "an episode")


@dataclass(frozen=True)
class TaskSource:
    """A dataset's tasks. Task `n` is the `n`th row of an endless series of shuffled epochs."""

    key: str
    rows: Rows | NoRows
    chat: Chat
    max_prompt_length: int
    group_size: int
    sampling: Sampling
    seed: int
    shown: bool = True  # whether a row's prompt is what the model sees, rather than an env's input
    part: str = MAIN
    skipped: frozenset[int] = frozenset()  # the indices of rows that are held out
    hint_column: str | None = None

    def error_context(self, row: Row) -> AbstractContextManager[None]:
        return error_context(f"{self.key}: {row.origin}")

    @cached_property
    def _shortest(self) -> list[int]:
        """The tokens of the shortest prompt so far, in a list so that they can change."""
        return [self.max_prompt_length]

    def _may_be_long(self, row: Row) -> bool:
        """Whether a prompt must be measured before it becomes a task.

        Runners measure those with images or an env as they sample. Any prompt is longer than its
        template, which bounds most others, unless a row's tools or keywords change the template.
        """
        bound = self._shortest[0] + _max_tokens(row)
        unsure = bool(row.template_kwargs) or bound > self.max_prompt_length
        return self.shown and not row.images and unsure

    def to_measure(self, index: int) -> Row | None:
        """Reads a row ahead of its turn, if it is one that `prompt_length` would tokenise."""
        with suppress(InputError):  # It is raised again in its turn.
            row = self.rows[index]
            if self._may_be_long(row) and _min_tokens(row) <= self.max_prompt_length:
                return row
        return None

    def prompt_length(self, row: Row) -> int:
        if (at_least := _min_tokens(row)) > self.max_prompt_length:
            return at_least
        with self.error_context(row):
            return len(self.chat.begin(row_turn(row)).ids)

    @cached_property
    def _order(self) -> Callable[[int], np.ndarray]:
        """Gives an epoch's shuffled indices, counting epochs from 0."""
        return lru_cache(maxsize=2)(partial(permutation, self.seed, len(self.rows)))

    def index(self, number: int) -> int:
        """The index of a task's row."""
        epoch, place = divmod(number, len(self.rows))
        return int(self._order(epoch)[place])

    def indices(self, start: int, end: int) -> np.ndarray:
        """The indices of the rows of the tasks from `start` to `end`."""
        size = len(self.rows)
        epochs = range(start // size, max(start, end - 1) // size + 1)
        return np.concatenate(
            [self._order(n)[max(0, start - n * size) : end - n * size] for n in epochs]
        )

    def epoch(self, number: Numbers) -> Numbers:
        """Which pass over the rows a task is in, from 1."""
        return number // len(self.rows) + 1

    def unreached(self, cursor: int) -> list[int]:
        """The indices of the rows that no task before `cursor` has."""
        return list(self._order(0)[cursor:].tolist())

    def skips(self, start: int, end: int) -> int:
        """How many of the tasks from `start` to `end` are skipped as held out."""
        return sum(self.index(n) in self.skipped for n in range(start, end)) if self.skipped else 0

    def task(self, number: int) -> Task:
        """Makes a task, with its row's images read."""
        row = self.rows[self.index(number)]
        if row.images:
            with self.error_context(row):
                row = replace(row, images=tuple(map(read_image, row.images)))
        seed, epoch = derive_seed(self.seed, number), number / len(self.rows)
        shape = self.group_size, self.sampling, self.part
        return Task(number, seed, row, *shape, epoch=epoch, hint=self.hint(row))

    def hint(self, row: Row) -> str:
        """A row's text for the teacher, which is empty if it has none."""
        cell = row.columns[self.hint_column] if self.hint_column else None
        if cell is None or cell != cell:  # pandas has NaN there.
            return ""
        if not isinstance(cell, str | int | float):
            raise InputError(
                f"{self.key}: {row.origin}: {self.hint_column} is {show(cell)}, but teacher_hint "
                "needs a column of text."
            )
        return encodable(str(cell).strip())

    def tasks(self, start: int = 0) -> Iterator[Task]:
        """Yields tasks from number `start` on. A prompt over the limit is skipped, never cut."""
        return (task for task, _ in self.fitting(count(start)))

    def fitting(
        self, numbers: Iterable[int], measure: Measure | None = None
    ) -> Iterator[tuple[Task, int]]:
        """Yields the tasks whose prompts fit, each with how many just before it were too long."""
        dropped = 0
        for number in numbers:
            if self.index(number) in self.skipped:
                continue
            row, length = (task := self.task(number)).row, 0
            if self._may_be_long(row):
                length = measure(self, number) if measure else self.prompt_length(row)
                if not row.template_kwargs:
                    self._shortest[0] = min(self._shortest[0], length)
            if length <= self.max_prompt_length:
                yield task, dropped
                dropped = 0
            elif (dropped := dropped + 1) >= self.patience:
                raise self.too_long_error(f"{row.origin} has {length} tokens")

    @property
    def patience(self) -> int:
        """How many consecutive prompts may be too long before the run stops."""
        return min(2 * len(self.rows), MAX_DROPPED_IN_A_ROW)

    def too_long_error(self, example: str) -> InputError:
        return InputError(
            f"{self.key}: no prompt fits max_prompt_length, which is {self.max_prompt_length}; "
            f"{example}. Raise it, or lower max_completion_length if the model's context is full."
        )

    def first_epoch(self, limit: int | None) -> list[Task]:
        """Returns up to `limit` tasks of the first epoch, so that no row comes twice."""
        size = min(limit or len(self.rows), len(self.rows))
        return [task for task in islice(self.tasks(), size) if task.number < len(self.rows)]
