"""Python functions as an env. The model names one and gives arguments; none of its text is run."""

import asyncio
import inspect
import json
import re
from collections.abc import Callable, Mapping
from typing import Any

from env_runners.episodes.envs import PromptEnv
from env_runners.prompts.row import Message

# A call that the token limit cut short has no closing tag, and must count as malformed.
_TAGGED = re.compile(r"<tool_call>(.*?)(?:</tool_call>|$)", re.DOTALL)
_XML = re.compile(r"\s*<function=([^>]+)>(.*)</function>\s*", re.DOTALL)
_XML_ARGUMENT = re.compile(r"<parameter=([^>]+)>\n?(.*?)\n?</parameter>", re.DOTALL)
_BARE = re.compile(r'\s*\{\s*"name"\s*:')

Call = tuple[str, dict[str, Any]]


def split_calls(reply: str) -> tuple[str, list[str]]:
    """A reply's own text, and that of each call. One inside its reasoning is only a thought."""
    thought, tag, rest = reply.rpartition("</think>")
    if _BARE.match(rest):
        return thought + tag, [rest]
    return thought + tag + _TAGGED.sub("", rest), _TAGGED.findall(rest)


def parse_call(text: str, schemas: Mapping[str, Any]) -> Call:
    """Takes JSON, as most models write it, or the XML of Qwen's newer ones."""
    if xml := _XML.fullmatch(text):
        kinds = schemas.get(xml[1], {}).get("parameters", {}).get("properties", {})
        return xml[1], {
            name: value
            if kinds.get(name, {}).get("type", "string") == "string"
            else json.loads(value)
            for name, value in _XML_ARGUMENT.findall(xml[2])
        }
    call = json.loads(text, parse_constant=str)
    arguments = (
        call.get("arguments", call.get("parameters", {})) if isinstance(call, dict) else None
    )
    if not isinstance(arguments, dict) or not isinstance(call.get("name"), str):
        raise ValueError('write it as {"name": ..., "arguments": {...}}')
    return call["name"], arguments


class ToolEnv(PromptEnv):
    """Answers each call in a reply. A reply with none ends the episode."""

    def __init__(self, tools: Mapping[str, Callable[..., Any]], schemas: Mapping[str, Any]) -> None:
        self._tools, self._schemas = tools, schemas

    def step(self, action: str) -> tuple[Any, Any, bool, bool, dict[str, Any]]:
        text, attempts = split_calls(action)
        if not attempts:
            return super().step(action)
        calls: list[Call] = []
        results: list[Message] = []
        invalid = False
        for attempt in attempts:
            try:
                name, arguments = parse_call(attempt, self._schemas)
                if name not in self._tools:
                    raise ValueError(f"there is no tool {name}; there are {', '.join(self._tools)}")
                inspect.signature(self._tools[name]).bind(**arguments)
            except (ValueError, TypeError, RecursionError) as error:
                invalid = True
                results.append(
                    {"role": "tool", "content": f"Error: the call is malformed: {error}"}
                )
            else:
                calls.append((name, arguments))
                results.append(
                    {"role": "tool", "name": name, "content": self._run(name, arguments)}
                )
        # A malformed call stays in the text, where reward functions can see it.
        message: Message = {"role": "assistant", "content": action if invalid else text.strip()}
        if calls:
            message["tool_calls"] = [as_tool_call(call) for call in calls]
        return results, None, False, False, {"message": message, "invalid_action": invalid}

    def _run(self, name: str, arguments: dict[str, Any]) -> str:
        try:
            result = self._tools[name](**arguments)
            result = asyncio.run(result) if inspect.iscoroutine(result) else result
            return result if isinstance(result, str) else json.dumps(result, default=str)
        except Exception as error:  # Most come from the model's arguments, so it is told.
            return f"Error: {type(error).__name__}: {error}"


def as_tool_call(call: Call) -> dict[str, Any]:
    return {"type": "function", "function": {"name": call[0], "arguments": call[1]}}
