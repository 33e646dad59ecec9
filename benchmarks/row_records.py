"""Times what `prompt_selection: adaptive` adds to the driver's iteration, on a million rows."""

import json
import tempfile
import tracemalloc
from collections.abc import Iterator
from functools import partial
from itertools import islice
from statistics import median
from typing import Any, cast

import numpy as np

from benchmarks.timing import print_table, seconds
from learner.data.prompt_selection import Selection
from learner.data.row_history import RowHistory
from learner.data.rows import Rows, load_rows
from learner.data.task_stream import TaskSource
from learner.records import RowResult

ROWS, GROUP_SIZE, ITERATIONS = 10**6, 8, 30


def iterations(rows: Rows, prompts: int) -> Iterator[None]:
    """Chooses and records batch after batch. A third of the rows have signal."""
    unused, rng = cast(Any, None), np.random.default_rng(0)
    source = TaskSource("dataset", rows, unused, 0, GROUP_SIZE, unused, 0)
    history, cursor = RowHistory({"main": ROWS}, GROUP_SIZE), 0
    for iteration in range(ITERATIONS):
        selection = Selection.at(source, history.records["main"], cursor)
        numbers = list(islice(selection.chosen(cursor) if selection else range(ROWS), prompts))
        rewards = rng.integers(2, size=(prompts, GROUP_SIZE))
        history.add(
            RowResult("main", row, 1, iteration, (own * (row % 3 == 0)).tolist())
            for row, own in zip(map(source.index, numbers), rewards, strict=True)
        )
        cursor = numbers[-1] + 1
        yield


def costs(rows: Rows, prompts: int) -> dict[str, Any]:
    step = partial(next, iterations(rows, prompts))
    taken = median(seconds(step) for _ in range(ITERATIONS))
    tracemalloc.start()
    list(iterations(rows, prompts))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return {"Prompts": prompts, "Milliseconds": f"{1e3 * taken:.1f}", "MiB": f"{peak / 2**20:.0f}"}


def main() -> None:
    with tempfile.NamedTemporaryFile("w", suffix=".jsonl") as file:
        for n in range(ROWS):
            question = f"{'Factor' if n % 3 else 'Round'} the number {n}, and show each step."
            print(json.dumps({"question": question, "answer": str(n)}), file=file)
        file.flush()
        rows = load_rows(file.name)
    print_table(costs(rows, prompts) for prompts in (8, 64, 512))


if __name__ == "__main__":
    main()
