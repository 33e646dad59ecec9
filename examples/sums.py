"""Sums of two numbers below 50. A sum and its mirror image never lie on different sides."""

import random

pairs = [(a, b) for a in range(1, 50) for b in range(a, 50)]
rng = random.Random(0)
rng.shuffle(pairs)
rows = [
    {"question": "What is {} + {}?".format(*rng.sample(pair, 2)), "answer": str(sum(pair))}
    for pair in pairs
]


def train():
    return rows[100:]


def held_out():
    return rows[:100]


def with_hints():
    return [row | {"hint": f"Reply with exactly this: {row['answer']}"} for row in train()]
