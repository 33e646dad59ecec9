"""Processes that run reward functions and can be killed one at a time."""

import asyncio
import contextlib
import faulthandler
import functools
import logging
import multiprocessing
import os
import signal
import threading
import time
from collections.abc import Callable, Iterator
from multiprocessing.connection import Connection
from typing import Any

from loky.backend import get_context
from loky.backend.utils import kill_process_tree

from rewards.base.errors import InputError
from rewards.base.user_code.loading import user_traceback
from rewards.base.user_code.pickling import deserialize
from rewards.records import RewardRequest
from rewards.specs import Reward
from rewards.workers import outage_wait
from rewards.workers.function_call import Outcome, call

_GRACE_S = 5  # how long past the limit a worker waits to be killed before it ends itself
_USUAL_LOAD_S = 1800  # Loading has no limit here, but past this it stops counting as progress.

_warn_once = functools.cache(logging.getLogger("cohort").warning)


class Worker:
    """One process, started on demand and again after it is killed. Used by one thread at a time."""

    def __init__(self) -> None:
        self._lock = threading.Lock()  # stop() also comes from the thread that closes the pool
        self._process: Any = None
        self._loaded: dict[tuple[str, str, bytes], int] = {}  # each function's number there
        self.closed = False
        self.deadline = 0.0  # when the call that is now open will time out

    def load(self, reward: Reward) -> int:
        """Load a function and return its number. It has no time limit, as it may download."""
        with self._lock:
            if self.closed:
                raise RuntimeError("The scorer is closed.")
            if self._process is None or not self._process.is_alive():
                # Unlike multiprocessing's spawn, loky doesn't run the user's script again.
                self._pipe, theirs = multiprocessing.Pipe()
                process = get_context("loky").Process(
                    target=_serve, args=(theirs, os.getpid()), daemon=True
                )
                process.start()
                theirs.close()
                self._process, self._loaded = process, {}
        # The parts of a mixture may give one name to different functions.
        if (key := (reward.name, reward.format, reward.pickled)) not in self._loaded:
            if failure := self._ask(reward, None).failure:
                raise InputError(f"Reward {reward.name} could not be loaded. It {failure}")
            self._loaded[key] = len(self._loaded)
        return self._loaded[key]

    def call(self, reward: Reward, request: RewardRequest, form: str, timeout_s: float) -> Outcome:
        return self._ask((self.load(reward), request, form, timeout_s), timeout_s)

    def stop(self) -> None:
        with self._lock:
            if self._process is not None and self._process.is_alive():
                kill_process_tree(self._process)
            self._process = None

    def _ask(self, message: Any, timeout_s: float | None) -> Outcome:
        self.deadline = time.monotonic() + (timeout_s or _USUAL_LOAD_S)
        try:
            self._pipe.send(message)
            while self._pipe.poll(timeout_s and self.deadline - time.monotonic()):
                if not isinstance(answer := self._pipe.recv(), outage_wait.Delay):
                    return answer
                extended = time.monotonic() + answer.seconds + (timeout_s or 0)
                self.deadline = max(self.deadline, extended)
                if answer.reason:
                    _warn_once(answer.reason)
            failure = f"took longer than reward_timeout_s ({timeout_s:g} s) and was killed."
        except (EOFError, OSError):
            failure = "crashed its process."
        except BaseException:  # Ctrl-C: the late reply must not answer the next question
            self.stop()
            raise
        finally:
            self.deadline = 0.0
        self.stop()
        if self.closed:
            raise RuntimeError("The scorer is closed.")
        return Outcome(failure=failure)


class Pool:
    """Hands out workers while the total cost of the running calls fits its capacity."""

    def __init__(self, capacity: int) -> None:
        self._free = capacity
        self._changed = threading.Condition()
        self._idle: list[Worker] = []
        self.workers: list[Worker] = []
        self._closed = False
        self._warming = threading.Lock()

    def warm_up(self, reward: Reward) -> None:
        """Load a function ahead of its first call. The lock makes all use one process."""
        # The first call meets any error again, and reports it.
        with self._warming, contextlib.suppress(InputError, RuntimeError), self.borrow(1) as worker:
            worker.load(reward)

    @contextlib.contextmanager
    def borrow(self, cost: int) -> Iterator[Worker]:
        with self._changed:
            self._changed.wait_for(lambda: self._closed or self._free >= cost)
            if self._closed:
                raise RuntimeError("The scorer is closed.")
            if not self._idle:
                self.workers.append(Worker())
                self._idle.append(self.workers[-1])
            self._free -= cost
            worker = self._idle.pop()
        try:
            yield worker
        finally:
            with self._changed:
                self._free += cost
                self._idle.append(worker)
                self._changed.notify_all()

    def close(self) -> None:
        with self._changed:
            self._closed = True
            self._changed.notify_all()
        for worker in self.workers:
            worker.closed = True
            worker.stop()


def _serve(pipe: Connection, owner: int) -> None:
    os.setsid()  # Ctrl-C is for the owner, and one signal can end all that a function starts
    multiprocessing.current_process().daemon = False  # a function may start processes
    threading.Thread(target=_end_with, args=(owner,), daemon=True).start()
    loaded: list[tuple[Callable[..., Any], Reward]] = []
    loop = asyncio.Runner()  # one for good, since async clients stay bound to their first loop
    nowhere = os.open(os.devnull, os.O_WRONLY)
    deadline = timeout_s = 0.0

    def allow(seconds: float) -> None:
        nonlocal deadline
        deadline = max(deadline, (now := time.monotonic()) + seconds + timeout_s + _GRACE_S)
        # Needs no GIL, so it also ends an orphan that is stuck in C, where _end_with can't.
        faulthandler.dump_traceback_later(deadline - now, exit=True, file=nowhere)

    outage_wait.listeners += [pipe.send, lambda delay: allow(delay.seconds)]
    with contextlib.suppress(EOFError, OSError):
        while True:
            message = pipe.recv()
            if isinstance(message, Reward):
                pipe.send(_load(message, loaded))
                continue
            number, request, form, timeout_s = message
            deadline = 0.0
            allow(0)
            function, reward = loaded[number]
            outcome = call(function, reward, request, form, loop)
            faulthandler.cancel_dump_traceback_later()
            pipe.send(outcome)
    os.killpg(0, signal.SIGKILL)


def _load(reward: Reward, loaded: list[tuple[Callable[..., Any], Reward]]) -> Outcome:
    try:
        function, options = deserialize(reward.pickled)
        if hasattr(function, "_cohort_warm_up"):  # a built-in's slow or fallible start
            function._cohort_warm_up(**options)
    except Exception as error:
        return Outcome(failure=f"raised:\n{user_traceback(error)}")
    loaded.append((functools.partial(function, **options), reward))
    return Outcome()


def _end_with(owner: int) -> None:
    while os.getppid() == owner:
        time.sleep(0.5)
    os.killpg(0, signal.SIGKILL)
