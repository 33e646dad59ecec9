"""An agent on the stock OpenAI client, with one tool. Nothing in it is particular to Cohort."""

import json
import operator
import random
import re

from openai import AsyncOpenAI

OPERATIONS = {"plus": operator.add, "minus": operator.sub, "times": operator.mul}
TOOL = {
    "type": "function",
    "function": {
        "name": "calculate",
        "description": "Works out a plus, minus or times b.",
        "parameters": {
            "type": "object",
            "properties": {
                "a": {"type": "integer"},
                "op": {"enum": list(OPERATIONS)},
                "b": {"type": "integer"},
            },
        },
    },
}
# A model this small has to be shown one call.
CALL = {"name": "calculate", "arguments": '{"a": 12, "op": "plus", "b": 30}'}
EXAMPLE = [
    {"role": "user", "content": "What is 12 + 30?"},
    {"role": "assistant", "tool_calls": [{"id": "1", "type": "function", "function": CALL}]},
    {"role": "tool", "tool_call_id": "1", "content": "42"},
    {"role": "assistant", "content": "42"},
]


def calculate(a, op, b):
    return OPERATIONS[op](int(a), int(b))


async def solve(row, base_url, api_key, model):
    messages = [*EXAMPLE, {"role": "user", "content": row["question"]}]
    async with AsyncOpenAI(base_url=base_url, api_key=api_key) as client:
        while True:  # The endpoint refuses a call past max_turns.
            reply = await client.chat.completions.create(
                model=model, messages=messages, tools=[TOOL]
            )
            messages.append(message := reply.choices[0].message)
            if not message.tool_calls:
                return float(re.findall(r"-?\d+", message.content)[-1:] == [row["answer"]])
            for call in message.tool_calls:
                try:
                    result = calculate(**json.loads(call.function.arguments))
                except (TypeError, ValueError, KeyError) as error:
                    result = f"Error: {error}"
                messages.append({"role": "tool", "tool_call_id": call.id, "content": str(result)})


def problems():
    """Too large to guess, and all different."""
    rng, signs = random.Random(0), {"plus": "+", "minus": "-", "times": "*"}
    for number in rng.sample(range(900 * 900), 1100):
        (a, b), op = (100 + part for part in divmod(number, 900)), rng.choice(list(signs))
        yield {"question": f"What is {a} {signs[op]} {b}?", "answer": str(calculate(a, op, b))}


def train():
    return list(problems())[100:]


def held_out():
    return list(problems())[:100]
