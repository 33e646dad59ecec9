from langchain.agents import create_agent
from pydantic import BaseModel


class Quotient(BaseModel):
    whole: bool


def divide(a: int, b: int) -> float:
    """Divides."""
    return a / b


agent = create_agent(
    "openai:gpt-5", tools=[divide], system_prompt="Divide.", response_format=Quotient
)


def solve(row):
    result = agent.invoke({"messages": [{"role": "user", "content": row["question"]}]})
    return float(result["structured_response"].whole)
