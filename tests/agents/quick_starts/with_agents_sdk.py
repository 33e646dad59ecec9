from agents import Agent, Runner, function_tool
from pydantic import BaseModel


class Quotient(BaseModel):
    whole: bool


@function_tool
def divide(a: int, b: int) -> float:
    """Divides."""
    return a / b


agent = Agent(name="Divider", instructions="Divide.", tools=[divide], output_type=Quotient)


async def solve(row):
    result = await Runner.run(agent, row["question"])
    return float(result.final_output.whole)
