"""Python functions as an env. The model names one and gives arguments; none of its text is run."""

import asyncio
import inspect
import json
import re
import threading
from collections.abc import Awaitable, Callable, Mapping
from concurrent.futures import Future
from functools import cache
from typing import Any

from env_runners.episodes.envs import PromptEnv
from env_runners.prompts.row import Message

# A call that the token limit cut short has no closing tag, and must count as malformed.
_TAGGED = re.compile(r"<tool_call>(.*?)(?:</tool_call>|$)", re.DOTALL)
_XML = re.compile(r"\s*<function=([^>]+)>(.*)</function>\s*", re.DOTALL)
_XML_ARGUMENT = re.compile(r"<parameter=([^>]+)>\n?(.*?)\n?</parameter>", re.DOTALL)
_BARE = re.compile(r'\s*\{\s*"name"\s*:')

TOOL_ERRORS = "cohort/tool_errors"  # in `info`
_starting = threading.Lock()  # or the first episodes would each make a loop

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


@cache
def _tool_loop() -> asyncio.AbstractEventLoop:
    """One for good, since an async client stays bound to the first loop that it is used on."""
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name="tools", daemon=True).start()
    return loop


class ToolEnv(PromptEnv):
    """Answers each call in a reply. A reply with none ends the episode."""

    def __init__(self, tools: Mapping[str, Callable[..., Any]], schemas: Mapping[str, Any]) -> None:
        self._tools, self._schemas = tools, schemas
        self._awaited: Future[Any] = Future()

    def step(self, action: str) -> tuple[Any, Any, bool, bool, dict[str, Any]]:
        text, attempts = split_calls(action)
        if not attempts:
            return super().step(action)
        calls: list[Call] = []
        results: list[Message] = []
        invalid, errors = False, 0
        for attempt in attempts:
            try:
                name, arguments = parse_call(attempt, self._schemas)
                if name not in self._tools:
                    raise ValueError(f"there is no tool {name}; there are {', '.join(self._tools)}")
                inspect.signature(self._tools[name]).bind(**arguments)
            except (ValueError, TypeError, RecursionError) as error:
                invalid, told = True, f"Error: the call is malformed: {error}"
                results.append({"role": "tool", "content": told})
                continue
            try:
                told = self._run(name, arguments)
            except Exception as error:  # Most come from the model's arguments, so it is told.
                errors, told = errors + 1, f"Error: {type(error).__name__}: {error}"
            calls.append((name, arguments))
            results.append({"role": "tool", "name": name, "content": told})
        # A malformed call stays in the text, where reward functions can see it.
        message: Message = {"role": "assistant", "content": action if invalid else text.strip()}
        if calls:
            message["tool_calls"] = [as_tool_call(call) for call in calls]
        info = {"message": message, "invalid_action": invalid, TOOL_ERRORS: errors}
        return results, None, False, False, info

    def _run(self, name: str, arguments: dict[str, Any]) -> str:
        result = self._tools[name](**arguments)
        if inspect.iscoroutine(result):
            with _starting:
                self._awaited = asyncio.run_coroutine_threadsafe(_surviving(result), _tool_loop())
            result = self._awaited.result()
        return result if isinstance(result, str) else json.dumps(result, default=str)

    def close(self) -> None:
        self._awaited.cancel()


async def _surviving(call: Awaitable[Any]) -> Any:
    try:
        return await call
    except SystemExit as error:  # which would end the loop for every other episode
        raise RuntimeError(f"the tool called sys.exit({error})") from None


def as_tool_call(call: Call) -> dict[str, Any]:
    return {"type": "function", "function": {"name": call[0], "arguments": call[1]}}
