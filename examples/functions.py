"""Small functions to write, each with asserts in MBPP's layout."""

import random

TASKS = {
    "{n} less than twice x": "2 * x - {n}",
    "{n} more than the square of x": "x * x + {n}",
    "how far x is from {n}": "abs(x - {n})",
    "how many whole times {n} goes into x": "x // {n}",
    "whether x is a multiple of {n}": "x % {n} == 0",
    "x, but at most {n}": "min(x, {n})",
    "x, but at least {n}": "max(x, {n})",
    "x subtracted from {n}": "{n} - x",
}


def problem(words, formula, n):
    solution = f"def f(x):\n    return {formula.format(n=n)}"
    names = {}
    exec(solution, names)
    return {
        "question": f"Write a Python function f(x) that returns {words.format(n=n)}.",
        "test_list": [f"assert f({x}) == {names['f'](x)}" for x in (1, n, n + 1, 3 * n + 2)],
        "code": solution,
    }


rows = [problem(*task, n) for task in TASKS.items() for n in range(2, 100)]
random.Random(0).shuffle(rows)


def held_out():
    return rows[:100]


def train():
    return rows[100:]
