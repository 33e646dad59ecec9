"""Python functions as an env. The model names one and gives arguments; none of its text is run."""

import asyncio
import inspect
import json
import threading
from collections.abc import Awaitable, Callable, Mapping
from concurrent.futures import Future
from functools import cache
from typing import Any

from env_runners.episodes.calls import Call, CallReader, Schemas, as_tool_call
from env_runners.episodes.envs import PromptEnv
from env_runners.prompts.row import Message

TOOL_ERRORS = "cohort/tool_errors"  # in `info`
_starting = threading.Lock()  # or the first episodes would each make a loop


@cache
def _tool_loop() -> asyncio.AbstractEventLoop:
    """One for good, since an async client stays bound to the first loop that it is used on."""
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name="tools", daemon=True).start()
    return loop


class ToolEnv(PromptEnv):
    """Answers each call in a reply. A reply with none ends the episode."""

    def __init__(
        self, tools: Mapping[str, Callable[..., Any]], schemas: Schemas, reader: CallReader
    ) -> None:
        self._tools, self._schemas, self._reader = tools, schemas, reader
        self._awaited: Future[Any] = Future()

    def step(self, action: str) -> tuple[Any, Any, bool, bool, dict[str, Any]]:
        text, attempts = self._reader.split(action)
        if not attempts:
            return super().step(action)
        calls: list[Call] = []
        results: list[Message] = []
        invalid, errors = False, 0
        for attempt in attempts:
            try:
                checked = [self._checked(*c) for c in self._reader.parse(attempt, self._schemas)]
            except (ValueError, TypeError, RecursionError) as error:
                invalid, told = True, f"Error: the call is malformed: {error}"
                results.append({"role": "tool", "content": told})
                continue
            for name, arguments in checked:
                try:
                    told = self._run(name, arguments)
                except Exception as error:  # Most come from the model's arguments, so it is told.
                    errors, told = errors + 1, f"Error: {type(error).__name__}: {error}"
                results.append({"role": "tool", "name": name, "content": told})
            calls += checked
        # A malformed call stays in the text, where reward functions can see it.
        message: Message = {"role": "assistant", "content": action if invalid else text.strip()}
        if calls:
            message["tool_calls"] = [as_tool_call(call) for call in calls]
        info = {"message": message, "invalid_action": invalid, TOOL_ERRORS: errors}
        return results, None, False, False, info

    def _checked(self, name: str, arguments: dict[str, Any]) -> Call:
        if name not in self._tools:
            raise ValueError(f"there is no tool {name}; there are {', '.join(self._tools)}")
        inspect.signature(self._tools[name]).bind(**arguments)
        return name, arguments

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
