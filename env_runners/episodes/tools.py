"""An env wrapper that runs the model's tool calls."""

import asyncio
import inspect
import json
import threading
from collections.abc import Awaitable, Callable, Mapping
from concurrent.futures import Future
from copy import copy, deepcopy
from functools import cache
from typing import Any

import gymnasium as gym

from env_runners.episodes.env_info import INVALID, MESSAGE, TOOL_ERRORS, as_mapping, is_invalid
from env_runners.episodes.env_rng import EpisodeRngMode
from env_runners.episodes.env_thread import PromptEnv
from env_runners.episodes.observations import as_content, is_message
from env_runners.episodes.python_tool import CodeError, PythonTool
from env_runners.episodes.tool_calls import Call, Schemas, ToolCallParser
from env_runners.prompts.row_records import Message
from env_runners.prompts.turn_delimiters import as_tool_call
from rewards.sandbox.session import SandboxError

_loop_lock = threading.Lock()  # or the first episodes would each make a loop


@cache
def _tool_loop() -> asyncio.AbstractEventLoop:
    """Start the one event loop for async tools. Async clients stay bound to their first loop."""
    loop = asyncio.new_event_loop()

    def run() -> None:
        with EpisodeRngMode():
            loop.run_forever()

    threading.Thread(target=run, name="tools", daemon=True).start()
    return loop


class Reply(str):
    """An env's action: the model's text, with the calls in it that are the env's to run."""

    tool_calls: list[dict[str, Any]]


class ToolEnv:
    """Runs the calls to `tools`. Any other call, and a reply with none, goes to `env`."""

    def __init__(
        self,
        tools: Mapping[str, Callable[..., Any]],
        schemas: Schemas,
        parser: ToolCallParser,
        make_env: Callable[[], gym.Env] = PromptEnv,
    ) -> None:
        self._pythons = {n: copy(one) for n, one in tools.items() if isinstance(one, PythonTool)}
        self._tools: dict[str, Callable[..., Any]] = {**tools, **self._pythons}
        self._schemas, self._parser = schemas, parser
        self._awaited: Future[Any] = Future()
        self._env = make_env()
        self.reset, self.shows_prompt = self._env.reset, isinstance(self._env, PromptEnv)

    def step(self, action: str) -> tuple[Any, ...]:
        text, attempts = self._parser.split(action)
        calls: list[Call] = []
        results: list[Message] = []
        invalid, errors = False, 0
        for attempt in attempts:
            try:
                parsed = self._parser.parse(attempt, self._schemas)
                checked = [self._validate_call(*call) for call in parsed]
            except (ValueError, TypeError) as error:
                invalid, feedback = True, f"Error: the call is malformed: {error}"
                results.append({"role": "tool", "content": feedback})
                continue
            for name, arguments in checked:
                results.append(result := {"role": "tool", "name": name})
                try:
                    if name in self._tools:
                        result["content"] = self._run(name, deepcopy(arguments))
                except SandboxError:
                    raise
                except Exception as error:  # Most come from the model's arguments, so it is told.
                    errors += 1
                    kind = (
                        "" if isinstance(error, CodeError) else f"Error: {type(error).__name__}: "
                    )
                    result["content"] = f"{kind}{error}"
            calls += checked

        reply = Reply(action)
        reply.tool_calls = [
            {"name": name, "arguments": deepcopy(arguments)}
            for name, arguments in calls
            if name not in self._tools
        ]
        if not attempts:
            return self._env.step(reply)
        outcome: tuple[Any, ...] = results, None, False, False, {}
        if reply.tool_calls:
            observation, reward, *ends, info = self._env.step(reply)
            outcome = "" if any(ends) else _fill_results(results, observation), reward, *ends, info
        # A malformed call stays in the text, where reward functions can see it.
        message: Message = {"role": "assistant", "content": action if invalid else text.strip()}
        if calls:
            message["tool_calls"] = [as_tool_call(*call) for call in calls]
        own = {MESSAGE: message, TOOL_ERRORS: errors, INVALID: invalid or is_invalid(outcome[-1])}
        return *outcome[:-1], {**as_mapping(outcome[-1]), **own}

    def _validate_call(self, name: str, arguments: dict[str, Any]) -> Call:
        if name not in self._schemas:
            raise ValueError(f"there is no tool {name}; there are {', '.join(self._schemas)}")
        if name in self._tools:
            inspect.signature(self._tools[name]).bind(**arguments)
        elif missing := set(self._schemas[name]["parameters"].get("required", ())) - {*arguments}:
            raise ValueError(f"missing a required argument: {min(missing)!r}")
        return name, arguments

    def _run(self, name: str, arguments: dict[str, Any]) -> str:
        result = self._tools[name](**arguments)
        if inspect.iscoroutine(result):
            with _loop_lock:
                self._awaited = asyncio.run_coroutine_threadsafe(_catch_exit(result), _tool_loop())
            result = self._awaited.result()
        return result if isinstance(result, str) else json.dumps(result, default=str)

    def close(self) -> None:
        self._awaited.cancel()
        for python in self._pythons.values():
            python.close()
        self._env.close()


def _fill_results(results: list[Message], observation: Any) -> list[Message]:
    """Fill in the results of the env's tools, from its tool messages or its observation."""
    unanswered = [result for result in results if "content" not in result]
    given = observation if isinstance(observation, list) else [observation]
    if given and all(map(is_message, given)):
        answers = [message["content"] for message in given if message["role"] == "tool"]
        others = [message for message in given if message["role"] != "tool"]
    else:
        one_each = len(given) == len(unanswered) > 1
        answers = [as_content(item) for item in (given if one_each else [observation])]
        others = []
    for result, answer in zip(unanswered, answers, strict=False):
        result["content"] = answer
    more = [{"role": "tool", "content": answer} for answer in answers[len(unanswered) :]]
    return [*(result for result in results if "content" in result), *more, *others]


async def _catch_exit(call: Awaitable[Any]) -> Any:
    try:
        return await call
    except SystemExit as error:  # which would end the loop for every other episode
        raise RuntimeError(f"the tool called sys.exit({error})") from None
