"""One agent, four ways. None knows of Cohort: each divides with a tool until the model stops."""

import json

from agents import Agent, OpenAIChatCompletionsModel, Runner, function_tool, set_tracing_disabled
from openai import AsyncOpenAI, OpenAI


def divide(a: int, b: int) -> float:
    """Divides."""
    return a / b


TOOLS = [{"type": "function", "function": {"name": "divide", "description": "Divides."}}]
DIVIDE = function_tool(divide)


def results(message):
    for call in message.tool_calls or ():
        result = divide(**json.loads(call.function.arguments))
        yield {"role": "tool", "tool_call_id": call.id, "content": str(result)}


def plain(question, base_url, api_key, model):
    client, messages = OpenAI(base_url=base_url, api_key=api_key), [question]
    while messages[-1] is question or isinstance(messages[-1], dict):
        reply = client.chat.completions.create(
            model=model, messages=messages, tools=TOOLS, temperature=0.2
        )
        messages += [reply.choices[0].message, *results(reply.choices[0].message)]


async def awaited(question, base_url, api_key, model):
    client, messages = AsyncOpenAI(base_url=base_url, api_key=api_key), [question]
    while messages[-1]["role"] != "assistant":
        reply = await client.chat.completions.create(model=model, messages=messages, tools=TOOLS)
        messages += [reply.choices[0].message.model_dump(), *results(reply.choices[0].message)]


def streaming(question, base_url, api_key, model):
    client, messages = OpenAI(base_url=base_url, api_key=api_key), [question]
    while messages[-1]["role"] != "assistant":
        content, calls = "", []
        for chunk in client.chat.completions.create(
            model=model, messages=messages, tools=TOOLS, stream=True
        ):
            content += chunk.choices[0].delta.content or ""
            calls += chunk.choices[0].delta.tool_calls or []
        sent = [call.model_dump() for call in calls]
        messages.append({"role": "assistant", "content": content, "tool_calls": sent})
        messages += results(type("Message", (), {"tool_calls": calls}))


async def framework(question, base_url, api_key, model, streams=False):
    set_tracing_disabled(True)
    client = AsyncOpenAI(base_url=base_url, api_key=api_key)
    agent = Agent("Divider", tools=[DIVIDE], model=OpenAIChatCompletionsModel(model, client))
    agent.instructions = "Divide."
    if not streams:
        await Runner.run(agent, question["content"], max_turns=99)
        return
    async for _ in Runner.run_streamed(agent, question["content"], max_turns=99).stream_events():
        pass


def streamed_framework(*args):
    return framework(*args, streams=True)


WAYS = {way.__name__: way for way in (plain, awaited, streaming, framework, streamed_framework)}


def solve(row, base_url, api_key, model):
    return WAYS[row["way"]](row["prompt"][0], base_url, api_key, model)
