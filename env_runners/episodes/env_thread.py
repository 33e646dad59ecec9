"""The one-step env for a dataset row, and the thread that runs any env under a time limit."""

import asyncio
import ctypes
import os
import queue
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

import gymnasium as gym

from env_runners.episodes import env_rng
from env_runners.records import Task
from rewards.base.process_tree import child_pids, descendants, kill, thread_folder
from rewards.base.timeout_clocks import UncontendedClock, gil_clock, poll_interval
from rewards.base.user_code.loading import user_traceback

TURN = "turn"  # the reset option under which Cohort's own envs find the row's prompt and images


class AnyText(gym.spaces.Space[Any]):
    """A space of any text, messages or images. gymnasium's `Text` needs an alphabet and length."""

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


def group_seed(task: Task) -> int:
    """Return the seed for a group's envs or agents, cut to the 32 bits that libraries take."""
    return task.seed % 2**31


class EnvFailure(Exception):
    """An env raised or hung."""


class EnvBusy(Exception):
    """An env has no room for another episode yet, so its `reset` is to be called again."""


class EnvThread:
    """Runs one episode's env in a daemon thread, so that a hung call can't block the exit.

    That thread has global generators of its own, which start from `seed`. Without a time limit the
    calls run on the event loop itself, which is for envs that do no work.
    """

    def __init__(
        self, make_env: Callable[[], gym.Env], timeout_s: float | None, seed: int = 0
    ) -> None:
        self._make_env, self._timeout_s, self._seed = make_env, timeout_s, seed
        self._env: gym.Env | None = None
        self._calls = queue.SimpleQueue[tuple[Future[Any], Callable[[], Any]] | None]()
        self._earlier_pids: list[int] = []  # processes that it had started before the latest call
        self.deadline = 0.0  # the running call's earliest deadline
        if timeout_s is not None:
            env_rng.patch_global_rngs()
            self._thread = self._start(self._serve)

    def _start(self, work: Callable[[], None]) -> threading.Thread:
        def with_own_generators() -> None:
            env_rng.seed_thread(self._seed)
            with env_rng.EpisodeRngMode():
                work()

        thread = threading.Thread(target=with_own_generators, name="env", daemon=True)
        thread.start()
        return thread

    def _serve(self) -> None:
        while (call := self._calls.get()) is not None:
            future, function = call
            self._earlier_pids = child_pids(thread_folder(threading.get_native_id()))
            try:
                result = function()
            except EnvBusy as busy:
                future.set_exception(busy)
            except BaseException as error:
                future.set_exception(EnvFailure(f"raised:\n{user_traceback(error)}"))
            else:
                future.set_result(result)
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
        # Shielded, so that a call which hangs is stopped even if its episode has been cancelled.
        in_time = await asyncio.shield(self._wait_or_interrupt(future, self._timeout_s))
        self.deadline = 0.0
        if not in_time:
            raise EnvFailure(f"didn't answer within env_timeout_s ({self._timeout_s:g} s).")
        return future.result()

    async def _wait_or_interrupt(self, future: Future[Any], limit: float) -> bool:
        """Wait for a call and return True, or stop it after `limit` seconds of its own time."""
        waiter = asyncio.wrap_future(future)
        waiter.add_done_callback(lambda done: done.cancelled() or done.exception())
        tick, charged = poll_interval(limit), 0.0
        taken: UncontendedClock | None = None  # Most calls are over before it is needed.
        while taken is None or taken.seconds <= limit:
            self.deadline = time.monotonic() + limit + tick
            await asyncio.wait([waiter], timeout=tick)
            if future.done():  # The waiter lags behind while a decoding step holds the loop.
                return True
            now = gil_clock.now()
            if taken is None:
                taken, charged = UncontendedClock(os.getpid(), self._thread.native_id), now
            elif now - charged > tick / 2:
                taken.advance(now - charged)
                charged = now
        self._interrupt(taken.computed)
        return False

    def _interrupt(self, computes: bool) -> None:
        """Interrupt a hung call as far as Python can, and kill the processes that it started."""
        started = descendants([thread_folder(self._thread.native_id or 0)], self._earlier_pids)
        if computes:  # A loop in Python would go on for ever, and slow all other threads.
            raise_in = ctypes.pythonapi.PyThreadState_SetAsyncExc
            raise_in(ctypes.c_ulong(self._thread.ident or 0), ctypes.py_object(SystemExit))
        for pid in started:
            kill(pid)
        self._start(self._close)  # which may free a call that waits

    def close(self) -> None:
        self._calls.put(None)

    def _close(self) -> None:
        env, self._env = self._env, None
        if env is not None:
            env.close()
