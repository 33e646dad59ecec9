from pydantic import BaseModel
from pydantic_ai import Agent


class Quotient(BaseModel):
    whole: bool


agent = Agent("openai:gpt-5", instructions="Divide.", output_type=Quotient)


@agent.tool_plain
def divide(a: int, b: int) -> float:
    """Divides."""
    return a / b


def solve(row):
    return float(agent.run_sync(row["question"]).output.whole)
