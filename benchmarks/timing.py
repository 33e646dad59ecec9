"""Times functions, and prints the results as tables."""

import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from statistics import median
from typing import Any, TypeVar

T = TypeVar("T")
GIB = 1 << 30


def in_turns(functions: Mapping[str, Callable[[], T]], rounds: int) -> dict[str, list[T]]:
    """Runs the functions in turn after a warm-up round, so that a slow minute hits all alike."""
    turns = [{name: run() for name, run in functions.items()} for _ in range(rounds + 1)]
    return {name: [turn[name] for turn in turns[1:]] for name in functions}


def seconds(function: Callable[[], object]) -> float:
    start = time.perf_counter()
    function()
    return time.perf_counter() - start


def spread(values: Sequence[float]) -> str:
    return f"{median(values):.3g} ({min(values):.3g} to {max(values):.3g})"


def print_table(rows: Iterable[Mapping[str, Any]]) -> None:
    """Prints a Markdown table, each row as soon as it is known."""
    for index, row in enumerate(rows):
        if index == 0:
            print(f"\n| {' | '.join(row)} |\n|{'---|' * len(row)}")
        print(f"| {' | '.join(map(str, row.values()))} |", flush=True)
