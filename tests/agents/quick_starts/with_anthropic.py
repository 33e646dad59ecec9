from anthropic import Anthropic, beta_tool
from pydantic import BaseModel


class Quotient(BaseModel):
    whole: bool


client = Anthropic()


@beta_tool
def divide(a: int, b: int) -> str:
    """Divides."""
    return str(a / b)


def solve(row):
    runner = client.beta.messages.tool_runner(
        model="claude-sonnet-5",
        max_tokens=1024,
        tools=[divide],
        messages=[{"role": "user", "content": row["question"]}],
        output_format=Quotient,
    )
    return float(runner.until_done().parsed_output.whole)
