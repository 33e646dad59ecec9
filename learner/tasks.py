"""Dataset rows as numbered tasks."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache
from itertools import count, islice

import numpy as np

from env_runners.chat import Chat
from env_runners.data.row import Row
from env_runners.data.rows import Rows
from env_runners.records import Sampling, Task, derive_seed

# A token rarely spans more characters, and tokenising megabytes only to drop them takes seconds.
MAX_CHARACTERS_PER_TOKEN = 64
MAX_DROPPED_IN_A_ROW = 10_000


@lru_cache(maxsize=2)
def _order(seed: int, epoch: int, size: int) -> np.ndarray:
    return np.random.default_rng([seed, epoch]).permutation(size)


@dataclass(frozen=True)
class TaskSource:
    """Task `n` is the `n`th row of an endless series of shuffled passes over the data."""

    key: str
    rows: Rows
    chat: Chat
    max_prompt_length: int
    group_size: int
    sampling: Sampling
    seed: int

    def prompt_length(self, row: Row) -> int:
        parts = (
            [row.prompt] if isinstance(row.prompt, str) else [m.get("content") for m in row.prompt]
        )
        at_least = sum(len(part or "") for part in parts) // MAX_CHARACTERS_PER_TOKEN
        if at_least > self.max_prompt_length:
            return at_least
        try:
            return len(self.chat.encode(row.prompt))
        except ValueError as error:
            raise ValueError(f"{self.key}: {row.origin}: {error}") from None

    def row(self, number: int) -> Row:
        epoch, index = divmod(number, len(self.rows))
        return self.rows[int(_order(self.seed, epoch, len(self.rows))[index])]

    def tasks(self, start: int = 0) -> Iterator[Task]:
        """From number `start` on. A prompt over the limit is passed over, never cut."""
        dropped = 0
        for number in count(start):
            row = self.row(number)
            if (length := self.prompt_length(row)) <= self.max_prompt_length:
                dropped = 0
                seed, epoch = derive_seed(self.seed, number), number / len(self.rows)
                yield Task(number, seed, row, self.group_size, self.sampling, epoch=epoch)
            elif (dropped := dropped + 1) >= min(2 * len(self.rows), MAX_DROPPED_IN_A_ROW):
                raise ValueError(
                    f"{self.key}: no prompt fits max_prompt_length, which is "
                    f"{self.max_prompt_length}; {row.origin} has {length} tokens. Raise it, or "
                    "lower max_completion_length if the model's context is the limit."
                )

    def one_pass(self, limit: int | None) -> tuple[list[Task], int]:
        """Up to `limit` tasks with no row twice, and how many rows were passed over."""
        size = min(limit or len(self.rows), len(self.rows))
        tasks = [task for task in islice(self.tasks(), size) if task.number < len(self.rows)]
        read = tasks[-1].number + 1 if len(tasks) == size else len(self.rows)
        return tasks, read - len(tasks)
