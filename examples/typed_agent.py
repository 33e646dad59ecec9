"""A pydantic-ai agent with a tool and a typed result. Nothing in it is particular to Cohort."""

import random

from pydantic import BaseModel
from pydantic_ai import Agent


class Product(BaseModel):
    value: int


agent = Agent("openai:gpt-5", instructions="Multiply, then give the result.", output_type=Product)


@agent.tool_plain
def multiply(a: int, b: int) -> int:
    """Works out a times b."""
    return a * b


async def solve(row):
    result = await agent.run(row["question"])
    return float(result.output.value == row["answer"])


def problems():
    """Too large to guess, and all different."""
    for number in random.Random(0).sample(range(90 * 90), 1100):
        a, b = (10 + part for part in divmod(number, 90))
        yield {"question": f"What is {a} times {b}?", "answer": a * b}


def train():
    return list(problems())[100:]


def held_out():
    return list(problems())[:100]
