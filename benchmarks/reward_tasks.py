"""Tasks of mixed difficulty for `make bench-reward`, each with the held-out score to reach."""

import math
import random
from collections.abc import Callable
from typing import Any, NamedTuple

Problem = tuple[str, int]  # an expression and its value
Kind = Callable[[random.Random], Problem]
Rows = list[dict[str, str]]

ROWS_OF_A_KIND, HELD_OUT_ROWS = 64, 128


class RewardTask(NamedTuple):
    learnable: Kind  # a third of the training rows, and all the held-out ones
    hard: tuple[Kind, Kind]  # which SmolLM2-135M hardly ever solves
    target: float

    def keys(self) -> dict[str, Any]:
        """Returns the task's config keys. Its rows are the same for every seed."""
        rng = random.Random(0)
        examples = "".join("{} = {}\n".format(*self.learnable(rng)) for _ in range(2))

        def distinct(kind: Kind, count: int) -> Rows:
            problems: dict[str, int] = {}
            while len(problems) < count:
                problems.update([kind(rng)])
            return [{"prompt": f"{examples}{x} =", "answer": str(n)} for x, n in problems.items()]

        learnable = distinct(self.learnable, ROWS_OF_A_KIND + HELD_OUT_ROWS)
        hard = [row for kind in self.hard for row in distinct(kind, ROWS_OF_A_KIND)]
        return {
            "dataset": learnable[:ROWS_OF_A_KIND] + hard,
            "eval_dataset": learnable[ROWS_OF_A_KIND:],
            "rewards": ["exact_match"],
            "stop": ["\n"],
            "max_completion_length": 10,
        }


def _call(function: Callable[[list[int]], int], numbers: list[int]) -> Problem:
    return f"{function.__name__}({', '.join(map(str, numbers))})", function(numbers)


def _extreme(rng: random.Random) -> Problem:
    return _call(rng.choice([min, max]), rng.sample(range(10, 100), 3))


def _total(rng: random.Random) -> Problem:
    return _call(sum, rng.sample(range(1000, 10_000), 3))


def _product_of_three(rng: random.Random) -> Problem:
    return _call(math.prod, rng.sample(range(10, 100), 3))


def _sum(rng: random.Random) -> Problem:
    a, b = sorted(rng.sample(range(10, 100), 2))
    if (a + b) % 2:  # Each pair has one order, so that no held-out sum is a trained one reversed.
        a, b = b, a
    return f"{a} + {b}", a + b


def _product(rng: random.Random) -> Problem:
    a, b = rng.randrange(100, 1000), rng.randrange(11, 100)
    return f"{a} * {b}", a * b


def _quotient(rng: random.Random) -> Problem:
    a, b = rng.randrange(100, 1000), rng.randrange(11, 100)
    return f"{a * b} / {b}", a


TASKS = {
    "lists": RewardTask(_extreme, (_total, _product_of_three), 0.8),
    "arithmetic": RewardTask(_sum, (_product, _quotient), 0.6),
}
