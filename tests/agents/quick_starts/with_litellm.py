import json

from litellm import completion
from pydantic import BaseModel


class Quotient(BaseModel):
    whole: bool


PARAMETERS = {"type": "object", "properties": {"a": {"type": "integer"}, "b": {"type": "integer"}}}
TOOLS = [{"type": "function", "function": {"name": "divide", "parameters": PARAMETERS}}]


def divide(a, b):
    return a / b


def solve(row):
    messages = [{"role": "user", "content": row["question"]}]
    while True:
        reply = completion("openai/gpt-4o", messages, tools=TOOLS, response_format=Quotient)
        messages.append(message := reply.choices[0].message)
        if not message.tool_calls:
            return float(Quotient.model_validate_json(message.content).whole)
        for call in message.tool_calls:
            result = divide(**json.loads(call.function.arguments))
            messages.append({"role": "tool", "tool_call_id": call.id, "content": str(result)})
