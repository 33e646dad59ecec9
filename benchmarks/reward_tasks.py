"""Tasks of mixed difficulty for `make bench-reward`. Their rows are the same for every seed."""

import random
from collections.abc import Callable
from typing import NamedTuple

Rows = list[dict[str, str]]
Problem = tuple[str, object]  # a question and its answer
Kind = Callable[[random.Random], Problem]

ANIMALS = ["tiger", "horse", "rabbit", "monkey", "sheep", "goat", "wolf", "fox", "bear", "mouse"]
DIGITS = ("zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine")


class RewardTask(NamedTuple):
    dataset: Rows
    eval_dataset: Rows
    target: float  # the held-out score to reach
    budget: int  # the sampled tokens after which a run gives up


def _rows(kind: Kind, count: int) -> Rows:
    """Makes distinct problems, each after the same two others as examples."""
    rng, problems = random.Random(0), dict[str, object]()
    while len(problems) < count + 2:
        problems.update([kind(rng)])
    listed = list(problems.items())
    shown = "".join(f"{question} {answer}\n" for question, answer in listed[:2])
    return [{"prompt": shown + question, "answer": str(answer)} for question, answer in listed[2:]]


def _next_number(rng: random.Random) -> Problem:
    number = rng.randrange(11, 99)
    return f"after {number} comes", number + 1


def _joined(rng: random.Random) -> Problem:
    a, b = rng.randrange(1, 10), rng.randrange(10)
    return f"join {a} and {b} =", f"{a}{b}"


def _first_word(rng: random.Random) -> Problem:
    words = rng.sample(ANIMALS, 3)
    return f"first of {', '.join(words)} =", words[0]


def _middle_word(rng: random.Random) -> Problem:
    words = rng.sample(ANIMALS, 3)
    return f"middle of {', '.join(words)} =", words[1]


def _previous_number(rng: random.Random) -> Problem:
    number = rng.randrange(11, 99)
    return f"before {number} comes", number - 1


def _second_digit(rng: random.Random) -> Problem:
    number = rng.randrange(1000, 10_000)
    return f"second digit of {number} =", number // 100 % 10


def _product(rng: random.Random) -> Problem:
    a, b = rng.randrange(100, 1000), rng.randrange(11, 100)
    return f"{a} * {b} =", a * b


def _quotient(rng: random.Random) -> Problem:
    a, b = rng.randrange(100, 1000), rng.randrange(11, 100)
    return f"{a * b} / {b} =", a


def _last_digit(rng: random.Random) -> Problem:
    number = rng.randrange(1000, 10_000)
    return f"last digit of {number} =", number % 10


def _skills() -> RewardTask:
    """A third of the rows ask for six small skills. The rest is arithmetic that is too hard."""
    kinds = _next_number, _previous_number, _joined, _first_word, _middle_word, _second_digit
    learnable = [_rows(kind, 20) for kind in kinds]
    training = [row for own in learnable for row in own[:12]]
    held_out = [row for own in learnable for row in own[12:]]
    return RewardTask(training + _rows(_product, 72) + _rows(_quotient, 72), held_out, 0.85, 8000)


def _digits() -> RewardTask:
    """All rows ask for a last digit. Half have it spelled out as their answer, and never pass."""
    rows = _rows(_last_digit, 160)
    spelled = [row | {"answer": DIGITS[int(row["answer"])]} for row in rows[:64]]
    return RewardTask(spelled + rows[64:128], rows[128:], 0.9, 4000)


TASKS = {"skills": _skills(), "digits": _digits()}
