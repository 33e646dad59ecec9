"""Products that are too large to guess, and a tool that works them out."""

import random
from typing import Literal


def calculate(a: int, operation: Literal["+", "-", "*"], b: int) -> int:
    """Adds, subtracts or multiplies two whole numbers.

    Args:
        a: The first number.
        operation: What to do with them.
        b: The second number.
    """
    a, b = int(a), int(b)  # The model may send anything, and "a" * 10**12 is valid Python.
    return {"+": a + b, "-": a - b, "*": a * b}[operation]


def products():
    rng = random.Random(0)
    pairs = [rng.sample(range(1000, 100_000), 2) for _ in range(2000)]
    return [{"question": f"What is {a} times {b}?", "answer": str(a * b)} for a, b in pairs]
