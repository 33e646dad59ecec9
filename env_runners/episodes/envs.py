"""A dataset as a gymnasium env, and how any env is run beside the event loop."""

import asyncio
import queue
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

import gymnasium as gym

from rewards.user_code.loading import user_traceback

TURN = "turn"  # the reset option under which Cohort's own envs find the row's prompt and images


class AnyText(gym.spaces.Space[Any]):
    """Text, messages or images. gymnasium's `Text` wants an alphabet and a length."""

    def contains(self, x: Any) -> bool:
        return x is not None


class PromptEnv(gym.Env[Any, str]):
    """Shows the row's prompt and ends with the first answer. Reward functions do the scoring."""

    observation_space = AnyText()
    action_space: Any = AnyText()
    shows_prompt = True

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        return options[TURN], {}

    def step(self, action: str) -> tuple[Any, Any, bool, bool, dict[str, Any]]:
        return "", None, True, False, {}


class EnvFailure(Exception):
    """An env raised or hung."""


class EnvThread:
    """One episode's env. All its calls run in one thread, which a hung call can't keep alive.

    Without a time limit they run on the event loop itself, which is for envs that do no work.
    """

    def __init__(self, make_env: Callable[[], gym.Env], timeout_s: float | None) -> None:
        self._make_env, self._timeout_s = make_env, timeout_s
        self._env: gym.Env | None = None
        self._calls: queue.SimpleQueue[tuple[Future[Any], Callable[[], Any]] | None] = (
            queue.SimpleQueue()
        )
        self._hung = False
        self.due = 0.0  # when the call that is now open will time out
        if timeout_s is not None:
            threading.Thread(target=self._serve, name="env", daemon=True).start()

    def _serve(self) -> None:
        while (call := self._calls.get()) is not None:
            future, function = call
            try:
                future.set_result(function())
            except BaseException as error:
                future.set_exception(EnvFailure(f"raised:\n{user_traceback(error)}"))
        self._close()

    async def run(self, function: Callable[[gym.Env], Any]) -> Any:
        def call() -> Any:
            self._env = self._make_env() if self._env is None else self._env
            return function(self._env)

        if self._timeout_s is None:
            return call()
        future: Future[Any] = Future()
        future.set_running_or_notify_cancel()
        self._calls.put((future, call))
        waiter = asyncio.wrap_future(future)
        waiter.add_done_callback(lambda done: done.cancelled() or done.exception())
        self.due = time.monotonic() + self._timeout_s
        await asyncio.wait([waiter], timeout=self._timeout_s)
        self.due = 0.0
        # A long decoding step can hold the loop past the limit, so ask the call itself.
        if not future.done():
            self._hung = True
            raise EnvFailure(f"didn't answer within env_timeout_s ({self._timeout_s:g} s).")
        return future.result()

    def close(self) -> None:
        self._calls.put(None)
        if self._hung:  # Closing is also the one thing that may free it.
            threading.Thread(target=self._close, daemon=True).start()

    def _close(self) -> None:
        env, self._env = self._env, None
        if env is not None:
            env.close()
