"""An agent in the OpenAI Agents SDK, with a tool and a typed result, as its quick start has it."""

import random
from typing import Literal

from agents import Agent, Runner, function_tool
from pydantic import BaseModel


class Result(BaseModel):
    value: int


@function_tool
def calculate(a: int, op: Literal["plus", "minus", "times"], b: int) -> int:
    """Works out a plus, minus or times b."""
    return {"plus": a + b, "minus": a - b, "times": a * b}[op]


agent = Agent(name="Calculator", tools=[calculate], output_type=Result)
# A model this small has to be shown one call.
CALL = {"name": "calculate", "arguments": '{"a": 12, "op": "plus", "b": 30}'}
EXAMPLE = [
    {"role": "user", "content": "What is 12 + 30?"},
    {"type": "function_call", "call_id": "1", **CALL},
    {"type": "function_call_output", "call_id": "1", "output": "42"},
    {"role": "assistant", "content": '{"value": 42}'},
]


async def solve(row):
    result = await Runner.run(agent, [*EXAMPLE, {"role": "user", "content": row["question"]}])
    return float(result.final_output.value == row["answer"])


def problems():
    """The words don't name the operation, and a difference has its numbers the other way round."""
    rng = random.Random(0)
    for number in rng.sample(range(900 * 900), 1100):
        a, b = (100 + part for part in divmod(number, 900))
        question, answer = rng.choice(
            [
                (f"I have {a} nuts and find {b}. How many have I now?", a + b),
                (f"What is left if I take {a} from {a + b}?", b),
                (f"How many nuts are in {a} bags of {b}?", a * b),
            ]
        )
        yield {"question": question, "answer": answer}


def train():
    return list(problems())[100:]


def held_out():
    return list(problems())[:100]
